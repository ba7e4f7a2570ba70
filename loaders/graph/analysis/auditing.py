"""Which of a model's declarations an analysis proves wrong."""

from __future__ import annotations

from onnx import TypeProto, ValueInfoProto

from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.analysis.declaring import free_sizes, has_stale_shape
from onnxchain.loaders.graph.analysis.dims import Dim, symbols_in
from onnxchain.loaders.graph.analysis.facts import Fact
from onnxchain.loaders.graph.analysis.inference import Analysis
from onnxchain.loaders.graph.shapes import are_shapes_compatible


class Audit:
    """Goes through the declarations of a graph that was analysed with names as sizes.

    A backend reuses memory between sizes of one name, so a name keeps the meaning that it has where it is first met.
    """

    def __init__(self, analysis: Analysis) -> None:
        self._free = free_sizes(analysis)
        self._meanings: dict[str, Dim] = {str(size): size for size in self._free}

    def refutes(self, info: ValueInfoProto, fact: Fact) -> bool:
        stated, found = _unwrapped(info.type), _unwrapped(fact.to_type())
        if stated.HasField("sequence_type") and found.HasField("sequence_type"):
            items = [ValueInfoProto(type=kind.sequence_type.elem_type) for kind in (stated, found)]
            return _types_differ(*(item.type for item in items)) or not are_shapes_compatible(
                *map(protos.declared_shape, items)
            )
        if _types_differ(stated, found):
            return True
        sizes = zip(protos.declared_shape(info) or (), fact.shape or (), strict=False)
        return has_stale_shape(info, fact, self._free) or any(
            isinstance(name, str) and self._differ(self._meanings.setdefault(name, size), size) for name, size in sizes
        )

    def _differ(self, a: Dim, b: Dim) -> bool:
        """Two sizes that the analysis could not work out may well be equal."""
        return a != b and symbols_in(a) - self._free == symbols_in(b) - self._free


def _unwrapped(kind: TypeProto) -> TypeProto:
    """A plain value may stand where an optional one is declared."""
    return kind.optional_type.elem_type if kind.HasField("optional_type") else kind


def _types_differ(stated: TypeProto, found: TypeProto) -> bool:
    kinds = {kind.WhichOneof("value") for kind in (stated, found)}
    elements = {kind.tensor_type.elem_type for kind in (stated, found)}
    return len(kinds - {None, "sparse_tensor_type"}) > 1 or len(elements - {0}) > 1
