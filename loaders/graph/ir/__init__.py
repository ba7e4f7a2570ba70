"""The intermediate representation: nodes, tensors and scopes, linked in an index over ONNX's own messages.

Besides the names below, three modules are for use from outside: `edits`, which has every operation that changes a
graph, `attributes`, which converts node attributes to and from Python values, and `op_traits`.
"""

from typing import TYPE_CHECKING

from onnxchain import _lazy

if TYPE_CHECKING:
    from onnxchain.loaders.graph.ir.builder import build_index as build_index
    from onnxchain.loaders.graph.ir.core import (
        Index as Index,
        Node as Node,
        Port as Port,
        Scope as Scope,
        Tensor as Tensor,
        constant_node_value as constant_node_value,
        stored_or_default_value as stored_or_default_value,
        stored_value as stored_value,
    )
    from onnxchain.loaders.graph.ir.dead_nodes import (
        eliminate_dead_code as eliminate_dead_code,
        is_dead as is_dead,
        remove_dead_nodes as remove_dead_nodes,
        remove_unused_initializers as remove_unused_initializers,
    )
    from onnxchain.loaders.graph.ir.dot import to_dot as to_dot
    from onnxchain.loaders.graph.ir.functions import inline_calls as inline_calls
    from onnxchain.loaders.graph.ir.mending import mend as mend
    from onnxchain.loaders.graph.ir.schemas import find_schema as find_schema
    from onnxchain.loaders.graph.ir.splice import splice_nodes as splice_nodes
    from onnxchain.loaders.graph.ir.topological_sort import sort_topologically as sort_topologically
    from onnxchain.loaders.graph.ir.validation import find_faults as find_faults
else:
    __getattr__, __dir__ = _lazy.attach(__name__)
