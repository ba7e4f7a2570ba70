"""One side of a comparison: a model together with the backend that runs it."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace

from onnxchain.errors import BackendError
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.analysis import output_ports
from onnxchain.loaders.graph.ir import edits
from onnxchain.loaders.graph.passes import inline_invalid_branches
from onnxchain.runners.base import Backend, BaseRunner
from onnxchain.runners.inputs.feeds import Feed
from onnxchain.runners.isolation.isolated import make_runner
from onnxchain.runners.random_ops import noise_sources, seeded


@dataclass(frozen=True)
class Side:
    """A model and the backend that runs it. A check compares two sides: the reference and the candidate."""

    name: str
    graph: Graph
    backend: Backend

    @property
    def outputs(self) -> list[str]:
        return [tensor.name for tensor in self.graph.index.main.outputs]

    @property
    def noise(self) -> list[str]:
        """The backend's class name, followed by the output names of the model's random ops.

        Two sides can generate the same random numbers only if these lists are equal.
        """
        return [type(self.backend).__name__, *sorted(noise_sources(self.graph))]

    def computes(self, name: str) -> bool:
        """Return whether the main graph defines a tensor with this name."""
        tensor = self.graph.index.main.tensors.get(name)
        return tensor is not None and tensor.is_defined

    def start(self, feeds: list[Feed], seed: int) -> BaseRunner:
        """Create and activate a runner. Random ops that have no seed get one derived from `seed`."""
        runner = make_runner(self.backend, seeded(self.graph, seed), feeds)
        try:
            runner.activate()
        except BackendError as error:
            error.step = self.name
            raise
        return runner

    def exposing(self, names: list[str]) -> Side:
        """Return a side whose model also has the named tensors as outputs. This side is not modified."""
        if not set(names).difference(self.outputs):
            return self
        graph = self.graph.copy()
        tensors = [graph.tensor(name) for name in dict.fromkeys(self.outputs + names)]
        edits.set_outputs(graph.index.main, output_ports(graph.index, tensors))
        inline_invalid_branches(graph)
        return replace(self, graph=graph)


def label(model: object, default: str) -> str:
    """Return the name of a model for reports: its path if it was given as one, and otherwise `default`."""
    return os.fspath(model) if isinstance(model, str | os.PathLike) else default
