"""The `Optimize` step: the fastest or the smallest form of a model that is still right on its target."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

from onnxchain.comparators.compare import compare_sides
from onnxchain.comparators.criteria import DetectionsLike, OutputsLike, make_criteria
from onnxchain.comparators.judging.judgement import Judgement
from onnxchain.comparators.metrics.tolerance import ToleranceLike, parse_tolerances
from onnxchain.comparators.pairing import pair
from onnxchain.comparators.reference.baseline import Baseline
from onnxchain.comparators.results import CheckResult
from onnxchain.comparators.tuning.data_split import DataSplit
from onnxchain.comparators.tuning.fp16_search import MixedPrecisionSearch
from onnxchain.comparators.tuning.meter import Meter
from onnxchain.comparators.tuning.search import Budget, Search
from onnxchain.comparators.tuning.selection import Form, Goal, Selection, confirmation_notes, require_goal
from onnxchain.comparators.tuning.strict_limits import strict_tolerance
from onnxchain.comparators.verify import InconclusiveError, MismatchError
from onnxchain.errors import BackendError, InputError, StepError, counted, listed
from onnxchain.loaders.base import Transform, immediate
from onnxchain.loaders.evaluation import Evaluation, StepLog
from onnxchain.loaders.fuse import Fuse
from onnxchain.loaders.graph import Graph, passes
from onnxchain.loaders.graph.passes import quantize
from onnxchain.loaders.simplify import Simplify
from onnxchain.notes import INTERRUPTED, SearchNote, StepCall, WarningNote
from onnxchain.runners.base import BackendLike, as_backend
from onnxchain.runners.inputs.spec import InputsLike, has_real_feeds
from onnxchain.runners.random_ops import seeded
from onnxchain.runners.roles.role import RolesLike
from onnxchain.runners.side import ModelSide

_ORIGINAL = "the original"
_FEEDS_FOR_EXACT_FORMS = 4
_LEAST_FP16_SHARE = 0.5
_NEAR = 1.1


@dataclass(frozen=True)
class Optimize(Transform):
    """Find the fastest or the smallest form of a model that holds a tolerance on a target.

    The step tries simplifying, fusing, float16 and each quantizer that the target runs, and times every form there. It
    confirms its choice on feeds that it did not tune on. If nothing helps, it returns the model as it is, and says why.
    Ctrl-C ends the search with the best form so far.
    """

    target: BackendLike = "onnxruntime"
    """The runner that the result is for. It has to run on this machine."""
    inputs: InputsLike = None
    """Real feeds, of which half are held out. Without them, only changes that keep the values are tried."""
    tolerance: ToleranceLike = None
    """The allowed error, in any form that a check accepts. The default is a strict one for each output's role."""
    goal: Goal = "speed"
    """What to make the most of. With `size`, a slower result only gets a warning."""
    budget: float | None = None
    """The seconds after which no further form is tried. The one that has begun is calibrated and confirmed."""
    mask: str | None = None
    """An input whose zeros mark positions to ignore."""
    outputs: OutputsLike = None
    """The names or patterns of the outputs to judge. By default, all are."""
    detections: DetectionsLike = None
    """For a detector, the outputs to match as sets: `{boxes, scores, labels, iou, min_score, matched}`."""
    runner: BackendLike = None
    """The runner of the original, for one that needs custom ops or a GPU. The default is ONNX Runtime on the CPU."""
    roles: RolesLike = None
    """What some inputs or outputs mean, where the evidence is not enough: `{logits: "classes:1"}`."""

    def __post_init__(self) -> None:
        Budget.require_valid(self.budget)
        require_goal(self.goal)

    def transform(self, graph: Graph) -> None:
        budget, target = Budget(self.budget), as_backend(self.target)
        graph.validate()
        criteria = make_criteria(self.inputs, self.tolerance, self.mask, self.outputs, self.detections, self.roles)
        criteria = criteria.generating(graph)
        reference = ModelSide(_ORIGINAL, seeded(graph.copy(), criteria.inputs.seed), as_backend(self.runner))
        tries_fp16 = self.goal == "size" or not target.target().widens_float16
        data = DataSplit(reference, criteria, with_cache=tries_fp16)
        meter, is_real = Meter(reference, target, data.tuning), has_real_feeds(criteria.inputs)
        if not meter.can_run:
            raise InputError(
                f"{meter.name} cannot run here, so nothing can be timed on it. AutoQuantize can do without."
            )
        may_round, strict = is_real and data.has_held_out_feeds, None
        if is_real and not (criteria.tolerances or criteria.detections):
            strict = strict_tolerance(graph, data.tuning, criteria)
            criteria = replace(criteria, tolerances=parse_tolerances(strict))
            graph.notes += _tolerance_notes(strict)
        search = _Search(Selection(meter, data, criteria, budget, self.goal, target), graph.copy())
        try:
            search.run(may_round, tries_fp16)
        except KeyboardInterrupt as interrupt:
            if interrupt.args or not search.can_stop():  # a signal other than Ctrl-C is named in its arguments
                raise
            graph.warn(INTERRUPTED)
        best = search.result()
        graph.adopt(best.graph.skeleton())
        graph.notes += search.notes(best)
        if best.is_rounded:
            data.mark_as_tuned(graph)
        if best.steps and best.steps[-1].step == "QuantizeStatic" and target.target().integer_io:
            quantize.write_integer_io(graph)
        if not may_round:
            graph.notes.append(
                "made only changes that keep the values. Two or more real feeds (--inputs, --text, --images or "
                "--audio) would allow float16 and quantizing"
            )
        check = StepCall("Verify", {"tolerance": strict} if strict else {})
        graph.notes.append(SearchNote.of(f"chose {best.title}", search.selection.rows.values(), [*best.steps, check]))


optimize = immediate(Optimize)


def _tolerance_notes(strict: dict[str, Any]) -> Iterator[str]:
    names: dict[str, list[str]] = {}
    for name, limits in strict.items():
        names.setdefault(", ".join(f"{key}: {value}" for key, value in limits.items()), []).append(name)
    return (f"took the tolerance {{{limits}}} for {listed(own, 3)}" for limits, own in names.items())


class _Search:
    """Tries the forms in turn: those that keep the values, then those that round."""

    def __init__(self, selection: Selection, graph: Graph) -> None:
        self.selection, self._meter, self._data = selection, selection.meter, selection.data
        self._original = Form(_ORIGINAL, (), selection.measure(graph))
        self._exact = self._original
        """The form that the rounding ones start from."""

    @functools.cached_property
    def _few(self) -> Baseline:
        tuning = self._data.tuning
        return tuning.with_samples(itertools.takewhile(lambda sample: sample.number < _FEEDS_FOR_EXACT_FORMS, tuning))

    def run(self, may_round: bool, tries_fp16: bool) -> None:
        selection, target = self.selection, self.selection.target
        is_other = target != self._meter.original.backend
        if (result := self._check(self._original.graph) if is_other else None) is not None and not result:
            selection.record(_ORIGINAL, str(result.reason), self._original.measured, result)
        else:
            selection.offer(replace(self._original, result=result))
        if target.target().fused_ops and not self._try_exact("fused", StepCall("Fuse")) and self._data.tuning.is_cache:
            self._try_exact("fused, with left padding", StepCall("Fuse", {"left_padding": True}))
        if not (selection.best and selection.best.steps):  # fusing simplifies too
            self._try_exact("simplified", StepCall("Simplify"))
        if not may_round:
            return
        if tries_fp16:
            with self._rejecting("float16"):
                self._try_fp16()
        for title, call in selection.quantizers(self._exact.graph):
            best = selection.best
            takes_half = best and best.title.startswith("float16") and call.step == "QuantizeWeights"
            base = best if best and takes_half and not target.target().widens_float16 else self._exact
            with self._rejecting(title):
                selection.try_quantizer(base, title, call)

    def can_stop(self) -> bool:
        return bool(self.selection.best and self.selection.best.steps)

    def result(self) -> Form:
        """Return the best form. One that keeps the values has seen a few feeds, and now has to hold on the others."""
        selection, held_out = self.selection, self._data.held_out()
        if (best := selection.best) is None:
            reasons = "; ".join(f"{row.name}: {row.remark}" for row in list(selection.rows.values())[:2])
            raise MismatchError(f"no form of the model is right on {self._meter.name}. For {reasons}.")
        if best.is_rounded or held_out is None or not (best.steps or best.result):
            return best
        side = ModelSide(best.title, best.graph, self._meter.backend)
        if result := Search[Any](self._meter.original, selection.criteria, selection.budget).judge(held_out, side):
            selection.best = None
            selection.offer(best := replace(best, result=result))
            return best
        selection.record(best.title, str(result.reason), best.measured, result)
        selection.best = None
        if best.steps and selection.target == self._meter.original.backend:
            selection.offer(self._original)
        return self.result()

    def notes(self, best: Form) -> Iterator[str]:
        yield from best.notes
        if best.result:
            yield from confirmation_notes(best.result, " not used for tuning" if best.is_rounded else "")
        before, after = self._original.measured.seconds, best.measured.seconds
        if best.steps and before and after and before != math.inf:
            yield self._meter.speed_note(after / before)
        elif not best.steps:
            profile = self._meter.where_time_goes(best.graph) if self.selection.goal == "speed" else ""
            has_int8 = profile and any("int8" in title for title in self.selection.rows)
            gain = "faster" if self.selection.goal == "speed" else "smaller"
            text = f"found nothing {gain}, and keeps the model as it is."
            yield WarningNote(f"{text}{profile}{self._meter.lack_of_vnni() if has_int8 else ''}".rstrip("."))

    @contextmanager
    def _rejecting(self, title: str) -> Iterator[None]:
        """A form that cannot be made or judged is a row of the table, and the search goes on."""
        try:
            yield
        except (BackendError, InconclusiveError, StepError) as error:
            self.selection.record(title, str(error))

    def _try_exact(self, title: str, call: StepCall) -> bool:
        """Try a step that keeps the values. Return whether its result is right, or there is nothing to try."""
        selection, graph = self.selection, self._original.graph.copy()
        if not selection.has_time_for(title):
            return True
        with self._rejecting(title):
            step = Fuse(graph, selection.target, **call.arguments) if call.step == "Fuse" else Simplify(graph)
            log = StepLog()
            graph, record = Evaluation([step], log).graph(step), log[id(step)]
            if "found nothing to fuse" in record.notes:
                return True
            if not (result := self._check(graph)):
                selection.record(title, str(result.reason), None, result)
                return False
            form = Form(title, (call,), selection.measure(graph), result, [*map(WarningNote, record.warnings)])
            selection.offer(form)
            # A decoder gains from fusing as its context grows, and quantizing starts better from fewer nodes.
            is_near = selection.cost(form.measured) <= _NEAR * selection.cost((selection.best or form).measured)
            if is_near and (not self._exact.steps or selection.best is form):
                self._exact = form
            return True
        return False

    def _check(self, graph: Graph) -> CheckResult:
        """Check a form that has to give the same values, as `compare` does by default."""
        reference, criteria = self._meter.original, self.selection.criteria
        side = ModelSide("the result", graph, self._meter.backend)
        if self._data.tuning.is_generated:
            return compare_sides(reference, side, criteria)
        pairing, presets = pair(reference, side).selecting(criteria.outputs), reference.precisions(self._few.state)
        return Judgement(reference, self._few, side, pairing, replace(criteria, tolerances={}), presets).run()

    def _try_fp16(self) -> None:
        selection, base = self.selection, self._exact
        if not selection.has_time_for(title := "float16"):
            return
        passes.inline_functions(graph := base.graph.copy())
        reference = replace(self._meter.original, graph=seeded(graph.copy(), selection.criteria.inputs.seed))
        search = MixedPrecisionSearch(graph, reference, selection.criteria, selection.budget, True, _LEAST_FP16_SHARE)
        if not search.is_worthwhile(whole := search.build({})):
            selection.record(title, "too little of the model can be converted")
            return
        if not selection.would_gain(measured := selection.measure(whole.graph)):
            selection.record(title, selection.no_gain(measured), measured)
            return
        outcome = search.run(self._data, {})
        result, keeps, graph = outcome.trial.result, outcome.trial.keeps, outcome.trial.variant.graph
        title += f", {counted(len(keeps), 'node')} raised" if keeps else ""
        if not outcome.failure and not selection.target.target().widens_float16:  # a target may round otherwise
            result = search.judge(self._data.held_out() or self._few, ModelSide(title, graph, self._meter.backend))
        measured = selection.measure(graph) if keeps else measured
        if outcome.failure or not result:
            selection.record(title, ": ".join(filter(None, [outcome.failure, result.reason])), measured, result)
            return
        call = StepCall("ConvertToFp16", {"raise_nodes": search.raised(keeps)} if keeps else {})
        notes = [*base.notes, *search.warnings]
        selection.offer(Form(title, (*base.steps, call), measured, result, notes, is_rounded=True))
