"""One side of a comparison: something that runs, which is usually a model on a backend."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import Protocol

from onnxchain.errors import BackendError
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.analysis import output_ports
from onnxchain.loaders.graph.ir import edits
from onnxchain.loaders.graph.passes import inline_invalid_branches
from onnxchain.loaders.tensor_metadata import TensorMetadata
from onnxchain.runners.base import Backend, BaseRunner
from onnxchain.runners.inputs.feeds import Feed, model_inputs
from onnxchain.runners.isolation.isolated import make_runner
from onnxchain.runners.random_ops import noise_sources, seeded


class Side(Protocol):
    """Something that runs. A check compares two sides: the reference and the candidate."""

    @property
    def name(self) -> str: ...

    @property
    def inputs(self) -> TensorMetadata:
        """The inputs that a feed must have. It is empty for a runner that does not describe them."""

    @property
    def optional_inputs(self) -> TensorMetadata: ...

    @property
    def outputs(self) -> list[str]:
        """The names of the outputs. It is empty if only a run can tell."""

    @property
    def template(self) -> Graph:
        """The graph that feeds for this side are derived from."""

    @property
    def noise(self) -> list[str]:
        """What generates the side's random numbers. Two sides can generate the same ones only if this is equal."""

    @property
    def builds_for_feeds(self) -> bool:
        """Whether `start` has to be given feeds that span all shapes to come."""

    def start(self, feeds: list[Feed], seed: int) -> BaseRunner:
        """Return an active runner in its initial state. The caller deactivates it."""


@dataclass(frozen=True)
class ModelSide:
    """A side that is a model on a backend. Only such a side can be traced, to locate or reduce a failure."""

    name: str
    graph: Graph
    backend: Backend

    @property
    def inputs(self) -> TensorMetadata:
        return model_inputs(self.graph)

    @property
    def optional_inputs(self) -> TensorMetadata:
        return model_inputs(self.graph, with_default=True)

    @property
    def template(self) -> Graph:
        return self.graph

    @property
    def builds_for_feeds(self) -> bool:
        return self.backend.builds_for_feeds

    @property
    def outputs(self) -> list[str]:
        return [tensor.name for tensor in self.graph.index.main.outputs]

    @property
    def noise(self) -> list[str]:
        """The backend's class name, followed by the output names of the model's random ops."""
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

    def exposing(self, names: list[str]) -> ModelSide:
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
