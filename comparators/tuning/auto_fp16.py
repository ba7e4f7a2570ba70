"""The `AutoFp16` step: automatic mixed precision, tuned by running the model."""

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
from onnxchain.comparators.tuning.fp16_variants import KeepReason, KeptNodes, Variant, node_key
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

_MAX_VALIDATIONS = 3
_PLAIN_BACKEND = OnnxrtBackend(optimization_level="extended")
"""The backend for the converted model. At level `all`, ONNX Runtime crashes on some float16 Transposes that feed a
MatMul."""


@dataclass(frozen=True)
class AutoFp16(Transform):
    """Convert to mixed precision: float16, except for the nodes that need float32 to meet a tolerance.

    The error is measured on the CPU, with every node's output rounded as on float16 hardware. The step validates the
    result on feeds that were not used for tuning, and reports which nodes it kept in float32 and why. It fails if it
    cannot reach the tolerance.
    """

    inputs: InputsLike = None
    """An `Inputs` object, feeds, or `.npz` files. Half of the given feeds are held out for validation. By default,
    feeds are generated."""
    tolerance: ToleranceLike = None
    """The allowed error, in any form that a check accepts. The default is `fp16`."""
    mask: str | None = None
    """An input whose zeros mark positions to ignore."""
    keep_io_types: bool | None = None
    """If False, the model's inputs and outputs are converted to float16 too."""
    keep_ops: Sequence[str] | None = None
    """Op types that always stay in float32."""
    keep_nodes: Sequence[str] | None = None
    """Nodes that always stay in float32. Each entry is a name or pattern that matches a node or one of its outputs."""
    min_fp16_share: float = 0.5
    """The minimum fraction of the weight bytes to convert to float16. The step fails rather than convert less."""

    def __post_init__(self) -> None:
        if not 0 <= self.min_fp16_share <= 1:
            raise InputError(f"min_fp16_share must be between 0 and 1, not {self.min_fp16_share}.")

    def transform(self, graph: Graph) -> None:
        graph.validate()
        inline_functions(graph)
        criteria = Criteria(as_inputs(self.inputs), parse_tolerances(self.tolerance), self.mask).with_default("fp16")
        # Seed the random ops once here, so that they generate the same values for every set of feeds.
        reference = Side("the float32 model", seeded(graph.copy(), criteria.inputs.seed), as_backend(None))
        require_known_outputs(criteria.tolerances, reference.outputs)
        require_mask_input(self.mask, model_inputs(graph))
        requested = select_nodes(graph, self.keep_ops, self.keep_nodes)
        keeps: KeptNodes = {node_key(node): KeepReason(KEPT_BY_USER, with_weights=True) for node in requested}
        tuner = MixedPrecisionSearch(graph, reference, criteria, self.keep_io_types is not False, self.min_fp16_share)
        batches = _batches(graph, criteria.inputs)
        tuning = record(reference, next(batches))
        for inputs in batches:
            trial = tuner.tune(tuning, keeps)
            if not trial.result:
                raise self._failure(trial.variant, trial.result, "cannot reach the tolerance")
            validation = _record_validation(reference, inputs, may_fail=bool(criteria.inputs.feeds)) or tuning
            result = tuner.judge(validation, simulation(trial.variant.graph))
            # The real model, without the simulation's Casts, must also load and pass, although it rounds less.
            as_saved = result and tuner.judge(
                validation, Side("the float16 model", trial.variant.graph, _PLAIN_BACKEND)
            )
            if not as_saved:
                result = as_saved
                tuning, keeps = _joined(tuning, validation), trial.variant.keeps
                continue
            graph.adopt(trial.variant.graph.skeleton())
            source = None if validation is tuning else "given" if inputs.feeds else "generated"
            graph.notes += _notes(trial.variant, result, source)
            return
        raise self._failure(trial.variant, result, "reaches the tolerance on the tuning feeds, but not on new ones")

    def _failure(self, variant: Variant, result: CheckResult, what: str) -> MismatchError:
        count = sum(map(len, variant.kept.values()))
        reason = (result.reason or "").rstrip(".")
        return MismatchError(
            f"{what}. With {count} node{'s' * (count != 1)} in float32{_share(variant)}: {reason}. "
            "Allow a larger tolerance or a lower min_fp16_share, give real feeds, or keep the model in float32.",
            result,
        )


auto_fp16 = immediate(AutoFp16)


def _batches(graph: Graph, inputs: Inputs) -> Iterator[Inputs]:
    """Yield the inputs to tune on, followed by a new set of inputs for each attempt at validation."""
    feeds = given_feeds(inputs, graph)
    yield Inputs(seed=inputs.seed, feeds=feeds[::2]) if feeds else inputs
    if feeds[1::2]:
        yield Inputs(seed=inputs.seed, feeds=feeds[1::2])
    if feeds:
        shapes = {name: shape for name, shape in feed_shapes(feeds[0]).items() if name in model_inputs(graph)}
        inputs = Inputs(seed=inputs.seed, shapes=shapes, ranges=inputs.ranges)
    for number in range(1, _MAX_VALIDATIONS + 1):
        yield replace(inputs, seed=inputs.seed + number)


def _record_validation(reference: Side, inputs: Inputs, may_fail: bool) -> Baseline | None:
    """Record the reference on validation inputs. With `may_fail`, return None if it does not run on generated ones."""
    try:
        return record(reference, inputs)
    except BackendError:
        if may_fail and not inputs.feeds:
            return None
        raise


def _joined(first: Baseline, second: Baseline) -> Baseline:
    return replace(first, feeds=first.feeds + second.feeds, outputs=first.outputs + second.outputs)


def _share(variant: Variant) -> str:
    return "" if variant.fp16_share is None else f" and {variant.fp16_share:.1%} of the weight bytes in float16"


def _notes(variant: Variant, result: CheckResult, source: str | None) -> Iterator[str]:
    """Yield the step's notes for the user. `source` says where the validation feeds came from, if there were any."""
    measured = {keep.reason for keep in variant.keeps.values()}
    for reason, names in variant.kept.items():
        yield f"kept {listed(names, 40 if reason in measured else 3)} in float32: {reason}"
    error = max((max(output.rel_l2 or 0, output.worst_row or 0) for output in result.outputs.values()), default=0)
    count = len(result.feeds)
    plural = "s" * (count > 1)
    feeds = f"{source} feed{plural} not used for tuning" if source else f"feed{plural} used for tuning"
    share = _share(variant)
    yield f"measured an error of at most {error:.1e} on {count} {feeds}, with simulated float16 rounding{share}"
    if source is None:
        yield (
            "warns: the result is not validated on other feeds, since the model does not run on generated ones. "
            "Give more real feeds"
        )
