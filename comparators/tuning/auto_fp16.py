"""The step that converts to float16 and repairs what that breaks."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from onnxchain.comparators.baseline import Baseline, record
from onnxchain.comparators.compare import Criteria
from onnxchain.comparators.masks import require_mask_input
from onnxchain.comparators.metrics.tolerance import ToleranceLike, parse_tolerances, require_known_outputs
from onnxchain.comparators.results import CheckResult
from onnxchain.comparators.tuning.fp16_search import MixedPrecisionSearch
from onnxchain.comparators.tuning.fp16_simulation import simulation
from onnxchain.comparators.tuning.fp16_variants import KeepReason, KeptNodes, Variant, key
from onnxchain.comparators.verify import MismatchError
from onnxchain.errors import BackendError, InputError, listed
from onnxchain.loaders.base import Transform, immediate
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.passes import KEPT_BY_USER, inline_functions, select_nodes
from onnxchain.runners.inputs.feeds import feed_shapes, model_inputs
from onnxchain.runners.inputs.spec import Inputs, InputsLike, as_inputs, given_feeds
from onnxchain.runners.onnxrt import OnnxrtBackend
from onnxchain.runners.random_ops import seeded
from onnxchain.runners.registry import as_backend
from onnxchain.runners.side import Side

_MAX_CONFIRMATIONS = 3
_AS_SAVED = OnnxrtBackend(optimization_level="extended")
"""At `all`, ONNX Runtime crashes on some float16 Transposes that feed a MatMul."""


@dataclass(frozen=True)
class AutoFp16(Transform):
    """Convert to float16, and keep in float32 only what must stay for the model to be within a tolerance.

    It measures on the CPU with every result rounded, as float16 hardware does. It confirms the result on feeds that
    it did not tune on, and reports the nodes that it kept and why. If it cannot reach the tolerance, it fails.
    """

    inputs: InputsLike = None
    """`Inputs`, or feeds or `.npz` files, half of which are held back to confirm. By default feeds are generated."""
    tolerance: ToleranceLike = None
    """As for a check. The default is `fp16`."""
    mask: str | None = None
    """An input whose zeros mark positions to ignore."""
    keep_io_types: bool | None = None
    """False makes the inputs and outputs float16 too."""
    keep_ops: Sequence[str] | None = None
    """Op types that stay in float32 in any case."""
    keep_nodes: Sequence[str] | None = None
    """Nodes that stay in float32 in any case: names or patterns, of the node or of one of its outputs."""
    min_fp16_share: float = 0.5
    """It fails rather than keep so much that less than this share of the weight bytes is float16."""

    def __post_init__(self) -> None:
        if not 0 <= self.min_fp16_share <= 1:
            raise InputError(f"min_fp16_share must be between 0 and 1, not {self.min_fp16_share}.")

    def transform(self, graph: Graph) -> None:
        graph.validate()
        inline_functions(graph)
        criteria = Criteria(as_inputs(self.inputs), parse_tolerances(self.tolerance), self.mask).with_default("fp16")
        # Seeded here, random ops draw the same noise for every set of feeds.
        reference = Side("the float32 model", seeded(graph.copy(), criteria.inputs.seed), as_backend(None))
        require_known_outputs(criteria.tolerances, reference.outputs)
        require_mask_input(self.mask, model_inputs(graph))
        asked = select_nodes(graph, self.keep_ops, self.keep_nodes)
        keeps: KeptNodes = {key(node): KeepReason(KEPT_BY_USER, with_weights=True) for node in asked}
        tuner = MixedPrecisionSearch(graph, reference, criteria, self.keep_io_types is not False, self.min_fp16_share)
        batches = _batches(graph, criteria.inputs)
        tuning = record(reference, next(batches))
        for inputs in batches:
            trial = tuner.tune(tuning, keeps)
            if not trial.result:
                raise self._failure(trial.version, trial.result, "cannot reach the tolerance")
            fresh = _fresh(reference, inputs, may_fail=bool(criteria.inputs.feeds)) or tuning
            result = tuner.judge(fresh, simulation(trial.version.graph))
            # The model as it is saved must load and pass too, on a backend that rounds less.
            as_saved = result and tuner.judge(fresh, Side("the float16 model", trial.version.graph, _AS_SAVED))
            if not as_saved:
                result = as_saved
                tuning, keeps = _joined(tuning, fresh), trial.version.keeps
                continue
            graph.adopt(trial.version.graph.skeleton())
            source = None if fresh is tuning else "given" if inputs.feeds else "generated"
            graph.notes += _notes(trial.version, result, source)
            return
        raise self._failure(trial.version, result, "reaches the tolerance only on the feeds that it tunes on")

    def _failure(self, version: Variant, result: CheckResult, what: str) -> MismatchError:
        count = sum(map(len, version.kept.values()))
        reason = (result.reason or "").rstrip(".")
        return MismatchError(
            f"{what}. With {count} node{'s' * (count != 1)} in float32{_share(version)}: {reason}. "
            "Allow a larger tolerance or a lower min_fp16_share, give real feeds, or keep the model in float32.",
            result,
        )


auto_fp16 = immediate(AutoFp16)


def _batches(graph: Graph, inputs: Inputs) -> Iterator[Inputs]:
    """The feeds to tune on, and then sets that are fresh each time."""
    feeds = given_feeds(inputs, graph)
    yield Inputs(seed=inputs.seed, feeds=feeds[::2]) if feeds else inputs
    if feeds[1::2]:
        yield Inputs(seed=inputs.seed, feeds=feeds[1::2])
    if feeds:
        shapes = {name: shape for name, shape in feed_shapes(feeds[0]).items() if name in model_inputs(graph)}
        inputs = Inputs(seed=inputs.seed, shapes=shapes, ranges=inputs.ranges)
    for number in range(1, _MAX_CONFIRMATIONS + 1):
        yield replace(inputs, seed=inputs.seed + number)


def _fresh(reference: Side, inputs: Inputs, may_fail: bool) -> Baseline | None:
    """None if the feeds had to be generated for a model that runs only on real ones."""
    try:
        return record(reference, inputs)
    except BackendError:
        if may_fail and not inputs.feeds:
            return None
        raise


def _joined(first: Baseline, second: Baseline) -> Baseline:
    return replace(first, feeds=first.feeds + second.feeds, outputs=first.outputs + second.outputs)


def _share(version: Variant) -> str:
    return "" if version.half_share is None else f" and {version.half_share:.1%} of the weight bytes in float16"


def _notes(version: Variant, result: CheckResult, source: str | None) -> Iterator[str]:
    """`source` is where the confirming feeds came from, or None if there were none."""
    measured = {keep.reason for keep in version.keeps.values()}
    for reason, names in version.kept.items():
        yield f"kept {listed(names, 40 if reason in measured else 3)} in float32: {reason}"
    error = max((max(output.rel_l2 or 0, output.worst_row or 0) for output in result.outputs.values()), default=0)
    count = len(result.feeds)
    plural = "s" * (count > 1)
    feeds = f"{source} feed{plural} that it did not tune on" if source else f"feed{plural} that it tuned on"
    yield f"has an error of at most {error:.1e} on {count} {feeds}, with every result rounded{_share(version)}"
    if source is None:
        yield "warns: no other feed confirms this, since the model does not run on generated ones. Give more real feeds"
