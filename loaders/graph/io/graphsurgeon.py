"""Conversion to and from onnx-graphsurgeon, which is imported only when it is used."""

from __future__ import annotations

import sys
from typing import Any

from onnx import ModelProto, helper

from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.io.metadata import restore_annotations
from onnxchain.loaders.graph.ir import Port, edits

_SOURCE_ATTRIBUTE = "_onnxchain_source"


def is_surgeon_graph(value: object) -> bool:
    """Whether a value is an onnx-graphsurgeon graph. This does not import that package."""
    surgeon = sys.modules.get("onnx_graphsurgeon")
    return surgeon is not None and isinstance(value, surgeon.Graph)


def to_surgeon(graph: Graph) -> Any:
    """Convert a graph to onnx-graphsurgeon, and attach its skeleton and origin for `from_surgeon` to use."""
    import onnx_graphsurgeon

    result = onnx_graphsurgeon.import_onnx(graph.to_onnx())
    setattr(result, _SOURCE_ATTRIBUTE, (graph.skeleton(), graph.origin))
    return result


def from_surgeon(value: Any) -> Graph:
    """Convert an onnx-graphsurgeon graph to a `Graph`. If it came from `to_surgeon`, restore what it dropped."""
    import onnx_graphsurgeon

    model = onnx_graphsurgeon.export_onnx(value, do_type_check=False)
    source, origin = vars(value).get(_SOURCE_ATTRIBUTE, (None, None))
    # onnx-graphsurgeon sets the newest IR version, which backends may not support yet. It never lists initializers as
    # inputs, so the model needs at least IR 4.
    needed = max(helper.find_min_ir_version_for(list(model.opset_import), ignore_unknown=True), 4)
    model.ir_version = max(needed, 8 if model.functions else 0, source.ir_version if source else 0)
    if source:
        restore_annotations(source, model)
    graph = Graph.from_onnx(model)
    graph.origin = origin or graph.origin
    graph.index.edited = True  # new nodes may be anywhere in the list, and an edited graph comes out sorted
    if source and source.ir_version >= 4:
        _restore_defaults(source, graph)
    return graph


def _restore_defaults(source: ModelProto, graph: Graph) -> None:
    """Restore the inputs that have a default value, which onnx-graphsurgeon turns into plain constants."""
    main = graph.index.main
    stored = {tensor.name: tensor for tensor in main.stored if not tensor.is_input}
    defaults = {tensor.name: tensor for tensor in source.graph.initializer}
    ports = list(main.input_ports)
    for position, info in enumerate(source.graph.input):
        old = defaults.get(info.name)
        new = stored[info.name].initializer if info.name in stored else None
        if old and new and (old.data_type, old.dims) == (new.data_type, new.dims):
            ports.insert(position, Port(stored[info.name], protos.clone(info)))
    edits.set_inputs(main, ports)
