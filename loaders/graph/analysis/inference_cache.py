"""Reusing what was inferred for a node when another has the same op, attributes and inputs, as repeated layers do."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from onnxchain.loaders.graph.analysis.symbolic_dims import Symbols
from onnxchain.loaders.graph.analysis.tensor_info import UNKNOWN, NodeContext, TensorInfo


class InferenceCache:
    """Holds the results that neither changed the symbol table nor would differ now that it has changed."""

    def __init__(self, symbols: Symbols) -> None:
        self._symbols = symbols
        self._revision = symbols.revision
        self._results: dict[Hashable, list[TensorInfo | int]] = {}
        """A number stands for the input at that position, whose info a node has passed on."""

    def infer(self, ctx: NodeContext, compute: Callable[[NodeContext], list[TensorInfo]]) -> list[TensorInfo]:
        """Return what `compute` gives for a node of a standard op without subgraphs."""
        if self._revision != self._symbols.revision:
            self._revision = self._symbols.revision
            self._results.clear()
        if (key := _key(ctx)) is None:
            return compute(ctx)
        if (known := self._results.get(key)) is not None:
            return [ctx.inputs[item] if isinstance(item, int) else _copy(item) for item in known]
        infos = compute(ctx)
        if self._revision == self._symbols.revision and all(ctx.inputs.count(info) <= 1 for info in infos):
            self._results[key] = [ctx.inputs.index(info) if info in ctx.inputs else info for info in infos]
        return infos


def _key(ctx: NodeContext) -> Hashable:
    node = ctx.node
    parts: list[Hashable] = [node.op, node.scope.owner is None, len(node.inputs)]
    for tensor, info in zip(node.inputs, ctx.inputs, strict=True):
        if info.container is not None:
            return None
        value = info.value
        elements = None if value is None else tuple(value.flat) if value.dtype.hasobject else value.tobytes()
        parts.append((info.dtype, info.shape, info.constant, elements) if tensor.name else None)
    for tensor in node.outputs:
        parts.append(not tensor.name)
    for attribute in node.proto.attribute:
        parts.append(attribute.SerializeToString())
    return tuple(parts)


def _copy(info: TensorInfo) -> TensorInfo:
    """Two tensors must not share an info, since its identity stands for a tensor's unknown elements."""
    return info if info is UNKNOWN else TensorInfo(info.dtype, info.shape, info.value, info.constant, info.container)
