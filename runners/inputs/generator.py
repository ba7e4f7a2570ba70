"""Feeds made from the graph alone."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from onnx import TypeProto, ValueInfoProto

from onnxchain.errors import InputError, did_you_mean
from onnxchain.loaders.base import ModelSource
from onnxchain.loaders.evaluation import Evaluation
from onnxchain.loaders.graph import Graph, dtypes, protos
from onnxchain.runners.inputs.feeds import Feed, model_inputs
from onnxchain.runners.inputs.roles import find_roles
from onnxchain.runners.inputs.sizes import SIZE_STRATEGIES, ShapePlan, SizeStrategy
from onnxchain.runners.inputs.spec import Inputs, InputsLike, as_inputs, given_feeds
from onnxchain.runners.inputs.values import ValueGenerator

_MAX_BYTES = 8 << 30
_USUAL_FEEDS, _MAX_FEEDS_FOR_SWITCHES = 3, 8


@dataclass(frozen=True)
class Attempt:
    """One way to make a model's feeds."""

    sizes: SizeStrategy = SIZE_STRATEGIES[0]
    tame: bool = False

    def __str__(self) -> str:
        return self.sizes.description + (" and small positive values" if self.tame else "")


class FeedGenerator:
    """Feeds for one model. The same seed gives the same feeds."""

    def __init__(self, graph: Graph, inputs: Inputs) -> None:
        self._inputs = inputs
        self._roles = find_roles(graph)
        ports = [port for port in graph.index.main.input_ports if not port.tensor.is_stored]
        self._types = {port.tensor.name: _tensor_type(port.info) for port in ports}
        for name in inputs.ranges:
            if name not in self._types:
                raise InputError(f"the model has no input {name!r} to give a range.{did_you_mean(name, self._types)}")
        declared = {name: protos.declared_shape(ValueInfoProto(type=kind)) for name, (kind, _) in self._types.items()}
        self._switches = {name: self._roles[name].settings for name in self._types if self._roles[name].settings}
        combinations = math.prod(map(len, self._switches.values()))
        self._plan = ShapePlan(declared, inputs, min(max(combinations, _USUAL_FEEDS), _MAX_FEEDS_FOR_SWITCHES))
        for name in self._types:
            if name not in inputs.shapes:
                self._plan.require(name, self._roles[name].sizes)

    def suit(self, other: Graph) -> list[str]:
        """Keep to sizes that another model takes too. Returns the inputs that this narrows."""
        narrowed = []
        for name, (_, shape) in model_inputs(other).items():
            sizes = {axis: size for axis, size in enumerate(shape or ()) if isinstance(size, int)}
            if name in self._types and shape is not None and self._plan.require(name, sizes, len(shape)):
                narrowed.append(name)
        return narrowed

    def attempts(self) -> Iterator[Attempt]:
        """The ways to try in turn, for a model that refuses some sizes or values."""
        ways = {
            repr([self._plan.shapes(way, n) for n in range(self._plan.count)]): way for way in reversed(SIZE_STRATEGIES)
        }
        has_signal = any(role.is_signal for role in self._roles.values())
        for tame in (False, True):
            yield from (
                Attempt(way, tame)
                for way in SIZE_STRATEGIES
                if way in ways.values() and (has_signal or not way.for_signals)
            )

    def feeds(self, attempt: Attempt) -> list[Feed]:
        shapes = [self._plan.shapes(attempt.sizes, number) for number in range(self._plan.count)]
        sizes = [(self._bytes(name, shape), name, shape) for feed in shapes for name, shape in feed.items()]
        if (total := sum(size for size, _, _ in sizes)) > _MAX_BYTES:
            _, name, shape = max(sizes)
            raise InputError(
                f"the generated feeds would take {total / 1e9:,.0f} GB, with {name!r} as {list(shape)}. "
                f"The limit is {_MAX_BYTES >> 30} GiB: give smaller sizes, a lower count or feed files."
            )
        return [self.feed(attempt, number) for number in range(self._plan.count)]

    def feed(self, attempt: Attempt, number: int, variant: int = 0) -> Feed:
        """One feed. Its variants have the same shapes and other values."""
        shapes = self._plan.shapes(attempt.sizes, number)
        timed = [shape for name, shape in shapes.items() if len(shape) > 1 and not self._roles[name].is_length]
        draw = ValueGenerator(
            np.random.default_rng([self._inputs.seed, number, variant]),
            number + variant,
            shortest=min((size for shape in shapes.values() for size in shape), default=1),
            steps=self._steps(timed[0], shapes) if timed else 1,
            tame=attempt.tame,
            switches=self._switched(number + variant),
        )
        feed: Feed = {}
        for name, (kind, is_sequence) in self._types.items():
            dtype, span = dtypes.to_numpy(kind.tensor_type.elem_type), self._inputs.ranges.get(name)
            items = [
                draw.within(name, dtype, shapes[name], *span)
                if span
                else draw.values(name, dtype, shapes[name], self._roles[name])
                for _ in range(2 + number % 2 if is_sequence else 1)
            ]
            feed[name] = items if is_sequence else items[0]
        return feed

    def _switched(self, number: int) -> dict[str, int]:
        """Every switch moves from one feed to the next at first, and in the end every combination has come up."""
        values, rest, turn = {}, number, 0
        for name, settings in self._switches.items():
            rest, digit = divmod(rest, len(settings))
            if (value := settings[(digit + turn) % len(settings)]) is not None:
                values[name] = value
            turn += digit
        return values

    def _steps(self, data: tuple[int, ...], shapes: dict[str, tuple[int, ...]]) -> int:
        """Time is the second axis, unless the lengths show that axis to be the batch."""
        batches = {shape[0] for name, shape in shapes.items() if self._roles[name].is_length and shape}
        return data[0] if data[1] in batches and data[0] not in batches else data[1]

    def _bytes(self, name: str, shape: tuple[int, ...]) -> int:
        return math.prod(shape) * dtypes.to_numpy(self._types[name][0].tensor_type.elem_type).itemsize


def _tensor_type(info: ValueInfoProto) -> tuple[TypeProto, bool]:
    """The type of the tensors that an input consists of, and whether it is a sequence of them."""
    kind = info.type.optional_type.elem_type if info.type.HasField("optional_type") else info.type
    is_sequence = kind.HasField("sequence_type")
    kind = kind.sequence_type.elem_type if is_sequence else kind
    if not dtypes.is_known(kind.tensor_type.elem_type):
        raise InputError(f"cannot generate input {info.name!r}, which is no tensor of a known type. Give feeds.")
    return kind, is_sequence


def generate_feeds(model: ModelSource, inputs: InputsLike = None) -> list[Feed]:
    """The feeds that a check of this model starts with."""
    graph, wanted = Evaluation([model]).graph(model), as_inputs(inputs)
    return given_feeds(wanted, graph) or FeedGenerator(graph, wanted).feeds(Attempt())
