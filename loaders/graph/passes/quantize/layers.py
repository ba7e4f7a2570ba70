"""Finding the layers of a graph: the nodes that multiply by a stored weight, or look rows up in one."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from onnxchain.errors import InputError
from onnxchain.loaders.graph import dtypes
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.ir import Node, Tensor, edits, op_traits, stored_or_default_value
from onnxchain.loaders.graph.passes.function_inlining import inline_functions
from onnxchain.loaders.graph.passes.tied_weights import share_transposed_weights
from onnxchain.loaders.graph.weights import Span

_QUANTIZABLE = ("MatMul", "Gemm", "Conv", "Gather")
_SLAB_BYTES = 4 << 20
_SMALL_TABLE = 1024
"""A table with fewer values does not matter for size, and may well hold exact numbers."""


@dataclass(frozen=True)
class Layer:
    """A node with a weight. Its *rows* are the weight as a matrix with one row for each output channel, or token."""

    node: Node
    weight: Tensor
    stored: TensorProto
    is_transposed: bool = False
    """Whether the weight is stored with its output channels along the last axis."""

    @property
    def kind(self) -> str | None:
        """`matrix`, `conv` or `table`."""
        return op_traits.layer_kind(self.node.op)

    @property
    def key(self) -> str:
        """The name of the layer's output, which identifies it in every copy of a prepared graph."""
        return self.node.outputs[0].name

    @property
    def name(self) -> str:
        return self.node.name or self.key

    @property
    def shape(self) -> tuple[int, int]:
        """The number of rows, and their width."""
        dims = list(self.stored.dims)
        return (dims[1], dims[0]) if self.is_transposed else (dims[0], int(np.prod(dims[1:])))

    @property
    def dtype(self) -> np.dtype[np.floating]:
        return dtypes.to_numpy(self.stored.data_type)

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    @property
    def is_small_table(self) -> bool:
        return self.kind == "table" and self.size < _SMALL_TABLE

    def slabs(self) -> Iterator[Array]:
        """Yield the rows in float32, a few at a time. A weight that is stored by rows is never in memory whole."""
        (count, width), weights = self.shape, self.weight.scope.index.weights
        step, weight = max(_SLAB_BYTES // (4 * width), 1), weights.find(self.stored)
        whole = None if weight and not self.is_transposed else weights.read(self.stored)
        for start in range(0, count, step):
            if weight and whole is None:
                size = width * self.dtype.itemsize
                part = Span(weight.span.file, weight.span.offset + start * size, min(step, count - start) * size)
                rows = np.frombuffer(part.read(), self.dtype).reshape(-1, width)
            else:
                assert whole is not None
                rows = (whole.T if self.is_transposed else whole.reshape(count, width))[start : start + step]
            if not np.isfinite(rows).all():
                raise InputError(f"weight {self.weight.name!r} has NaN or infinity. Name {self.name!r} in keep_nodes.")
            yield np.ascontiguousarray(rows, np.float32)

    def rows(self) -> Array:
        return np.concatenate(list(self.slabs()))


def find_layers(graph: Graph) -> dict[str, Layer]:
    """Return the layers of a graph and its subgraphs, by key and in running order."""
    layers = (
        _as_layer(node) for node in graph.index.main.running_order() if node.op in _QUANTIZABLE and len(node.inputs) > 1
    )
    return {layer.key: layer for layer in layers if layer}


def _as_layer(node: Node) -> Layer | None:
    weight, is_flipped = node.inputs[node.op != "Gather"], False
    while (producer := weight.producer) is not None and producer.op in ("Identity", "Transpose"):
        if producer.op == "Transpose" and (
            node.op in ("Conv", "Gather") or producer.attribute("perm", [1, 0]) != [1, 0]
        ):
            return None
        weight, is_flipped = producer.inputs[0], is_flipped ^ (producer.op == "Transpose")
    stored = stored_or_default_value(weight)
    if stored is None or stored.data_type not in (TensorProto.FLOAT, TensorProto.FLOAT16) or 0 in stored.dims:
        return None
    if node.op == "Conv":
        return Layer(node, weight, stored)
    if len(stored.dims) != 2 or (node.op == "Gather" and node.attribute("axis", 0) not in (0, -2)):
        return None
    return Layer(node, weight, stored, node.op != "Gather" and is_flipped == bool(node.attribute("transB")))


def prepare_for_quantizing(graph: Graph) -> None:
    """Validate a graph, inline its functions, store a tied embedding once, and make all tensor names unique."""
    graph.validate()
    inline_functions(graph)
    edits.allow_unlisted_initializers(graph.index)
    share_transposed_weights(graph.index)
    seen: set[str] = set()
    for scope in graph.index.main.walk():
        for tensor in [tensor for tensor in scope.tensors.values() if tensor.name in seen]:
            edits.rename(tensor, graph.index.fresh_name(tensor.name))
        seen.update(scope.tensors)


def nothing_to_quantize(graph: Graph) -> str:
    """Return the note for a model in which a step has found no layer."""
    if any(op_traits.is_quantized(node.op_type) for node in graph.nodes()):
        return "found nothing to quantize, since the model is quantized already"
    return "found nothing to quantize"


def tied_weights(layers: Collection[Layer]) -> set[Tensor]:
    """Return the embeddings that are also the weight of a head."""
    return {layer.weight for layer in layers if layer.kind == "table"} & {
        layer.weight for layer in layers if layer.kind == "matrix"
    }
