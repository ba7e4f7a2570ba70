"""Lazy evaluation of large constant tensors."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.graph.ir import Node, Tensor, stored_value
from onnxchain.loaders.graph.weights import WeightStore


class LargeConstants:
    """Computes each large constant only when its value is requested, and then stores the result on disk."""

    def __init__(self, weights: WeightStore, compute: Callable[[Node], list[Array]]) -> None:
        self._weights = weights
        self._compute = compute
        self._pending: set[Tensor] = set()
        self._done: dict[Tensor, TensorProto] = {}

    def postpone(self, tensor: Tensor) -> None:
        """Mark a tensor as a constant that is to be computed on request."""
        self._done.pop(tensor, None)
        self._pending.add(tensor)

    def keep(self, tensor: Tensor, value: Array) -> None:
        """Store the computed value of a tensor."""
        self._pending.discard(tensor)
        self._done[tensor] = self._weights.make_tensor(value)

    def forget(self, tensor: Tensor) -> None:
        self._pending.discard(tensor)
        self._done.pop(tensor, None)

    def message(self, tensor: Tensor) -> TensorProto:
        """Return a constant's value as a new `TensorProto`, first computing the postponed tensors that it needs."""
        needed = [tensor]
        while needed:
            node = needed[-1].producer
            if needed[-1] not in self._pending or node is None:
                needed.pop()
            elif waiting := [source for source in node.inputs if source in self._pending]:
                needed += waiting
            else:
                for output, value in zip(filter(None, node.outputs), self._compute(node), strict=True):
                    self.keep(output, np.asarray(value))
        found = self._done.get(tensor) or stored_value(tensor)
        assert found is not None, f"{tensor} is not constant"
        return protos.clone(found)
