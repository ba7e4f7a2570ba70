"""Taking a graph back from a user: refusing what cannot work, and correcting the types that the edits changed."""

from __future__ import annotations

from onnx import ValueInfoProto

from onnxchain.errors import InputError
from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.analysis.shape_inference import Analysis, Assumptions
from onnxchain.loaders.graph.analysis.tensor_info import Fact
from onnxchain.loaders.graph.analysis.value_info import Audit, describe
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.ir.core import Scope, Tensor


def settle(graph: Graph, keep_loan: bool) -> None:
    """Make a graph that was lent to a user fit for use. Keep the loan if the user may go on editing."""
    index = graph.index
    loan, index.loan = index.loan, None
    if loan is None:
        return
    try:
        for scope in index.main.walk():
            _reconcile(scope, loan.undefined)
        if index.edited:
            _correct_declarations(graph)
    finally:
        index.loan = loan if keep_loan else None


def _reconcile(scope: Scope, excused: set[Tensor]) -> None:
    for name, tensor in scope.tensors.items():
        if tensor.name != name:
            raise InputError(f"the name of tensor {name!r} was assigned to. Use graph.rename(old, new).")
        if tensor.is_used and not tensor.is_defined and tensor not in excused:
            use = f"is read by {next(iter(tensor.readers))}" if tensor.readers else "is an output"
            raise InputError(
                f"tensor {name!r} {use}, but its node was removed. Use replace_all_inputs, or make a node for it."
            )
    for node in scope.nodes:
        if [getattr(t, "name", None) for t in node.inputs + node.outputs] != [*node.proto.input, *node.proto.output]:
            raise InputError(
                f"the inputs or outputs of {node} were changed in place. Use the graph's methods, such as "
                "replace_all_inputs(old, new, ops=[node])."
            )


def _correct_declarations(graph: Graph) -> None:
    """A backend refuses a model that declares a wrong type, and may build on a wrong shape."""
    analysis = Analysis(graph, Assumptions(names_are_sizes=True))  # which refuses a cycle
    audit = Audit(analysis)
    for scope in graph.index.main.walk():
        for port in scope.output_ports:
            if audit.refutes(port.info, analysis[port.tensor]):
                port.info = _corrected(port.tensor, port.info, analysis[port.tensor])
        for tensor, info in list(scope.value_info.items()):
            if audit.refutes(info, analysis[tensor]):
                del scope.value_info[tensor]


def _corrected(tensor: Tensor, old: ValueInfoProto, fact: Fact) -> ValueInfoProto:
    if fact.container is not None:
        return describe(tensor, fact.type_alone())
    if fact.shape is not None or not old.type.HasField("tensor_type"):
        return describe(tensor, fact)
    info = protos.clone(old)
    info.type.tensor_type.elem_type = fact.dtype
    return info
