"""Every tensor of a run, computed a window of nodes at a time and kept on disk beyond a budget."""

from __future__ import annotations

import logging
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxchain.errors import BackendError, InputError
from onnxchain.loaders.graph.dtypes import raw_bytes
from onnxchain.loaders.graph.ir import Node, Tensor, stored_or_default_value
from onnxchain.loaders.graph.weights import ScratchFile, Span
from onnxchain.runners.isolation.process import WorkerLostError
from onnxchain.runners.tracing.submodels import SubmodelExtractor

_log = logging.getLogger(__name__)
_SMALL = 4096


def memory_budget(max_memory: int | None = None) -> int:
    if max_memory is not None and max_memory <= 0:
        raise InputError(f"max_memory must be a number of bytes above 0, not {max_memory}.")
    return max_memory or 10**9


@dataclass(frozen=True)
class _Spilled:
    span: Span
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


class Trace:
    """The values that one side computes. Those that it has not computed are looked up in `base`.

    Of `memory`, a window's weights and tensors get half, and the values that a trace keeps in memory an eighth.
    """

    def __init__(self, cutter: SubmodelExtractor, memory: int, base: Trace | None = None) -> None:
        self.cutter = cutter
        self.memory = memory
        self._base = base
        self._values: dict[Tensor, Any] = {}
        self._room = memory // 8
        self._scratch: ScratchFile | None = None

    def __contains__(self, tensor: object) -> bool:
        return tensor in self._values

    def __getitem__(self, tensor: Tensor) -> Any:
        if tensor in self._values:
            value = self._values[tensor]
            if isinstance(value, _Spilled):
                return np.frombuffer(value.span.read(), value.dtype).reshape(value.shape)
            return value
        if self._base is not None:
            return self._base[tensor]
        if tensor.name not in self.cutter.feed and (message := stored_or_default_value(tensor)) is not None:
            return self.cutter.side.graph.weights.read(message)
        return self.cutter.feed.get(tensor.name)

    def __setitem__(self, tensor: Tensor, value: Any) -> None:
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind != "O":
            if value.nbytes > max(self._room, _SMALL):
                self._scratch = self._scratch or ScratchFile()
                span = self._scratch.append([raw_bytes(np.asarray(value))], value.nbytes)
                value = _Spilled(span, value.dtype, value.shape)
            else:
                value = np.array(value)  # the backend's array may keep all of its session's memory alive
                self._room -= value.nbytes
        self._values[tensor] = value

    def form(self, tensor: Tensor) -> tuple[np.dtype[Any], tuple[int, ...]] | None:
        """The type and shape of an array, without reading it."""
        value = self._values[tensor] if tensor in self._values else self[tensor]
        return (value.dtype, value.shape) if isinstance(value, np.ndarray | _Spilled) else None

    def compute(self, nodes: Sequence[Node], wanted: Container[Tensor] | None = None) -> None:
        """Run some nodes, and keep all their results, or the wanted ones and those that later nodes need."""
        for window in self.windows(nodes):
            for values in self.run(window, self.__getitem__, wanted):
                for tensor, value in values.items():
                    self[tensor] = value
                values.clear()

    def run(
        self,
        nodes: Sequence[Node],
        value: Callable[[Tensor], Any],
        wanted: Container[Tensor] | None = None,
        fed: Mapping[Tensor, Tensor] | None = None,
    ) -> Iterator[dict[Tensor, Any]]:
        """Run a window, in halves if the backend refuses it whole. With `fed`, a node that fails is passed over."""
        cutter, exits = self.cutter, set(self.cutter.exits(nodes))
        outputs = [tensor for tensor in cutter.results(nodes) if wanted is None or tensor in wanted or tensor in exits]
        try:
            yield cutter.run(cutter.cut(nodes, outputs, value, fed or ())) if outputs else {}
        except BackendError as error:
            if isinstance(error, WorkerLostError) or (len(nodes) == 1 and fed is None):
                raise
            if len(nodes) > 1:
                for half in (nodes[: len(nodes) // 2], nodes[len(nodes) // 2 :]):
                    yield from self.run(half, value, wanted, fed)

    def windows(self, nodes: Sequence[Node]) -> Iterator[Sequence[Node]]:
        """Runs of nodes that fit the budget. A node that is too large by itself gets a window of its own."""
        start, used, sizes = 0, 0, dict[Tensor, int]()
        for position, node in enumerate(nodes):
            read = {tensor: sizes.get(tensor) or self.cutter.info(tensor).nbytes or 0 for tensor in node.dependencies()}
            # Where a size depends on the data, the inputs are the best guess.
            guess = max((size for tensor, size in read.items() if not self.cutter.is_constant(tensor)), default=0)
            made = {tensor: self.cutter.info(tensor).nbytes or guess for tensor in node.outputs if tensor}
            # A backend holds a weight twice while it repacks it, and a result while it hands it over.
            cost = 2 * (sum(size for tensor, size in read.items() if tensor not in sizes) + sum(made.values()))
            if position > start and used + cost > self.memory // 2:
                _log.info("Running nodes %d to %d of %d in %s", start + 1, position, len(nodes), self.cutter.side.name)
                yield nodes[start:position]
                start, used = position, 0
            used += cost
            sizes |= made
        yield nodes[start:]


def trace(cutter: SubmodelExtractor, memory: int, wanted: Container[Tensor] | None = None) -> Trace:
    _log.info("Tracing %s", cutter.side.name)
    found = Trace(cutter, memory)
    found.compute(cutter.nodes, wanted)
    return found
