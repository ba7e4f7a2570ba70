"""Reading and writing models without loading their weights, and conversion to and from onnx-graphsurgeon."""

from typing import TYPE_CHECKING

from onnxchain import _lazy

if TYPE_CHECKING:
    from onnxchain.loaders.graph.io.fingerprint import graph_fingerprint as graph_fingerprint
    from onnxchain.loaders.graph.io.graphsurgeon import (
        from_surgeon as from_surgeon,
        is_surgeon_graph as is_surgeon_graph,
        to_surgeon as to_surgeon,
    )
    from onnxchain.loaders.graph.io.handoff import hand_off as hand_off
    from onnxchain.loaders.graph.io.reader import (
        data_locations as data_locations,
        open_external_data as open_external_data,
        read_bytes as read_bytes,
        read_model as read_model,
        require_file as require_file,
    )
    from onnxchain.loaders.graph.io.serialization import (
        PROTOBUF_LIMIT as PROTOBUF_LIMIT,
        iter_bytes as iter_bytes,
        serialize as serialize,
        serialized_size as serialized_size,
    )
    from onnxchain.loaders.graph.io.writer import WeightLayout as WeightLayout, write_model as write_model
else:
    __getattr__, __dir__ = _lazy.attach(__name__)
