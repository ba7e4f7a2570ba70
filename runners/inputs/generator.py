"""Generate feeds for a model from its graph alone."""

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
_DEFAULT_FEED_COUNT, _MAX_FEEDS_FOR_SWITCHES = 3, 8


@dataclass(frozen=True)
class Attempt:
    """One way to generate a model's feeds: a size strategy and a kind of values."""

    sizes: SizeStrategy = SIZE_STRATEGIES[0]
    tame: bool = False
    """Use only small positive values, which nearly any model accepts."""

    def __str__(self) -> str:
        return self.sizes.description + (" and small positive values" if self.tame else "")


class FeedGenerator:
    """Generates feeds for one model. The same seed gives the same feeds."""

    def __init__(self, graph: Graph, inputs: Inputs) -> None:
        self._inputs = inputs
        self._roles = find_roles(graph)
        ports = [port for port in graph.index.main.input_ports if not port.tensor.is_stored]
        self._types = {port.tensor.name: _tensor_type(port.info) for port in ports}
        for name in inputs.ranges:
            if name not in self._types:
                raise InputError(f"the model has no input {name!r} to give a range.{did_you_mean(name, self._types)}")
        declared = {
            name: protos.declared_shape(ValueInfoProto(type=type_proto))
            for name, (type_proto, _) in self._types.items()
        }
        self._switches = {name: self._roles[name].settings for name in self._types if self._roles[name].settings}
        combinations = math.prod(map(len, self._switches.values()))
        self._plan = ShapePlan(declared, inputs, min(max(combinations, _DEFAULT_FEED_COUNT), _MAX_FEEDS_FOR_SWITCHES))
        for name in self._types:
            if name not in inputs.shapes:
                self._plan.require(name, self._roles[name].sizes)

    def suit(self, other: Graph) -> list[str]:
        """Fix dynamic dimensions to the sizes that `other` requires, and return the names of the affected inputs."""
        narrowed = []
        for name, (_, shape) in model_inputs(other).items():
            sizes = {axis: size for axis, size in enumerate(shape or ()) if isinstance(size, int)}
            if name in self._types and shape is not None and self._plan.require(name, sizes, len(shape)):
                narrowed.append(name)
        return narrowed

    def attempts(self) -> Iterator[Attempt]:
        """Yield the attempts in the order to try them, since a model may reject some sizes or values.

        A size strategy that gives the same shapes as an earlier one is skipped.
        """
        distinct = {
            repr([self._plan.shapes(strategy, n) for n in range(self._plan.count)]): strategy
            for strategy in reversed(SIZE_STRATEGIES)
        }
        has_signal = any(role.is_signal for role in self._roles.values())
        for tame in (False, True):
            yield from (
                Attempt(strategy, tame)
                for strategy in SIZE_STRATEGIES
                if strategy in distinct.values() and (has_signal or not strategy.for_signals)
            )

    def feeds(self, attempt: Attempt) -> list[Feed]:
        """Generate all feeds of an attempt. Raise `InputError` if together they would exceed the size limit."""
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
        """Generate the feed with index `number`. Another `variant` has the same shapes and different values."""
        shapes = self._plan.shapes(attempt.sizes, number)
        data_shapes = [shape for name, shape in shapes.items() if len(shape) > 1 and not self._roles[name].is_length]
        generator = ValueGenerator(
            np.random.default_rng([self._inputs.seed, number, variant]),
            number + variant,
            shortest=min((size for shape in shapes.values() for size in shape), default=1),
            steps=self._time_steps(data_shapes[0], shapes) if data_shapes else 1,
            tame=attempt.tame,
            switches=self._switch_values(number + variant),
        )
        feed: Feed = {}
        for name, (type_proto, is_sequence) in self._types.items():
            dtype, value_range = dtypes.to_numpy(type_proto.tensor_type.elem_type), self._inputs.ranges.get(name)
            items = [
                generator.within(name, dtype, shapes[name], *value_range)
                if value_range
                else generator.values(name, dtype, shapes[name], self._roles[name])
                for _ in range(2 + number % 2 if is_sequence else 1)
            ]
            feed[name] = items if is_sequence else items[0]
        return feed

    def _switch_values(self, number: int) -> dict[str, int]:
        """Return the value of each switch (an input that selects a branch) for the feed with index `number`.

        `number` is decoded as a mixed-radix number, so that every combination eventually occurs. Each digit is shifted
        by the earlier digits, so that all switches already vary within the first few feeds.
        """
        values, rest, shift = {}, number, 0
        for name, settings in self._switches.items():
            rest, digit = divmod(rest, len(settings))
            if (value := settings[(digit + shift) % len(settings)]) is not None:
                values[name] = value
            shift += digit
        return values

    def _time_steps(self, data: tuple[int, ...], shapes: dict[str, tuple[int, ...]]) -> int:
        """Return the number of time steps in the shape `data`.

        Time is axis 1, unless the shapes of the length inputs show that axis 1 is the batch. Then it is axis 0.
        """
        batches = {shape[0] for name, shape in shapes.items() if self._roles[name].is_length and shape}
        return data[0] if data[1] in batches and data[0] not in batches else data[1]

    def _bytes(self, name: str, shape: tuple[int, ...]) -> int:
        return math.prod(shape) * dtypes.to_numpy(self._types[name][0].tensor_type.elem_type).itemsize


def _tensor_type(info: ValueInfoProto) -> tuple[TypeProto, bool]:
    """Return an input's tensor type, unwrapped from any optional or sequence, and whether the input is a sequence."""
    type_proto = info.type.optional_type.elem_type if info.type.HasField("optional_type") else info.type
    is_sequence = type_proto.HasField("sequence_type")
    type_proto = type_proto.sequence_type.elem_type if is_sequence else type_proto
    if not dtypes.is_known(type_proto.tensor_type.elem_type):
        raise InputError(f"cannot generate input {info.name!r}: it is not a tensor of a known type. Provide feeds.")
    return type_proto, is_sequence


def generate_feeds(model: ModelSource, inputs: InputsLike = None) -> list[Feed]:
    """Return the feeds that a check of this model tries first: those given in `inputs`, or else generated ones."""
    graph, wanted = Evaluation([model]).graph(model), as_inputs(inputs)
    return given_feeds(wanted, graph) or FeedGenerator(graph, wanted).feeds(Attempt())
