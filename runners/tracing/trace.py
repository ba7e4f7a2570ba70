"""Record the tensors of a run within a memory budget: run a window of nodes at a time, and spill values to disk."""

from __future__ import annotations

import logging
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from typing import Any

from onnxchain.errors import BackendError, InputError
from onnxchain.loaders.graph.ir import Node, Tensor, stored_or_default_value
from onnxchain.runners.isolation.process import WorkerLostError
from onnxchain.runners.tracing.submodels import SubmodelExtractor
from onnxchain.runners.tracing.value_store import ValueStore

_log = logging.getLogger(__name__)


def memory_budget(max_memory: int | None = None) -> int:
    """Validate `max_memory` and return it, or the default of 1 GB if it is None."""
    if max_memory is not None and max_memory <= 0:
        raise InputError(f"max_memory must be a number of bytes above 0, not {max_memory}.")
    return max_memory or 10**9


class Trace(ValueStore[Tensor]):
    """The tensor values that one side computes. A value that is not in this trace is looked up in `base`.

    Nodes run in windows: groups of consecutive nodes, each extracted as a submodel. Half of the `memory` bytes go to a
    window's weights and tensors, and an eighth to the recorded values. Values beyond that are spilled to disk.
    """

    def __init__(self, cutter: SubmodelExtractor, memory: int, base: Trace | None = None) -> None:
        super().__init__(memory // 8)
        self.cutter = cutter
        self.memory = memory
        self._base = base

    def __getitem__(self, tensor: Tensor) -> Any:
        if tensor in self:
            return super().__getitem__(tensor)
        if self._base is not None:
            return self._base[tensor]
        if tensor.name not in self.cutter.feed and (message := stored_or_default_value(tensor)) is not None:
            return self.cutter.side.graph.weights.read(message)
        return self.cutter.feed.get(tensor.name)

    def compute(self, nodes: Sequence[Node], wanted: Container[Tensor] | None = None) -> None:
        """Run `nodes` and record their outputs: all of them, or only those in `wanted` and those needed later."""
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
        """Run a window and yield its outputs. If the backend fails on the window, run each half of it, recursively.

        A single node that fails raises `BackendError`, unless `fed` is given, in which case the node is skipped.
        `value` and `fed` are as for `SubmodelExtractor.cut`.
        """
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
        # A backend holds a weight twice while it repacks it, and an output twice while it returns it.
        return self.cutter.windows(nodes, self.memory // 4)


def trace(cutter: SubmodelExtractor, memory: int, wanted: Container[Tensor] | None = None) -> Trace:
    """Run the whole model and return its trace. `wanted` is as for `Trace.compute`."""
    _log.info("Tracing %s", cutter.side.name)
    result = Trace(cutter, memory)
    result.compute(cutter.nodes, wanted)
    return result
