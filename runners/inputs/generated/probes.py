"""Further generated feeds, each aimed at a part of the model that the usual feeds miss."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from onnxchain.loaders.graph import dtypes
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.runners.inputs.feeds import Feed
from onnxchain.runners.inputs.generated.generator import Attempt, FeedGenerator, column_of
from onnxchain.runners.inputs.generated.reach import Reach
from onnxchain.runners.inputs.generated.size_solver import MAX_SIZE, Axis, Shapes
from onnxchain.runners.inputs.generated.sizes import SIZE_STRATEGIES
from onnxchain.runners.inputs.generated.special_values import Threshold, find_thresholds
from onnxchain.runners.inputs.generated.trees import Forest, is_tree_ensemble
from onnxchain.runners.inputs.generated.value_sources import find_source
from onnxchain.runners.inputs.size_constraints import Constraint, size_thresholds

_LONG_WITHOUT_TABLE = 160
"""The length for tokens whose positions no table limits. It is past the 128 at which relative positions often end."""
_MAX_SIZE_THRESHOLDS, _MAX_SINGLE_THRESHOLDS = 3, 4
_MAX_ROWS, _ROWS_IN_A_FEED, _MAX_FEEDS_FOR_ROWS = 32768, 4096, 1024
_MAX_TREE_VISITS = 10**7
_FEW_VALUES = 8
_CHUNK = 3
"""The fewest new tokens among which one has both an earlier and a later one."""
_USUAL_RANGE = 1.5
"""Standard normal values fall on both sides of a smaller threshold often enough."""
_BRANCH_SEARCH = ((1, 0), (-1, 0), (0, 0), (0, 0.01), (0, 30), (30, 0), (-30, 0), (1000, 0), (-1000, 0))
"""Pairs (a, b) that turn each float value x into `a * |x| + b * x`."""


@dataclass(frozen=True)
class Probe:
    """A further feed."""

    feed: Feed
    purpose: str = ""
    """The words for the warning in case the reference fails on the feed. Without any, failing is expected at times."""
    limitation: str = ""
    """A warning about what the feed does not reach."""
    mask: str | None = None
    """An input whose padded positions have outputs without a meaning."""
    chunk: int = 1
    """For a decoder, how many tokens each run after the prompt gets."""


class Probes:
    """Generates the further feeds for one model, after an attempt with the usual ones has run."""

    def __init__(self, generator: FeedGenerator, attempt: Attempt, reach: Reach) -> None:
        self._generator, self._attempt, self._reach = generator, attempt, reach
        self._numbers = itertools.count(generator.plan.count)
        self._usual = [generator.shapes(attempt, number) for number in range(min(generator.plan.count, 8))]
        self._free = generator.plan.free_axes()
        self._batch = [axis for axis in self._free if generator.plan.is_batch(axis)]
        self._may_resize = False
        self._rng = np.random.default_rng([generator.inputs.seed, 1 << 32])

    def plain(self) -> Feed:
        """Return one more feed like the usual ones."""
        return self._generator.feed(self._attempt, next(self._numbers))

    def of_sizes(self, spare: int, seconds: float) -> Iterator[Probe]:
        """Yield feeds of size 1, of the greatest length, and on both sides of each size that is compared with a number.

        The longest feed leaves `spare` positions for the tokens that a decoder generates after it. `seconds` is
        the time of the slowest run on a usual feed.
        """
        uses, seen = self._generator.uses, list(self._usual)
        axes = [axis for axis in self._free if axis in self._batch or not uses[axis[0]].is_signal]
        wanted = [(self._shapes(dict.fromkeys(axes, 1)), "with every dynamic size at 1", "")]
        for dim, number in size_thresholds(self._generator.analysis)[:_MAX_SIZE_THRESHOLDS]:
            for size in (number - 1, number, number + 1):
                wanted.append((self._shapes({}, Constraint(dim, size)), f"where {dim} is {size}", ""))
        for shapes, purpose, limitation in [*wanted, *self._longest(spare, seconds)]:
            is_new = any(
                size not in (other[name][i] for other in seen) for name in shapes for i, size in enumerate(shapes[name])
            )
            if is_new and (max(map(math.prod, shapes.values())) < 64 or self._generator.solver.is_affordable(shapes)):
                seen.append(shapes)
                # An odd number gives a mask without padding, so that the last position counts.
                feed = self._generator.feed(self._attempt, next(self._numbers) * 2 + 1, 0, shapes)
                yield Probe(feed, purpose, limitation)
                few = [name for name, value in self._signed_floats(feed).items() if value.size < _FEW_VALUES]
                if few:  # they may all have one sign
                    yield Probe(feed | {name: np.asarray(-feed[name]) for name in few})

    def of_masks(self) -> Iterator[Probe]:
        """Yield feeds with left padding, with a row that is fully masked, and with several new tokens on a cache."""
        uses, decoder = self._generator.uses, self._generator.decoder
        masks = [
            name
            for name, use in uses.items()
            if use.is_mask and name in self._usual[0] and self._generator.is_free(name)
        ]
        masks = [name for name in masks if "type" not in name.lower() and min(self._usual[0][name]) > 0]
        if padded := [name for name in masks if len(self._usual[0][name]) == 2 and self._usual[0][name][1] > 1]:
            if self._reach.takes_any_padding:
                yield self._left_padded(padded)
            else:
                yield Probe(
                    self.plain(),
                    limitation="a side counts positions or lengths by itself, so left padding is not checked",
                )
        # Without a guard, the reference does not mean anything by a row that sees no key.
        if masks and any(node.op in ("IsNaN", "Attention") for node in self._generator.analysis.index.nodes()):
            feed = self.plain()
            for name in masks:
                feed[name].reshape(-1, feed[name].shape[-1])[-1] = uses[name].is_inverted
            yield Probe(feed)
        takes_chunks = decoder and not decoder.is_merged and (decoder.tokens, 1) in self._free
        if takes_chunks and self._reach.takes_any_padding:
            yield Probe(self._unpadded(self._usual[0]), "with several new tokens on its cache", chunk=_CHUNK)

    def for_switches(self) -> Iterator[Probe]:
        """Yield feeds for each setting of the switches at each kind of size, since a side may need sizes of its own."""
        count = min(self._generator.plan.count, 8) if any(use.settings for use in self._generator.uses.values()) else 0
        for strategy, number in itertools.product(SIZE_STRATEGIES, range(count)):
            yield Probe(self._generator.feed(Attempt(strategy), number))

    def _unpadded(self, shapes: Shapes) -> Feed:
        feed = self._generator.feed(self._attempt, next(self._numbers) * 2 + 1, 0, shapes)
        masks = (name for name in feed if self._generator.uses[name].is_mask and "type" not in name.lower())
        is_real = not self._attempt.dummy_cache
        return feed | {n: np.full_like(feed[n], not self._generator.uses[n].is_inverted) for n in masks if is_real}

    def _left_padded(self, masks: list[str]) -> Probe:
        """Pad each row by another amount, and count its positions from its first token, as a batch of prompts does."""
        feed, uses = self._unpadded(self._usual[0]), self._generator.uses
        for name in masks:
            rows, length = feed[name].shape
            places = np.arange(length) - (1 + (np.arange(rows)[:, None] * 2 + 1) % max(length // 2, 1))
            feed[name] = np.where(places < 0, uses[name].is_inverted, feed[name]).astype(feed[name].dtype)
            for other in (other for other in feed if uses[other].is_position and feed[other].shape == places.shape):
                feed[other] = (np.maximum(places, 0) + (uses[other].rows or [0])[0]).astype(feed[other].dtype)
        return Probe(feed, "with left padding", mask=next((name for name in masks if not uses[name].is_inverted), None))

    def of_values(self, may_resize: bool) -> Iterator[Probe]:
        """Yield feeds that leave out optional inputs, hold every category, and cross every threshold.

        With `may_resize`, many rows go into one feed. Otherwise all feeds have the sizes of a usual one.
        """
        self._may_resize = may_resize
        optional = self._generator.optional
        for absent in [optional, *([name] for name in optional if len(optional) > 1)] if optional else []:
            yield Probe(self.plain() | dict.fromkeys(absent), f"without the optional input {absent[0]!r}")
        yield from self._of_categories()
        yield from self._of_thresholds()
        yield from self._of_trees()

    def for_branches(self) -> Iterator[Probe]:
        """Yield feeds with other signs and scales, to try for a branch that depends on values in an unknown way."""
        for absolute, signed in _BRANCH_SEARCH:
            feed = self.plain()
            if floats := self._signed_floats(feed):
                yield Probe(
                    feed | {n: np.asarray(absolute * np.abs(v) + signed * v, v.dtype) for n, v in floats.items()}
                )

    def _shapes(self, sizes: Mapping[Axis, int], also: Constraint | None = None) -> Shapes:
        return self._generator.shapes(self._attempt, 0, {**sizes, **dict.fromkeys(self._batch, 1), **sizes}, also)

    def _signed_floats(self, feed: Feed) -> dict[str, Array]:
        free = (name for name in feed if self._takes_any_value(name) and not self._generator.uses[name].is_positive)
        return {name: feed[name] for name in free if dtypes.is_float(feed[name].dtype)}

    def _takes_any_value(self, name: str) -> bool:
        use, decoder = self._generator.uses[name], self._generator.decoder
        has_role = use.is_mask or use.is_length or use.is_count or use.is_position or bool(use.settings)
        return self._generator.is_free(name) and not has_role and not (decoder and name in decoder.cache)

    def _longest(self, spare: int, seconds: float) -> Iterator[tuple[Shapes, str, str]]:
        """Yield the shapes in which a sequence is as long as its position table, or as long as the budget allows."""
        uses, decoder, done = self._generator.uses, self._generator.decoder, set[Axis]()
        for name, i in [(decoder.tokens, 1)] if decoder else self._free:
            if (name, i) not in self._free or (name, i) in (*self._batch, *done):
                continue
            unlimited = self._shapes({(name, i): MAX_SIZE // 2})
            done.update(axis for axis in self._free if unlimited[axis[0]][axis[1]] >= unlimited[name][i])
            most = min(unlimited[name][i], self._reach.longest)
            limit, usual = most - spare, max(shapes[name][i] for shapes in self._usual)
            has_table = most < MAX_SIZE // 2
            windows = [size for size in self._reach.windows if size < limit or not has_table]
            if not (has_table or windows or decoder or (uses[name].rows and i == 1)):
                continue
            beyond = max((size + size // 8 + 8 for size in windows), default=0)
            length = limit = limit if has_table else min(max(_LONG_WITHOUT_TABLE, beyond), limit)
            solver = self._generator.solver
            while length > usual and not solver.is_affordable(
                self._shapes({(name, i): length}), seconds * length / usual
            ):
                length = length * 3 // 4
            note = ""
            if missed := [size for size in windows if size >= max(length, usual)]:
                note = (
                    f"to save time, {name!r} gets {length:,} positions, so what changes at {missed[0]:,} is not checked"
                )
            elif has_table and length < limit:
                note = f"to save time, {name!r} gets at most {length:,} of its {limit + spare:,} positions"
            if length > usual or missed:
                yield self._shapes({(name, i): length}), f"at a length of {length:,}", note

    def _of_categories(self) -> Iterator[Probe]:
        categories = self._generator.categories
        if not categories:
            return
        count = min(max(map(len, categories.values())), _MAX_ROWS)
        columns = {key: np.resize(np.array(values, object), count) for key, values in categories.items()}
        yield from (Probe(feed, "on the categories of its encoders") for feed in self._with_rows(columns))
        unknown = {
            key: np.array(["an unknown category" if isinstance(values[0], str) else max(values) + 1], object)
            for key, values in categories.items()
        }
        yield from map(Probe, self._with_rows(unknown))

    def _of_thresholds(self) -> Iterator[Probe]:
        feed = self.plain()
        thresholds = [t for t in find_thresholds(self._generator.analysis) if self._is_missed(t, feed)]
        if not thresholds:
            return
        for threshold in thresholds:
            part = column_of(feed[threshold.input], threshold.column)
            share = 0.5 / sum((t.input, t.column) == (threshold.input, threshold.column) for t in thresholds)
            chosen = self._rng.random(part.shape) < share
            part[...] = np.where(chosen, self._near(threshold, part, self._rng.integers(-1, 2, part.shape)), part)
        yield Probe(feed)
        # Scattered values do not move a maximum below its threshold, and a small input has room for only a few.
        singles = [t for t in thresholds if t.is_reduced or column_of(feed[t.input], t.column).size < 32]
        for threshold, side in itertools.product(singles[:_MAX_SINGLE_THRESHOLDS], (-1, 0, 1)):
            feed = self.plain()
            part = column_of(feed[threshold.input], threshold.column)
            if side or threshold.is_exact or not dtypes.is_float(part.dtype):
                part[...] = self._near(threshold, part, np.full(part.shape, side))
                yield Probe(feed)

    def _is_missed(self, threshold: Threshold, feed: Feed) -> bool:
        """Return whether the usual feeds may stay on one side of a threshold, and can be moved to the other."""
        if not self._takes_any_value(threshold.input) or feed[threshold.input].dtype.kind in "Ob":
            return False
        use, part = self._generator.uses[threshold.input], column_of(feed[threshold.input], threshold.column)
        if not dtypes.is_float(part.dtype):
            return not use.indexes_dynamic_axis
        is_crossed = abs(threshold.value) <= _USUAL_RANGE and part.size >= 8 and not use.is_positive
        return threshold.is_exact or threshold.is_reduced or not is_crossed

    def _near(self, threshold: Threshold, like: Array, sides: Array) -> Array:
        """Return values below (-1), at (0) and above (1) a threshold, within the range that the input can take."""
        if dtypes.is_float(like.dtype):
            sides = sides if threshold.is_exact else np.where(sides == 0, self._rng.choice([-1, 1], like.shape), sides)
            distances = np.exp(self._rng.uniform(math.log(0.01), math.log(0.5), like.shape))
            return np.asarray(threshold.value + sides * distances * (abs(threshold.value) or 1)).astype(like.dtype)
        limits = np.iinfo(like.dtype)
        valid = self._generator.uses[threshold.input].rows or range(limits.min, min(limits.max, 2**62) + 1)
        return np.asarray(np.clip(round(threshold.value) + sides, valid.start, valid.stop - 1)).astype(like.dtype)

    def _of_trees(self) -> Iterator[Probe]:
        analysis = self._generator.analysis
        for node in filter(is_tree_ensemble, analysis.index.nodes()):
            with suppress(KeyError, IndexError, ValueError):  # the backend reports a malformed ensemble
                forest = Forest(node)
                found = {feature: find_source(analysis, node.inputs[0], feature) for feature in forest.features}
                sources = {
                    f: s for f, s in found.items() if s and self._generator.is_free(s.input) and not s.is_reduced
                }
                types = {
                    f: dtypes.to_numpy(analysis[analysis.index.main.tensors[s.input]].dtype) for f, s in sources.items()
                }
                whole = {f: 0.51 * abs(s.scale) for f, s in sources.items() if not dtypes.is_float(types[f])}
                rows = forest.probing_rows(self._rng, min(_MAX_ROWS, _MAX_TREE_VISITS // forest.tree_count), whole)
                columns = {}
                for feature, values in zip(forest.features, rows.T, strict=True):
                    if (source := sources.get(feature)) and types[feature].kind != "O":
                        values = (values - source.offset) / source.scale
                        columns[source.input, source.column] = np.rint(values) if feature in whole else values
                yield from (Probe(feed, "at the thresholds of its trees") for feed in self._with_rows(columns))

    def _with_rows(self, columns: Mapping[tuple[str, int | None], Array]) -> Iterator[Feed]:
        """Yield as many feeds as it takes to hold the given values, which are equally many for each input or column."""
        total, start = max(map(len, columns.values()), default=0), 0
        axes = [(name, 0) for name, _ in columns if (name, 0) in self._free]
        for _ in range(_MAX_FEEDS_FOR_ROWS):
            if start >= total:
                return
            width = max(math.prod(self._usual[0][name][1:]) for name in self._usual[0])
            count = min(total - start, _ROWS_IN_A_FEED, max(2**22 // max(width, 1), 1))
            shapes = self._shapes(dict.fromkeys(axes, count)) if self._may_resize else self._usual[0]
            feed = self._generator.feed(self._attempt, next(self._numbers), 0, shapes)
            parts = {key: column_of(feed[key[0]], key[1]) for key in columns}
            for key, part in parts.items():
                part[...] = np.resize(np.roll(columns[key], -start), part.shape)
            start += max(min(part.size for part in parts.values()), 1)
            yield feed
