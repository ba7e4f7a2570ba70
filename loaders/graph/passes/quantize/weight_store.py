"""The quantized weights of a model, in the layouts that backends take. Each is computed once, and kept on disk."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from onnx import TensorProto

from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.graph.ir import Scope, Tensor, edits
from onnxchain.loaders.graph.passes.quantize.layers import Layer
from onnxchain.loaders.graph.passes.quantize.rounding import Grid, Rounded, round_rows, widened
from onnxchain.loaders.graph.weights import Weight, WeightStore

_Key = tuple[str, bool, Grid]


@dataclass(frozen=True)
class Packed:
    """A weight's unsigned codes by rows, with the low bits of a byte first, and its scales and zero points."""

    codes: TensorProto
    scales: TensorProto
    zeros: TensorProto
    """They are always written, since providers disagree on the default."""


class QuantizedWeights:
    """Rounds the weights of layers on demand. It serves all copies of one graph."""

    def __init__(self, store: WeightStore) -> None:
        self._store = store
        self.energies: dict[str, Array] = {}
        """For some weights by name, the energy of each channel of their input."""
        self._packed: dict[_Key, Packed] = {}
        self._signed: dict[tuple[_Key, bool], TensorProto] = {}

    def compensate(self, layers: list[Layer], grid: Grid, hessian: list[Array]) -> None:
        """Round the weights of layers that share an input now, so that their errors on that input cancel."""
        rounded = round_rows(np.concatenate([layer.rows() for layer in layers]), grid, layers[0].dtype, hessian)
        start = 0
        for layer in layers:
            part = slice(start, start := start + layer.shape[0])
            own = Rounded(rounded.codes[part], rounded.scales[part], rounded.zeros[part])
            self._packed[_key(layer, grid)] = self._pack(layer, grid, iter([own]))

    def packed(self, layer: Layer, grid: Grid) -> Packed:
        if (key := _key(layer, grid)) not in self._packed and grid.min_scale:
            usual = self.rounded(layer, replace(grid, min_scale=0.0))
            self._packed[key] = self._pack(layer, grid, iter([widened(usual, grid.min_scale)]))
        elif key not in self._packed:
            slabs = [layer.rows()] if grid.per_tensor else layer.slabs()
            energy = self.energies.get(layer.weight.name) if layer.kind == "matrix" and grid.bits < 8 else None
            self._packed[key] = self._pack(
                layer, grid, (round_rows(rows, grid, layer.dtype, None, energy) for rows in slabs)
            )
        return self._packed[key]

    def rounded(self, layer: Layer, grid: Grid) -> Rounded:
        packed = self.packed(layer, grid)
        codes, scales = self._store.read(packed.codes), self._store.read(packed.scales).astype(np.float32)
        zeros = self._store.read(packed.zeros)
        if grid.bits == 4:
            codes, zeros = _unpack(codes), _unpack(zeros)[:, : scales.shape[1]]
        return Rounded(codes, scales, zeros)

    def signed(self, layer: Layer, grid: Grid, by_columns: bool) -> TensorProto:
        """Return the codes less the middle one, in the shape of the weight or, `by_columns`, with the rows last."""
        if (key := (_key(layer, grid), by_columns)) not in self._signed:
            codes = self.rounded(layer, grid).codes
            values = (codes.reshape(len(codes), -1)[:, : layer.shape[1]] - np.uint8(grid.middle)).view(np.int8)
            values = values.reshape(layer.stored.dims) if layer.kind == "conv" else values.T if by_columns else values
            self._signed[key] = self.integers(values, grid.bits)
        return protos.clone(self._signed[key])

    def integers(self, values: Array, bits: int) -> TensorProto:
        """Store int8 values as a tensor of int8 or int4."""
        if bits != 4:
            return self._store.make_tensor(values)
        tensor = self._store.make_tensor(_pack(np.ascontiguousarray(values).view(np.uint8).ravel() & 15))
        tensor.data_type, tensor.dims[:] = TensorProto.INT4, values.shape
        return tensor

    def _pack(self, layer: Layer, grid: Grid, parts: Iterator[Rounded]) -> Packed:
        count, width = layer.shape
        size, scales, zeros = grid.block or width, [], []
        dims = [count, -(-width // size), -(-size * grid.bits // 8) if grid.bits == 4 else size]

        def chunks() -> Iterator[memoryview]:
            for part in parts:
                scales.append(part.scales.astype(layer.dtype))
                zeros.append(_pack(part.zeros) if grid.bits == 4 else part.zeros)
                yield np.ascontiguousarray(_pack(part.codes) if grid.bits == 4 else part.codes).reshape(-1).data

        codes = TensorProto(data_type=TensorProto.UINT8, dims=dims)
        self._store.attach(codes, Weight(self._store.spill_parts(chunks(), int(np.prod(dims)))))
        return Packed(
            codes, self._store.make_tensor(np.concatenate(scales)), self._store.make_tensor(np.concatenate(zeros))
        )


class Constants:
    """Adds quantized tensors to one graph, beside the weight that they replace, once for all layers that share it."""

    def __init__(self) -> None:
        self._added: dict[tuple[_Key, str, Scope], Tensor] = {}

    def add(self, layer: Layer, grid: Grid, role: str, value: TensorProto | Array, is_local: bool = False) -> Tensor:
        """A tensor that `is_local` goes beside the layer's node, which may be in a subgraph."""
        scope = layer.node.scope if is_local else layer.weight.scope
        if (key := (_key(layer, grid), role, scope)) not in self._added:
            stored = protos.clone(value) if isinstance(value, TensorProto) else scope.index.weights.make_tensor(value)
            self._added[key] = edits.add_constant(scope, f"{layer.weight.name}_{role}", stored)
        return self._added[key]


def _key(layer: Layer, grid: Grid) -> _Key:
    """A weight's token is part of its key, since smoothing gives a name new values."""
    version = layer.stored.external_data[0].value if layer.stored.external_data else hash(layer.stored.raw_data)
    return f"{layer.weight.name} {version}", layer.is_transposed, grid


def _pack(codes: Array) -> Array:
    even = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, 1)]) if codes.shape[-1] % 2 else codes
    return np.asarray(even[..., ::2] | (even[..., 1::2] << 4))


def _unpack(data: Array) -> Array:
    return np.stack([data & 15, data >> 4], -1).reshape(*data.shape[:-1], -1)
