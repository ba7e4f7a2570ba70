"""Random changes to a model that are as large as its rounding."""

from __future__ import annotations

import math
from collections.abc import Collection, Hashable, Sequence

import numpy as np
from onnx import TensorProto

from onnxchain.loaders.graph import Graph, dtypes
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.graph.ir import Tensor, edits, op_traits, stored_value
from onnxchain.loaders.graph.passes import NodeBuilder

_INTEGERS = (
    TensorProto.INT8,
    TensorProto.UINT8,
    TensorProto.INT4,
    TensorProto.UINT4,
    TensorProto.INT16,
    TensorProto.UINT16,
)
SHORT_FLOATS = (int(TensorProto.FLOAT16), int(TensorProto.BFLOAT16))
_MOVED_SHARE = 1 / 12
"""Moving this share of the values by one step adds the variance that rounding does."""
_SMALL_WEIGHT = 1 << 16
_EXACT_BITS = 0b1111
"""A 16-bit float that ends in these zeros, such as 2 or 0.125, was not rounded. As an exponent it must not change."""
_ZERO_POINTS = {
    "DequantizeLinear": [2],
    "MatMulNBits": [3],
    "GatherBlockQuantized": [3],
    "DynamicQuantizeLSTM": [9, 11],
}
_ROUNDS_ITS_INPUT = ("DynamicQuantizeLinear", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul")


def rounded_weights(graph: Graph) -> dict[Tensor, Hashable]:
    """Return the stored tensors of a narrow type, each with a key that a transposed copy has too."""
    found: dict[Tensor, Hashable] = {}
    for tensor in (tensor for scope in graph.index.main.walk() for tensor in scope.tensors.values()):
        if (stored := stored_value(tensor)) is not None and stored.data_type in (*_INTEGERS, *SHORT_FLOATS):
            data = np.ascontiguousarray(graph.weights.read(stored)).reshape(-1).view(np.uint8)
            found[tensor] = data.size, int(data.sum(dtype=np.uint64)), int(np.count_nonzero(data))
    return found


class Disturbance:
    """One draw of the changes to one graph."""

    def __init__(self, graph: Graph, seed: Sequence[int], exact: Collection[str], of_activations: bool) -> None:
        """The `exact` weights are left alone, since the other side has the same."""
        self._graph, self._random = graph, np.random.default_rng(seed)
        self._done, self._noise = set(exact), dict[str, Array]()
        self.of_activations = of_activations

    def within_a_step(self, weight: Tensor) -> Array | None:
        """Return noise of up to half a step for each value of an integer weight, or None if it is to stay."""
        if weight.name not in self._done and (stored := stored_value(weight)) is not None:
            self._done.add(weight.name)
            self._noise[weight.name] = self._random.uniform(-0.5, 0.5, tuple(stored.dims))
        return self._noise.get(weight.name)  # layers that share a weight share its error

    def dithered(self, new: NodeBuilder, value: Tensor, step: Tensor) -> Tensor:
        """Return an activation with noise of up to half a step."""
        return new.op("Add", value, new.op("Mul", uniform_noise(new, value, 0.5, self._random), step))

    def move_short_floats(self) -> None:
        """Move the 16-bit weights by a unit in the last place. Small ones become float32, as the rest will."""
        for tensor, stored in self._weights(SHORT_FLOATS):
            values = np.array(self._graph.weights.read(stored))
            bits = values.reshape(-1).view(np.uint16)
            places = np.arange(bits.size) if bits.size <= _SMALL_WEIGHT else self._places(bits.size)
            places = places[(bits[places] & _EXACT_BITS != 0) & (bits[places] & _EXACT_BITS != _EXACT_BITS)]
            before = values.astype(np.float32) if bits.size <= _SMALL_WEIGHT else None
            bits[places] += self._random.choice(np.array([1, -1], np.int16), places.size).view(np.uint16)
            if before is not None:
                with np.errstate(invalid="ignore"):
                    step = np.nan_to_num(values.astype(np.float32) - before)
                values = np.asarray(before + step * self._random.uniform(0, 0.5, step.shape), np.float32)
            edits.set_constant(tensor, self._graph.weights.make_tensor(values))

    def move_integers(self) -> None:
        """Move some values of each integer weight by one, and add noise wherever an activation is still rounded."""
        for tensor, stored in self._weights(_INTEGERS):
            if len(stored.dims) > 1 and (bits := _bits_in_use(tensor, stored)):
                values = np.array(self._graph.weights.read(stored))
                self._move(values.reshape(-1), bits)
                edits.set_constant(tensor, self._graph.weights.make_tensor(values))
        for node in list(self._graph.nodes()):
            new, value = NodeBuilder(node.scope, "dither"), node.inputs[0] if node.inputs else None
            if value and node.op_type in _ROUNDS_ITS_INPUT and any(r.op != "Mul" for r in node.outputs[0].readers):
                span = new.op("Sub", new.op("ReduceMax", value, keepdims=0), new.op("ReduceMin", value, keepdims=0))
                edits.set_input(node, 0, self.dithered(new, value, new.op("Div", span, new.constant(255, np.float32))))
            elif (
                value
                and node.op_type == "QuantizeLinear"
                and (scale := stored_value(node.inputs[1]))
                and math.prod(scale.dims) == 1
            ):
                edits.set_input(node, 0, self.dithered(new, value, node.inputs[1]))

    def _move(self, values: Array, bits: int) -> None:
        """Several codes of fewer `bits` may be packed into each value."""
        width = dtypes.bits(dtypes.from_numpy(values.dtype))
        for shift in range(0, width, bits):
            places = self._places(values.size)
            old, steps = values[places].astype(np.int32), self._random.choice([-1, 1], places.size)
            least = 0 if values.dtype.name.startswith("u") else -(1 << bits - 1)
            codes = old if bits == width else (old >> shift) & ((1 << bits) - 1)
            values[places] = old + ((np.clip(codes + steps, least, least + (1 << bits) - 1) - codes) << shift)

    def _places(self, size: int) -> Array:
        """Return distinct places, one at random in each run of twelve."""
        run = round(1 / _MOVED_SHARE)
        places = np.arange(0, size, run) + self._random.integers(run, size=-(-size // run), dtype=np.uint8)
        return np.asarray(places[places < size])

    def _weights(self, types: Collection[int]) -> list[tuple[Tensor, TensorProto]]:
        tensors = (tensor for scope in self._graph.index.main.walk() for tensor in scope.tensors.values())
        stored = ((tensor, stored_value(tensor)) for tensor in tensors if tensor.name not in self._done)
        return [(tensor, value) for tensor, value in stored if value is not None and value.data_type in types]


def uniform_noise(new: NodeBuilder, like: Tensor, size: float, random: np.random.Generator) -> Tensor:
    """Return a tensor that has new values from `-size` to `size` in each run."""
    return new.op("RandomUniformLike", like, low=-size, high=size, seed=float(random.integers(1 << 24)))


def _bits_in_use(tensor: Tensor, stored: TensorProto) -> int | None:
    """Return the width of a weight's codes, or None if the tensor is no weight."""
    pending = [tensor]
    for source in pending:
        for node in source.readers:
            if node.op in op_traits.SELECTIONS and node.inputs[0] is source:
                pending += node.outputs
            elif node.inputs.index(source) in _ZERO_POINTS.get(node.op_type, ()) if source in node.inputs else True:
                continue
            elif node.op_type in ("MatMulNBits", "GatherBlockQuantized") and stored.data_type == TensorProto.UINT8:
                return int(node.attribute("bits", 4))
            elif node.op_type in ("Cast", "DequantizeLinear") or op_traits.is_quantized(node.op_type):
                return dtypes.bits(stored.data_type)
    return None
