"""Mending the flaws that ONNX's checker refuses, but that leave no doubt about what a model means."""

from __future__ import annotations

from collections.abc import Iterator

from onnx import TensorProto, defs

from onnxchain.errors import listed
from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.ir.core import Index, Node
from onnxchain.loaders.graph.ir.schemas import find_schema
from onnxchain.loaders.graph.weights import WeightStore

_NEWEST_GUESS = {"": 21, "ai.onnx.ml": 3}


def mend(index: Index) -> Iterator[str]:
    """Drop second copies of initializers, import the domains that nodes use, and so on. Yield a note for each."""
    if repeated := list(_repeated_initializers(index)):
        for name in repeated:
            index.defined_twice.remove(name)
        index.edited = True
        yield f"kept one copy of {listed(dict.fromkeys(repeated), 4)}, which the model lists twice with the same values"
    opsets = protos.opsets(index.model)
    if 0 < opsets.get("", 0) < 11 and _sort_squeezed_axes(index):
        index.edited = True
        yield "sorted the axes of a Squeeze, since ONNX infers a wrong shape otherwise"
    missing = [node for node in index.nodes() if node.domain not in opsets]
    for domain in dict.fromkeys(node.domain for node in missing):
        nodes = [node for node in missing if node.domain == domain]
        versions = range(_NEWEST_GUESS.get(domain, 1), 0, -1)
        version = next((v for v in versions if all(_fits(node, v) for node in nodes)), versions[0])
        index.model.opset_import.add(domain=domain, version=version)
        yield f"imported the domain {domain or 'ai.onnx'!r} at version {version}, which {nodes[0]} uses"


def _sort_squeezed_axes(index: Index) -> bool:
    inner = (node for function in index.model.functions for node in protos.walk_nodes(function.node))
    squeezes = (node for node in (*(node.proto for node in index.nodes()), *inner) if node.op_type == "Squeeze")
    unsorted = [axes.ints for node in squeezes for axes in node.attribute if list(axes.ints) != sorted(axes.ints)]
    for axes in unsorted:
        axes.sort()
    return bool(unsorted)


def _repeated_initializers(index: Index) -> Iterator[str]:
    for scope in index.main.walk() if index.defined_twice else ():
        first: dict[str, TensorProto] = {}
        for tensor in (tensor for tensor in scope.proto.initializer if tensor.name in index.defined_twice):
            if tensor.name in first and _are_equal(index.weights, first[tensor.name], tensor):
                yield tensor.name
            first.setdefault(tensor.name, tensor)


def _are_equal(weights: WeightStore, a: TensorProto, b: TensorProto) -> bool:
    if (a.data_type, a.dims) != (b.data_type, b.dims) or weights.is_absent(a) or weights.is_absent(b):
        return a == b
    if (one := weights.find(a)) and (other := weights.find(b)):
        chunks = zip(one.span.chunks(), other.span.chunks(), strict=False)
        return len(one.span) == len(other.span) and all(x.tobytes() == y.tobytes() for x, y in chunks)
    try:
        return a == b or (a.data_type != TensorProto.STRING and weights.read(a).tobytes() == weights.read(b).tobytes())
    except (KeyError, TypeError, ValueError):  # damaged data, which validation reports
        return False


def _fits(node: Node, version: int) -> bool:
    """Whether a node has the inputs and attributes that its op has at a version of its domain."""
    if (schema := find_schema(node.op_type, version, node.domain)) is None:
        return not defs.has(node.op_type, node.domain)
    return schema.min_input <= len(node.inputs) <= schema.max_input and set(node.attrs) <= set(schema.attributes)
