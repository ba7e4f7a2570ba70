"""Generate feeds for a model from its graph alone."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from onnx import TypeProto, ValueInfoProto

from onnxchain.errors import InputError
from onnxchain.loaders.base import ModelSource
from onnxchain.loaders.evaluation import Evaluation
from onnxchain.loaders.graph import Graph, dtypes, protos
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.tensor_metadata import TensorSpec
from onnxchain.name_patterns import by_name
from onnxchain.runners.inputs.feeds import Feed, feed_shapes, is_fixed, optional_inputs
from onnxchain.runners.inputs.generated.size_solver import Axis, Shapes, SizeSolver
from onnxchain.runners.inputs.generated.sizes import SIZE_STRATEGIES, ShapePlan, SizeStrategy
from onnxchain.runners.inputs.generated.special_values import find_categories
from onnxchain.runners.inputs.generated.values import ValueGenerator
from onnxchain.runners.inputs.input_uses import analyze_for_feeds, find_uses
from onnxchain.runners.inputs.real_feeds import real_feeds
from onnxchain.runners.inputs.recurrence.decoder import Decoder
from onnxchain.runners.inputs.recurrence.recurrence import find_recurrence
from onnxchain.runners.inputs.size_constraints import Constraint, graph_constraints, name_constraints
from onnxchain.runners.inputs.spec import Inputs, InputsLike, as_inputs, for_model, given_roles, has_real_feeds

_MAX_BYTES = 8 << 30
_DEFAULT_FEED_COUNT, _MAX_FEEDS_FOR_SWITCHES = 3, 8


@dataclass(frozen=True)
class Attempt:
    """One way to generate a model's feeds: a size strategy and a kind of values."""

    sizes: SizeStrategy = SIZE_STRATEGIES[0]
    tame: bool = False
    """Use only small positive values, which nearly any model accepts."""
    solve: Literal["usual", "built_in", "none"] = "usual"
    """Which of the constraints between sizes to satisfy. `built_in` includes those of constant Reshapes."""
    dummy_cache: bool = False
    """For a decoder that fails on an empty cache, start with one masked position in it."""

    def __str__(self) -> str:
        text = "the sizes that are built into it" if self.solve == "built_in" else self.sizes.description
        others = {"small positive values": self.tame, "a cache that is not empty": self.dummy_cache}
        return " and ".join([text, *(words for words, is_used in others.items() if is_used)])


class FeedGenerator:
    """Generates feeds for one model. The same seed gives the same feeds."""

    def __init__(self, graph: Graph, inputs: Inputs, decoder: Decoder | None = None) -> None:
        self.inputs = inputs = for_model(inputs, graph)
        self.decoder = decoder
        self.analysis = analyze_for_feeds(graph)
        self.uses = find_uses(self.analysis, given_roles(inputs))
        ports = [port for port in graph.index.main.input_ports if not port.tensor.is_stored]
        self._types = {port.tensor.name: _tensor_type(port.info) for port in ports}
        self.optional = [name for name in optional_inputs(graph) if name in self._types]
        self.ranges = by_name(inputs.ranges, self._types, "the model has no input {} to give a range.")
        self.categories = {
            key: values for key, values in find_categories(self.analysis).items() if self.is_free(key[0])
        }
        declared = {
            name: protos.declared_shape(ValueInfoProto(type=type_proto))
            for name, (type_proto, _) in self._types.items()
        }
        self._switches = {name: self.uses[name].settings for name in self._types if self.uses[name].settings}
        combinations = math.prod(map(len, self._switches.values()))
        self.plan = ShapePlan(declared, inputs, min(max(combinations, _DEFAULT_FEED_COUNT), _MAX_FEEDS_FOR_SWITCHES))
        self.restrict_to(decoder.inputs if decoder else {})
        positions = [name for name, use in self.uses.items() if use.is_position]
        # Exporters call a decoder's mask `past_sequence_length + 1` even though it takes a whole prompt.
        named = [] if decoder else name_constraints(self.analysis)
        self.solver = SizeSolver(self.analysis, graph_constraints(self.analysis, positions), named)

    def is_free(self, name: str) -> bool:
        """Return whether an input is a plain tensor whose values neither the user nor a decoder's logic sets."""
        return name in self._types and not (self._types[name][1] or name in self.ranges or name in self.inputs.state)

    def restrict_to(self, other: Mapping[str, TensorSpec]) -> list[str]:
        """Fix dynamic dimensions to the sizes of another model's inputs, and return the names of those affected."""
        narrowed = []
        for name, (_, shape) in other.items():
            sizes = {axis: size for axis, size in enumerate(shape or ()) if is_fixed(size)}
            if name in self._types and shape is not None and self.plan.require(name, sizes, len(shape)):
                narrowed.append(name)
        return narrowed

    def attempts(self) -> Iterator[Attempt]:
        """Yield the attempts in the order to try them, since a model may reject some sizes or values.

        An attempt that gives the same shapes and values as an earlier one is skipped.
        """
        has_signal = any(use.is_signal for use in self.uses.values())
        strategies = [strategy for strategy in SIZE_STRATEGIES if has_signal or not strategy.for_signals]
        attempts = [Attempt(), Attempt(dummy_cache=True), *map(Attempt, strategies), Attempt(solve="built_in")]
        attempts += (Attempt(strategy, solve="none") for strategy in strategies)
        distinct: dict[str, Attempt] = {}
        for attempt in attempts:
            key = repr(
                [self.shapes(attempt, number) for number in range(min(self.plan.count, _MAX_FEEDS_FOR_SWITCHES))]
            )
            if key not in distinct:
                distinct[key] = attempt
                yield attempt
        yield from (replace(attempt, tame=True) for attempt in distinct.values())

    def feeds(self, attempt: Attempt) -> Iterator[Feed]:
        """Generate the usual feeds of an attempt. Raise `InputError` if together they would exceed the size limit."""
        shapes = [self.shapes(attempt, number) for number in range(self.plan.count)]
        sizes = [(self._bytes(name, shape), name, shape) for feed in shapes for name, shape in feed.items()]
        if (total := sum(size for size, _, _ in sizes)) > _MAX_BYTES:
            _, name, shape = max(sizes)
            raise InputError(
                f"the generated feeds would take {total / 1e9:,.0f} GB, with {name!r} as {list(shape)}. "
                f"The limit is {_MAX_BYTES >> 30} GiB: give smaller sizes, a lower count or feed files."
            )
        return (self.feed(attempt, number, shapes=own) for number, own in enumerate(shapes))

    def shapes(
        self, attempt: Attempt, number: int, sizes: Mapping[Axis, int] | None = None, also: Constraint | None = None
    ) -> Shapes:
        """Return the input shapes of the feed with index `number`, starting from other `sizes` for some free axes."""
        shapes = self.plan.resized(self.plan.shapes(attempt.sizes, number), sizes or {})
        free = set(self.plan.free_axes())
        if self.decoder:
            empty = [axis for axis in self.decoder.growing_axes.items() if axis in free]
            shapes = self._with_decoder_lengths(
                self.plan.resized(shapes, dict.fromkeys(empty, int(attempt.dummy_cache)))
            )
            free.difference_update(empty)
        if attempt.solve == "none":
            return shapes
        fixed = [
            (name, axis) for name, shape in shapes.items() for axis in range(len(shape)) if (name, axis) not in free
        ]
        prefer = next((axis for axis, size in (sizes or {}).items() if size > 1), None)
        shapes = self.solver.solve(shapes, fixed, built_in=attempt.solve == "built_in", prefer=prefer, also=also)
        return self._with_decoder_lengths(shapes) if self.decoder else shapes

    def feed(self, attempt: Attempt, number: int, variant: int = 0, shapes: Shapes | None = None) -> Feed:
        """Generate the feed with index `number`. Another `variant` has the same shapes and different values."""
        shapes = self.shapes(attempt, number) if shapes is None else shapes
        data_shapes = [shape for name, shape in shapes.items() if len(shape) > 1 and not self.uses[name].is_length]
        generator = ValueGenerator(
            np.random.default_rng([self.inputs.seed, number, variant]),
            number + variant,
            shortest=min((size for shape in shapes.values() for size in shape), default=1),
            steps=self._time_steps(data_shapes[0], shapes) if data_shapes else 1,
            tame=attempt.tame,
            switches=self._switch_values(number + variant),
        )
        feed: Feed = {}
        for name, (type_proto, is_sequence) in self._types.items():
            dtype, value_range = dtypes.to_numpy(type_proto.tensor_type.elem_type), self.ranges.get(name)
            items = [
                generator.within(name, dtype, shapes[name], *value_range)
                if value_range
                else generator.values(name, dtype, shapes[name], self.uses[name])
                for _ in range(2 + number % 2 if is_sequence else 1)
            ]
            is_initial_state = name in self.inputs.state and not (value_range or is_sequence)
            feed[name] = items if is_sequence else np.zeros_like(items[0]) if is_initial_state else items[0]
        for (name, column), categories in self.categories.items():
            part = column_of(feed[name], column)
            part[...] = np.array(categories, object)[generator.rng.integers(len(categories), size=part.shape)]
        return self._as_prompt(feed, attempt) if self.decoder else feed

    def _with_decoder_lengths(self, shapes: Shapes) -> Shapes:
        """Make a decoder's positions as long as its new tokens, and its mask as long as past and new ones together."""
        assert self.decoder is not None
        new, past = shapes[self.decoder.tokens][1], self.decoder.past_length(shapes)
        free, shapes = self.plan.free_axes(), dict(shapes)
        for name in (*self.decoder.masks, *self.decoder.positions):
            if (name, len(shapes[name]) - 1) in free:
                has_past = name in self.decoder.masks and not (self.decoder.is_merged and past == 1)
                shapes[name] = (*shapes[name][:-1], new + past if has_past else new)
        return shapes

    def _as_prompt(self, feed: Feed, attempt: Attempt) -> Feed:
        """Replace the inputs of a decoder that follow from its tokens and its cache."""
        assert self.decoder is not None
        past = 0 if attempt.dummy_cache else self.decoder.past_length(feed_shapes(feed))
        if attempt.dummy_cache:
            feed |= {name: np.zeros_like(feed[name]) for name in self.decoder.cache}
            for name in () if self.decoder.is_merged else self.decoder.masks:
                feed[name] = np.concatenate([np.zeros_like(feed[name][..., :1]), feed[name][..., :-1]], -1)
        given = {name: value for name, value in feed.items() if name in self.ranges or not self.decoder.derives(name)}
        return feed | self.decoder.complete(given, past)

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
        batches = {shape[0] for name, shape in shapes.items() if self.uses[name].is_length and shape}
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


def column_of(values: Array, column: int | None) -> Array:
    """Return a writable view of one column of an input, or of all of it."""
    return values if column is None or not -values.shape[-1] <= column < values.shape[-1] else values[..., column]


def generate_feeds(model: ModelSource, inputs: InputsLike = None) -> list[Feed]:
    """Return the feeds that a check of this model tries first: those given in `inputs`, or else generated ones."""
    graph, wanted = Evaluation([model]).graph(model), as_inputs(inputs)
    decoder = find_recurrence(graph, wanted).decoder
    if not has_real_feeds(wanted):
        return list(FeedGenerator(graph, wanted, decoder).feeds(Attempt()))
    return [
        {name: v for name, v in feed.items() if name != wanted.labels} for feed in real_feeds(wanted, graph, decoder)
    ]
