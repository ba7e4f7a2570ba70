"""The `AutoQuantize` step: the fastest or the smallest model that holds a tolerance."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnxchain.comparators.criteria import DetectionsLike, OutputsLike, make_criteria
from onnxchain.comparators.metrics.tolerance import ToleranceLike
from onnxchain.comparators.tuning.data_split import DataSplit
from onnxchain.comparators.tuning.meter import Measured, Meter
from onnxchain.comparators.tuning.search import Budget
from onnxchain.comparators.tuning.selection import Form, Goal, Selection, confirmation_notes, require_goal
from onnxchain.comparators.verify import MismatchError
from onnxchain.errors import InputError, counted
from onnxchain.loaders.base import CheckedTransform, immediate
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.passes import quantize
from onnxchain.notes import SearchNote
from onnxchain.runners.base import BackendLike, as_backend
from onnxchain.runners.inputs.spec import InputsLike, has_real_feeds
from onnxchain.runners.random_ops import seeded
from onnxchain.runners.roles.role import RolesLike
from onnxchain.runners.side import ModelSide


@dataclass(frozen=True)
class AutoQuantize(CheckedTransform):
    """Quantize a model to be as fast, or as small, as a tolerance allows.

    The step chooses among static, dynamic and weight-only quantization, ranks the layers by the error that they cause,
    and raises the fewest to a higher precision. It confirms the result on feeds that it did not tune on, and times it
    on the target. It fails rather than return a model that is outside the tolerance or, with the goal `speed`, slower.
    """

    inputs: InputsLike = None
    """Real feeds, at least two. Half of them are held out to confirm the result."""
    tolerance: ToleranceLike = None
    """The allowed error, in any form that a check accepts, such as `{kl: 0.03}`. The default is `int8`."""
    goal: Goal = "speed"
    """What to make the most of."""
    target: BackendLike = "onnxruntime"
    """The runner that the result is for. If it lacks its device, it only builds the result, and `runner` judges it."""
    budget: float | None = None
    """The seconds after which the search ends with the best result so far. A calibration that has begun is finished."""
    keep_nodes: Sequence[str] | None = None
    """Nodes to leave unquantized. Each entry is a name or pattern that matches a node or one of its outputs."""
    keep_ops: Sequence[str] | None = None
    """Op types to leave unquantized."""
    mask: str | None = None
    """An input whose zeros mark positions to ignore."""
    outputs: OutputsLike = None
    """The names or patterns of the outputs to judge. By default, all are."""
    detections: DetectionsLike = None
    """For a detector, the outputs to match as sets: `{boxes, scores, labels, iou, min_score, matched}`."""
    reduce_range: bool | None = None
    """Whether weights get only 7 bits, which x86 CPUs without VNNI need. By default they do, if the target may
    be such a CPU."""
    runner: BackendLike = None
    """The runner of the float model, for one that needs custom ops or a GPU. The default is ONNX Runtime on the CPU."""
    roles: RolesLike = None
    """What some inputs or outputs mean, where the evidence is not enough: `{logits: "classes:1"}`."""

    def __post_init__(self) -> None:
        Budget.require_valid(self.budget)
        require_goal(self.goal)

    def transform(self, graph: Graph) -> None:
        budget, runner, target = Budget(self.budget), as_backend(self.runner), as_backend(self.target)
        criteria = make_criteria(self.inputs, self.tolerance, self.mask, self.outputs, self.detections, self.roles)
        criteria = criteria.generating(graph)
        if not has_real_feeds(criteria.inputs):
            raise InputError("give inputs: real feeds, since generated ones cannot show a quantized model's accuracy.")
        quantize.prepare_for_quantizing(graph)
        kept = quantize.kept_nodes(graph, self.keep_ops, self.keep_nodes)
        if all(layer.node in kept for layer in quantize.find_layers(graph).values()):
            raise InputError(f"{quantize.nothing_to_quantize(graph)}.")
        reference = ModelSide("the float model", seeded(graph.copy(), criteria.inputs.seed), runner)
        data = DataSplit(reference, criteria, with_cache=False)
        if not data.has_held_out_feeds:
            raise InputError("give at least two feeds, so that one can confirm the result.")
        meter = Meter(reference, target, data.tuning)
        selection = Selection(meter, data, criteria, budget, self.goal, target)
        best = self._best(selection, Form("the float model", (), Measured(graph.copy(), 0, None)))
        before, after = meter.measure(graph, best.measured).seconds, best.measured.seconds
        timing = list(meter.confirm(best.graph, after / before if after and before else None, self.goal == "speed"))
        graph.adopt(best.graph.skeleton())
        graph.notes += [*best.notes, *(() if best.result is None else confirmation_notes(best.result)), *timing]
        graph.notes.append(SearchNote.of(f"tried {counted(len(selection.rows), 'form')}", selection.rows.values()))
        if target.target().integer_io:
            quantize.write_integer_io(graph)
        data.mark_as_tuned(graph)

    def _best(self, selection: Selection, original: Form) -> Form:
        """Search each quantizer in turn. Raise if none holds the tolerance."""
        options = {"keep_nodes": self.keep_nodes, "keep_ops": self.keep_ops, "reduce_range": self.reduce_range}
        for title, call in selection.quantizers(original.graph):
            selection.try_quantizer(original, title, call, **options)
            if selection.best and self.goal == "speed" and not selection.meter.can_run:
                break  # they come in order of promise, which has to decide if the target cannot time them
        if selection.best:
            return selection.best
        if (failed := selection.failed) is None:
            raise InputError(f"{quantize.nothing_to_quantize(original.graph)}.")
        reason = (failed.trial.result.reason or "").rstrip(".")
        raise MismatchError(f"{failed.failure}: {reason}. Allow more error, or give more feeds.", failed.trial.result)


auto_quantize = immediate(AutoQuantize)
