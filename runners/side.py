"""One side of a comparison: something that runs, which is usually a model on a backend."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from onnxchain._lazy import is_built_in
from onnxchain.errors import BackendError
from onnxchain.loaders.graph import Graph, Origin
from onnxchain.loaders.graph.analysis import output_ports
from onnxchain.loaders.graph.ir import edits
from onnxchain.loaders.graph.passes import has_parts, inline_invalid_branches
from onnxchain.loaders.tensor_metadata import TensorMetadata
from onnxchain.runners.base import Backend, BaseRunner
from onnxchain.runners.inputs.feeds import Feed, model_inputs
from onnxchain.runners.inputs.generated.reach import Reach
from onnxchain.runners.inputs.recurrence.decoder import find_decoder
from onnxchain.runners.inputs.recurrence.recurrence import Recurrence
from onnxchain.runners.inputs.recurrence.stepper import Stepper
from onnxchain.runners.inputs.recurrence.token_rules import read_token_rules
from onnxchain.runners.isolation.isolated import make_runner
from onnxchain.runners.parts_runner import PartsRunner
from onnxchain.runners.precision import Precision, lowest, output_precisions
from onnxchain.runners.random_ops import noise_sources, seeded


@dataclass(frozen=True)
class Side:
    """Something that runs. A check compares two sides: the reference and the candidate.

    The defaults suit a side whose inside cannot be seen. A subclass implements `start`.
    """

    name: str
    graph: Graph
    """The side's model or, if it has none, a graph with its interface, from which its feeds are derived."""

    @property
    def inputs(self) -> TensorMetadata:
        """The inputs that a feed must have. It is empty for a runner that does not describe them."""
        return model_inputs(self.graph)

    @property
    def optional_inputs(self) -> TensorMetadata:
        return TensorMetadata()

    @property
    def outputs(self) -> list[str]:
        """The names of the outputs. It is empty if only a run can tell."""
        return [tensor.name for tensor in self.graph.index.main.outputs]

    @property
    def traceable(self) -> ModelSide | None:
        """The model whose inner tensors can be observed and whose nodes can be cut out, if there is one."""
        return None

    @property
    def origin(self) -> Origin:
        """What earlier steps have done to the side."""
        return Origin()

    @property
    def builds_for_feeds(self) -> bool:
        """Whether `start` has to be given feeds that span all shapes to come."""
        return False

    @property
    def noise(self) -> list[str]:
        """What generates the random numbers, followed by any random ops. Only equal ones give the same numbers."""
        return [type(self).__name__]

    @property
    def seeds_random_ops(self) -> bool:
        return False

    @property
    def may_keep_state(self) -> bool:
        """Whether a run may affect the next."""
        return True

    def warnings(self) -> list[str]:
        """Return what the runs so far have shown that a user should know."""
        return []

    def reach(self) -> Reach:
        """Return what the side asks of generated feeds."""
        return Reach()

    def precisions(self, state: Mapping[str, str]) -> dict[str, Precision]:
        """Return the precision of each output, as far as it is known, and under `""` the lowest of them all."""
        return {"": Precision.FP32}

    def computes(self, name: str) -> bool:
        """Return whether `exposing` can make a tensor of this name an output."""
        return False

    def exposing(self, names: list[str]) -> Self:
        """Return a side that also has the named tensors as outputs. This side is not modified."""
        return self

    def following(self, state: Mapping[str, str]) -> Recurrence:
        """Return the recurrence by which this side follows a reference that feeds `state` back."""
        decoder = find_decoder(self.inputs or model_inputs(self.graph), self.outputs or list(state.values()))
        return Recurrence(state, decoder=decoder and replace(decoder, rules=read_token_rules(self.graph.origin.path)))

    def stepper(self, recurrence: Recurrence) -> Stepper:
        """Return what takes this side through a series of runs, such as token by token."""
        return Stepper(recurrence, self.inputs, self.optional_inputs, takes_all=not self.outputs)

    def start(self, feeds: list[Feed], seed: int) -> BaseRunner:
        """Return an active runner in its initial state. The caller deactivates it."""
        raise NotImplementedError


@dataclass(frozen=True)
class ModelSide(Side):
    """A side that is a model on a backend."""

    backend: Backend

    @property
    def traceable(self) -> ModelSide:
        return self

    @property
    def origin(self) -> Origin:
        return self.graph.origin

    @property
    def seeds_random_ops(self) -> bool:
        return self.backend.seeds_random_ops

    @property
    def may_keep_state(self) -> bool:
        return not is_built_in(type(self.backend))

    @property
    def optional_inputs(self) -> TensorMetadata:
        return model_inputs(self.graph, with_default=True)

    @property
    def builds_for_feeds(self) -> bool:
        return self.backend.builds_for_feeds

    @property
    def noise(self) -> list[str]:
        return [type(self.backend).__name__, *sorted(noise_sources(self.graph))]

    def reach(self) -> Reach:
        return self.backend.reach(self.graph)

    def precisions(self, state: Mapping[str, str]) -> dict[str, Precision]:
        """Only what an output depends on counts for it, and with `state` what its fed-back inputs came from."""
        found = output_precisions(self.graph, {})
        fed = {name: found.get(source, Precision.FP32) for name, source in state.items()}
        if lowest(fed.values()) is not Precision.FP32:
            found = output_precisions(self.graph, fed)
        found[""] = lowest(found.values())
        return {name: lowest([precision, self.backend.preset()]) for name, precision in found.items()}

    def computes(self, name: str) -> bool:
        tensor = self.graph.index.main.tensors.get(name)
        return tensor is not None and tensor.is_defined

    def start(self, feeds: list[Feed], seed: int) -> BaseRunner:
        """Create and activate a runner. Random ops that have no seed get one derived from `seed`."""
        graph = seeded(self.graph, seed)
        is_split = has_parts(graph) and not self.builds_for_feeds
        runner = PartsRunner(graph, self.backend) if is_split else make_runner(self.backend, graph, feeds)
        try:
            runner.activate()
        except BackendError as error:
            error.step = self.name
            raise
        return runner

    def exposing(self, names: list[str]) -> Self:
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
