"""The `AutoQuantize` step: the fastest or the smallest model that holds a tolerance."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

from onnxchain.comparators.criteria import DetectionsLike, OutputsLike, make_criteria
from onnxchain.comparators.latency import measure_latency
from onnxchain.comparators.metrics.tolerance import ToleranceLike
from onnxchain.comparators.results import describe_figures, largest_error
from onnxchain.comparators.tuning.data_split import DataSplit
from onnxchain.comparators.tuning.observation import spooled
from onnxchain.comparators.tuning.quantization_plans import Planner
from onnxchain.comparators.tuning.quantization_search import Plan, QuantizationSearch, Quantized
from onnxchain.comparators.tuning.quantize_static import prepare_static
from onnxchain.comparators.tuning.search import Budget, Outcome
from onnxchain.comparators.verify import MismatchError
from onnxchain.errors import BackendError, InputError, StepError, listed
from onnxchain.loaders.base import Transform, immediate
from onnxchain.loaders.graph import Graph, graph_size, passes
from onnxchain.loaders.graph.passes import Target
from onnxchain.runners.base import Backend
from onnxchain.runners.inputs.feeds import Feed
from onnxchain.runners.inputs.spec import InputsLike, has_real_feeds
from onnxchain.runners.random_ops import seeded
from onnxchain.runners.registry import as_backend
from onnxchain.runners.side import ModelSide

_log = logging.getLogger(__name__)
_WORTH_A_SEARCH = 0.95
"""Before any layer is raised, a further scheme has to cost at most this share of the best result so far."""


@dataclass(frozen=True)
class AutoQuantize(Transform):
    """Quantize a model to be as fast, or as small, as a tolerance allows.

    The step chooses among static, dynamic and weight-only quantization, ranks the layers by the error that they cause,
    and raises the fewest to a higher precision. It confirms the result on feeds that it did not tune on, and times it
    on the target. It fails rather than return a model that is outside the tolerance or, with the goal `speed`, slower.
    """

    inputs: InputsLike = None
    """Real feeds, at least two. Half of them are held out to confirm the result."""
    tolerance: ToleranceLike = None
    """The allowed error, in any form that a check accepts, such as `{kl: 0.03}`. The default is `int8`."""
    goal: Literal["speed", "size"] = "speed"
    """What to make the most of."""
    target: Target = "onnxruntime"
    """The backend that the result is for. Without a GPU, TensorRT only builds it, and ONNX Runtime judges it."""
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
    """Whether weights get only 7 bits, which x86 CPUs without VNNI need. The default suits this CPU."""

    def __post_init__(self) -> None:
        Budget.require_valid(self.budget)
        if self.goal not in ("speed", "size"):
            raise InputError(f"goal must be 'speed' or 'size', not {self.goal!r}.")

    def transform(self, graph: Graph) -> None:
        budget, criteria = (
            Budget(self.budget),
            make_criteria(self.inputs, self.tolerance, self.mask, self.outputs, self.detections),
        )
        if not has_real_feeds(criteria.inputs):
            raise InputError("give inputs: real feeds, since generated ones cannot show a quantized model's accuracy.")
        kept = prepare_static(graph, self.target, self.keep_ops, self.keep_nodes)
        if not set(passes.find_layers(graph)) - kept:
            raise InputError(f"{passes.nothing_to_quantize(graph)}.")
        reference = ModelSide("the float model", seeded(graph.copy(), criteria.inputs.seed), as_backend(None))
        data = DataSplit(reference, criteria)
        if not data.has_held_out_feeds:
            raise InputError("give at least two feeds, so that one can confirm the result.")
        runs = data.tuning.with_state
        is_merged = any(node.op == "If" for node in graph.index.main.nodes)
        feeds = spooled(feed for sample, feed in runs() if is_merged or not (sample.step and data.tuning.is_cache))
        # A decoder spends its time on single tokens.
        timed = next(feed for sample, feed in runs() if sample.step or not data.tuning.is_cache)
        meter = _Meter(graph, self.target, self.goal, timed)
        best: tuple[float, Plan, Outcome[Quantized]] | None = None
        failed: Outcome[Quantized] | None = None
        planner = Planner(graph, kept, feeds, self.target, self.goal == "size", self.reduce_range)
        for make in planner.plans(data.tuning.is_cache):
            if (best or failed) and not budget.left:
                break
            plan = make()
            if not plan.schemes or (best and meter.cost(plan.quantized(plan.schemes)) > _WORTH_A_SEARCH * best[0]):
                continue
            _log.info("Trying %s", plan.title)
            outcome = QuantizationSearch(plan, meter.backend, reference, criteria, budget).run(data, {})
            if outcome.failure:
                failed = outcome
            elif (cost := meter.cost(outcome.trial.variant.graph)) < (best[0] if best else float("inf")):
                best = cost, plan, outcome
                # The plans come in order of promise, which has to decide if the target cannot time them.
                if not (outcome.trial.keeps if self.goal == "size" else meter.can_run):
                    break
        if best is None and failed is None:
            raise InputError(f"{passes.nothing_to_quantize(graph)}.")
        if best is None:
            assert failed is not None
            reason = (failed.trial.result.reason or "").rstrip(".")
            raise MismatchError(
                f"{failed.failure}: {reason}. Allow a larger tolerance, or give more feeds.", failed.trial.result
            )
        _, plan, outcome = best
        notes = [*plan.graph.notes, *_choices(plan, outcome), *meter.confirm(outcome.trial.variant, best[0])]
        graph.adopt(outcome.trial.variant.graph.skeleton())
        graph.notes += notes


auto_quantize = immediate(AutoQuantize)


class _Meter:
    """Measures variants of a model on the target."""

    def __init__(self, original: Graph, target: str, goal: str, feed: Feed) -> None:
        self._original, self._target, self._goal, self._feed = original, target, goal, feed
        self.backend: Backend = as_backend(target)
        """The backend on which variants run."""
        self.can_run = True
        if target == "tensorrt":
            self.can_run = False
            with suppress(BackendError), ModelSide("", original, self.backend).start([feed], 0):
                self.can_run = True
            self.backend = self.backend if self.can_run else as_backend(None)

    def cost(self, graph: Graph) -> float:
        """Return a variant's time, or its size, as a share of the original's."""
        if self._goal == "speed" and self.can_run:
            return self._slowdown(graph)
        return graph_size(graph).bytes / graph_size(self._original).bytes

    def confirm(self, variant: Quantized, cost: float) -> Iterator[str]:
        """Yield notes on how the result runs. Raise `StepError` if it is no gain."""
        if not self.can_run:
            as_backend(self._target).check_build(variant.graph, [self._feed])
            yield "warns: TensorRT builds an engine. Without a GPU it is not timed, and was judged on ONNX Runtime"
            return
        if self._target != "tensorrt":
            kernels = self.backend.profile(variant.graph, [self._feed], 1)
            count = sum(kernel.is_quantized for kernel in kernels)
            if not count and self._goal == "speed":
                raise StepError(f"{self._target} runs the quantized model in floats, so it cannot be faster here.")
            yield f"found that {self._target} runs {count} quantized kernels"
        slowdown = cost if self._goal == "speed" else self._slowdown(variant.graph)
        if slowdown >= 1 and self._goal == "speed":
            lacks_vnni = self._target != "tensorrt" and passes.cpu_saturates()
            cause = " This CPU lacks VNNI, without which int8 is rarely faster." * lacks_vnni
            raise StepError(
                f"the best model within the tolerance takes {slowdown:.2f} times as long as the original on "
                f"{self._target}.{cause} Keep the original, allow a larger tolerance, or give goal: size."
            )
        yield f"{'warns: ' * (slowdown >= 1)}measured a speed-up of {1 / slowdown:.2f} on {self._target}"

    def _slowdown(self, graph: Graph) -> float:
        # One thread gives the steadiest figure on a busy machine.
        backend = replace(self.backend, threads=1) if hasattr(self.backend, "threads") else self.backend  # type: ignore[call-arg]
        before, after = ((ModelSide("the model", each, backend), [self._feed]) for each in (self._original, graph))
        return measure_latency(before, after, 1.0, 0).ratio


def _choices(plan: Plan, outcome: Outcome[Quantized]) -> Iterator[str]:
    trial = outcome.trial
    names = {node.outputs[0].name: node.name for node in plan.graph.nodes() if node.outputs}
    yield f"chose {plan.title} for {len(plan.schemes) - len(trial.keeps)} of {len(plan.schemes)} nodes"
    groups: dict[tuple[str, str], list[str]] = {}
    for key, keep in trial.keeps.items():
        precision = "with 8-bit weights" if key in trial.variant.schemes else "in floats"
        groups.setdefault((precision, keep.reason), []).append(names[key] or key)
    for (precision, reason), kept in groups.items():
        yield f"kept {listed(kept, 8)} {precision}: {reason}"
    figures = describe_figures(trial.result) or [f"a relative L2 error of at most {largest_error(trial.result):.2g}"]
    yield from (f"measured on {len(trial.result.feeds)} feeds not used for tuning: {line}" for line in figures)
