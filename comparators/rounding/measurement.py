"""Measuring what the rounding in a quantized or 16-bit model explains, on a few feeds of a check.

The *twin* of a model has the same rounded weights, but computes in float32 and leaves its activations unrounded. What
separates it from the reference is the rounding of the weights, or a fault. Disturbing the twin's weights by as much as
rounding did shows how much of that is to be expected.
"""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxchain.comparators.metrics.distance import ordinary_places, quick_error
from onnxchain.comparators.reference.baseline import Baseline, Outputs, Sample
from onnxchain.comparators.rounding.disturbance import SHORT_FLOATS, Disturbance, rounded_weights
from onnxchain.comparators.rounding.float_noise import GAIN, add_noise, measuring_backend
from onnxchain.comparators.rounding.fp16_simulation import Simulation, hides_float16, simulation
from onnxchain.comparators.rounding.spread import Evidence, Squares
from onnxchain.comparators.rounding.unrounding import Unrounder
from onnxchain.errors import OnnxchainError
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.graph.ir import edits
from onnxchain.loaders.graph.passes import inline_functions, widen
from onnxchain.runner_types import DEFAULT
from onnxchain.runners.inputs.feeds import Feed
from onnxchain.runners.inputs.spool import Spool
from onnxchain.runners.onnxrt import OnnxrtBackend
from onnxchain.runners.precision import Precision, lowest, output_precisions
from onnxchain.runners.saturation import cpu_saturates
from onnxchain.runners.side import ModelSide

_log = logging.getLogger(__name__)
_FIRST_FEEDS = 2
_ENOUGH_VALUES = 4096
"""Further feeds are measured until each output has this many values, which makes the spread steady."""
_MAX_RUNS = 16
_MAX_STEPS = 8
"""The runs of one feed that are measured."""
_OUTLIER = 1.5
"""A later feed is measured too, if it has this many times the error of the first ones."""
_DRAWS = 6
_HOPELESS = 20
"""Further draws cannot save an error that is this many times the spread."""
_QUANTIZED_SHARE = 0.7
"""A quantizer may fit the weights to its rounded activations. This share of their error adds a quarter to the total."""
_FLOAT_SHARE = 0.2
"""A conversion to 16 bits only adjusts a few constants, such as an epsilon."""
_HIDDEN_SHARE = 2.0
"""A side without a graph may round as much as the other does."""
_OTHER_BACKEND = 3
"""Another backend may lose this many times as much to rounded activations as ONNX Runtime does."""
_LEAST_SCORE = 1e-6
"""Backends compute a sigmoid with an absolute error of about a tenth of this."""
_LEAST_DOUBT = 1e-2
"""A few steps of a 16-bit score near 1."""
_ROUGHLY = 2.5
"""An error counts as rounding alone up to this many times one draw of all rounding."""


@dataclass(frozen=True)
class Explanation:
    """What rounding explains of one output's relative L2 error."""

    error: float
    explained: float
    objection: str | None = None
    """What it does not explain, if anything."""
    feed: int = 0
    step: int = 0


@dataclass(frozen=True)
class _Run:
    feed: Feed
    """The reference's feed. Its state counts only in the first run of a series."""
    expected: Outputs
    actual: Outputs
    keeps: Mapping[str, Array | None]
    number: int
    step: int
    continues: bool
    group: str = ""


def is_rounded(graph: Graph) -> bool:
    return lowest(output_precisions(graph, {}).values()) is not Precision.FP32


def _stored_graph(side: ModelSide) -> Graph:
    """Return the graph that has a side's weights in the types that they were rounded to."""
    return side.original if isinstance(side, Simulation) else side.graph


def twin(
    side: ModelSide, seed: Sequence[int] | None = None, exact: Collection[str] = (), all_rounding: bool = False
) -> ModelSide:
    """Return a side's twin. With a `seed`, its weights are disturbed, and with `all_rounding` its activations too."""
    graph = _stored_graph(side).copy()
    precision = lowest(output_precisions(graph, {}).values())
    inline_functions(graph)
    edits.allow_unlisted_initializers(graph.index)
    disturbance = None if seed is None else Disturbance(graph, seed, exact, all_rounding)
    if disturbance:
        disturbance.move_short_floats()
    for narrow in SHORT_FLOATS:
        widen(graph, narrow, keep_io_types=False)
    Unrounder(graph, disturbance).run()
    if disturbance:
        disturbance.move_integers()
    if seed is not None and (all_rounding or seed[-1]):  # the first draw usually settles it, so it is kept cheap
        is_short = all_rounding and not precision.is_quantized
        add_noise(graph, precision if is_short else Precision.FP32, np.random.default_rng(seed))
    return ModelSide(f"{side.name} without rounding", graph, measuring_backend(side))


class RoundingMeasurement:
    """Collects some runs of a check, and then explains their errors."""

    def __init__(
        self,
        reference: ModelSide | None,
        candidate: ModelSide | None,
        names: Sequence[str],
        scores: Collection[str],
        baseline: Baseline,
        seed: int,
        is_hidden: bool,
    ) -> None:
        """Each side is given if its graph is rounded. If one `is_hidden`, it rounds too, but has no graph to show.

        Of the outputs `names`, the `scores` are probabilities or the like.
        """
        self._sides, self._names, self._baseline = (reference, candidate), names, baseline
        self._scores, self._seed, self._is_hidden = scores, seed, is_hidden
        self._first, self._current, self._worst = Spool(), list[_Run](), list[_Run]()
        self._values, self._usual_error, self._worst_error = 0, 0.0, 0.0
        self._is_full = False

    def update(self, sample: Sample, feed: Feed, actual: Outputs, keeps: Mapping[str, Array | None]) -> None:
        """Take in a run, with the reference's whole `feed`."""
        expected = {name: sample.outputs[name] for name in self._names}
        is_new = not self._current or self._current[0].number != sample.number
        if is_new:
            self._is_full |= len(self._first) >= _MAX_RUNS or (
                sample.number >= _FIRST_FEEDS and self._values >= _ENOUGH_VALUES
            )
            self._current = []
        if len(self._current) >= _MAX_STEPS or (sample.mask and not set(self._names) <= set(keeps)):
            return
        continues = bool(sample.step) and not (is_new and self._is_full)
        own, keeps = ({name: each.get(name) for name in self._names} for each in (actual, keeps))
        run = _Run(sample.feed if continues else feed, expected, own, keeps, sample.number, sample.step, continues)
        self._current.append(run)
        error = max(quick_error(expected[name], own[name], keeps[name]) for name in self._names)
        if not self._is_full:
            self._first.append(vars(run))
            self._values += min(np.size(value) for value in expected.values())
            self._usual_error = max(self._usual_error, error)
        elif error > max(self._worst_error, _OUTLIER * self._usual_error):
            self._worst, self._worst_error = self._current, error

    def explain(self) -> dict[str, Explanation]:
        """Return what rounding explains of each output. Raise `OnnxchainError` if the twins do not run."""
        _log.info("Measuring what rounding explains")
        keys = (
            [rounded_weights(_stored_graph(side)) if side else {} for side in self._sides]
            if all(self._sides)
            else [{}, {}]
        )
        self._exact = [
            {t.name for t, key in own.items() if key in other}
            for own, other in zip(keys, (set(k.values()) for k in keys[::-1]), strict=True)
        ]
        self._twins = [self._outputs(side and twin(side)) for side in self._sides]
        found: dict[tuple[str, str], Evidence] = defaultdict(Evidence)
        firsts: dict[tuple[str, str], _Run] = {}
        is_quantized = any(lowest(side.precisions({}).values()).is_quantized for side in self._sides if side)
        share = _HIDDEN_SHARE if self._is_hidden else _QUANTIZED_SHARE if is_quantized else _FLOAT_SHARE
        for key, run, (a, b), valid in self._values_of(self._twins):
            evidence, expected, actual = found[key], run.expected[key[0]], run.actual[key[0]]
            firsts.setdefault(key, replace(run, feed={}, expected={}, actual={}))
            evidence.size.add(_difference(expected, 0, valid))
            evidence.error.add(_difference(actual, expected, valid))
            evidence.rest.add(_difference(b, a, valid))
            evidence.activations.add(np.hypot(_difference(actual, b, valid), _difference(expected, a, valid)))
            evidence.activation_share = share
            evidence.may_compensate = is_quantized and not (self._is_hidden or all(self._sides))
        open_keys = set(found)
        for number in range(_DRAWS):
            for key, draw in self._draw(number).items():
                found[key].draws.append(draw)
            open_keys = {key for key in open_keys if found[key].objection(is_final=False)}
            if not open_keys or (
                number and all(found[k].rest.norms() > _HOPELESS * found[k].spread() for k in open_keys)
            ):
                break
        objections = {key: text for key in open_keys if (text := found[key].objection(is_final=True))}
        objections = self._of_the_backend(found) | objections
        explanations: dict[str, Explanation] = {}
        for key in sorted(found, key=lambda key: key not in objections):
            evidence, first = found[key], firsts[key]
            explained = evidence.relative(np.hypot(evidence.activations.norms(), evidence.spread()))
            objection = objections.get(key) and f"{key[1]}{objections[key]}"
            error = evidence.relative(evidence.error.norms())
            explanations.setdefault(
                key[0], Explanation(error, min(explained, error), objection, first.number, first.step)
            )
        self._found = found
        return explanations

    def by_rounding_alone(self) -> dict[str, float | None]:
        """Return for each output None if rounding alone explains it, and otherwise how much it does.

        `explain` puts clipping and overflow down to rounding too. Here they are told from it, for one more run.
        """
        result: dict[str, float | None] = {}
        for (name, group), draw in self._draw(0, all_rounding=True).items():
            evidence = self._found[name, group]
            if evidence.error.norms() > _ROUGHLY * draw.norms():
                result[name] = evidence.relative(draw.norms())
            result.setdefault(name, None)
        return result

    def _of_the_backend(self, found: Mapping[tuple[str, str], Evidence]) -> dict[tuple[str, str], str]:
        """A twin runs on ONNX Runtime. So the fault of another backend looks like rounded activations at first."""
        side = self._sides[1]
        if side is None or _is_beyond_suspicion(side):
            return {}
        own, usual = defaultdict[tuple[str, str], Squares](Squares), defaultdict[tuple[str, str], Squares](Squares)
        plain = replace(side, backend=replace(measuring_backend(side), optimization_level="all", vnni=True))
        on_runtime = self._outputs(simulation(plain) if hides_float16(plain) else plain)
        precision = lowest([side.backend.preset(), Precision.FP16 if hides_float16(plain) else Precision.FP32])
        noisy = self._twins[1]
        if precision.is_quantized:  # the backend quantizes by itself, in a way that the graph does not show
            return {}
        if side.backend.preset() != Precision.FP32 or (precision != Precision.FP32 and _has_short_sums(side)):
            model = twin(side)
            add_noise(model.graph, precision, np.random.default_rng(self._seed), _has_short_sums(side))
            noisy = self._outputs(model)
        runs = self._values_of([self._twins[1], on_runtime, noisy])
        for key, run, (exact, value, moved), valid in runs:
            own[key].add(_difference(run.actual[key[0]], exact, valid))
            usual[key].add(np.hypot(_difference(value, exact, valid), _difference(moved, exact, valid)))
        # A backend may round the activations of a quantized model where ONNX Runtime does not.
        texts, least = {}, 1e-2 if lowest(plain.precisions({}).values()).is_quantized else 1e-3
        for key in own.keys() & found:
            error = own[key].norms()
            explained = max(usual[key].norms(), found[key].spread(), least * found[key].size.norms())
            if error > _OTHER_BACKEND * explained:
                added, expected = map(found[key].relative, (error, usual[key].norms()))
                texts[key] = f"its backend adds the error {added:.2g}, of which rounding explains {expected:.2g}"
                if side.backend.target().may_saturate and _multiplies_integers(side):
                    texts[key] += " (8-bit weights overflow on x86 without VNNI: see reduce_range, and the option vnni)"
        return texts

    def _draw(self, number: int, all_rounding: bool = False) -> dict[tuple[str, str], Squares]:
        sides = (
            side and twin(side, [self._seed, i, number], self._exact[i], all_rounding)
            for i, side in enumerate(self._sides)
        )
        moved = [self._outputs(side) for side in sides]
        draws: dict[tuple[str, str], Squares] = defaultdict(Squares)
        for key, _, (a, b, moved_a, moved_b), valid in self._values_of([*self._twins, *moved]):
            draws[key].add(_difference(moved_b, b, valid) - _difference(moved_a, a, valid))
        return draws

    def _runs(self) -> Iterator[_Run]:
        for run in (_Run(**fields) for fields in self._first):
            yield replace(run, group="in the tokens after the prompt, " if run.step and self._baseline.is_cache else "")
        yield from (replace(run, group="on the worst feed, ") for run in self._worst)

    def _outputs(self, side: ModelSide | None) -> Spool | None:
        """Run a side on the collected feeds, with a state of its own."""
        if side is None:
            return None
        outputs, stepper = Spool(), side.stepper(side.following(self._baseline.state))
        with side.start([], self._seed) as runner:
            for run in self._runs():
                feed = stepper.follow(run.feed | {GAIN: np.array(1, np.float32)}, run.continues)
                stepper.carry(feed, values := runner.infer(feed, check_inputs=False))
                outputs.append({name: values[name] for name in self._names})
        return outputs

    def _values_of(
        self, spools: Sequence[Spool | None]
    ) -> Iterator[tuple[tuple[str, str], _Run, list[Array], Array | None]]:
        """Yield each output of each run, with its value in each spool and the places that count.

        The spools are the reference's and the candidate's in turn. None stands for what that side gave in the check.
        """
        for index, run in enumerate(self._runs()):
            stored = [spool[index] if spool else (run.expected, run.actual)[i % 2] for i, spool in enumerate(spools)]
            for name in self._names:
                values, expected = [each[name] for each in stored], run.expected[name]
                if any(np.shape(value) != expected.shape for value in (*values, run.actual[name])):
                    raise OnnxchainError(f"rounding changes the shape of {name!r}")
                valid = ordinary_places(expected, run.keeps[name])
                yield (name, run.group), run, values, valid
                # Most of the error of scores is in the few that are in doubt, which makes it a matter of chance.
                if name in self._scores and 0 <= expected.min(initial=0) <= expected.max(initial=0) <= 1:
                    wanted, got = ({name: _logits(each[name])} for each in (run.expected, run.actual))
                    is_known = (expected > 0) & (run.actual[name] > 0) & (True if valid is None else valid)
                    key = name, f"{run.group}as logits, "
                    yield key, replace(run, expected=wanted, actual=got), list(map(_logits, values)), is_known


def _is_beyond_suspicion(side: ModelSide) -> bool:
    """Return whether a side runs on the backend that measures, and cannot overflow there."""
    backend = side.backend
    is_same = type(backend) is OnnxrtBackend and backend.target().name == DEFAULT and backend.python is None
    return is_same and not (backend.target().may_saturate and _multiplies_integers(side) and cpu_saturates())


def _multiplies_integers(side: ModelSide) -> bool:
    ops = {node.op_type for node in side.graph.nodes()}
    return any(op.endswith("QuantizeLinear") or op.startswith("QLinear") for op in ops)


def _has_short_sums(side: ModelSide) -> bool:
    return side.backend.target().sums_in_float16


def _logits(scores: Array) -> Array:
    scores = np.clip(scores.astype(np.float32), 0, 1)
    return np.asarray(np.log((scores + _LEAST_SCORE) / (1 - scores + _LEAST_DOUBT)))


def _difference(first: Array, second: Any, valid: Array | None) -> Array:
    with np.errstate(all="ignore"):
        gap = np.asarray(np.subtract(first, second, dtype=np.float32))
    gap = gap if valid is None else np.where(valid, gap, np.float32(0))
    return gap if np.isfinite(gap).all() else np.nan_to_num(gap, posinf=0, neginf=0)
