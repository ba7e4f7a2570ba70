"""The `AutoFp16` step: automatic mixed precision, tuned by running the model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnxchain.comparators.criteria import DetectionsLike, OutputsLike, make_criteria
from onnxchain.comparators.metrics.tolerance import ToleranceLike
from onnxchain.comparators.results import CheckResult, describe_figures, unjudged_notes
from onnxchain.comparators.tuning.data_split import DataSplit
from onnxchain.comparators.tuning.fp16_search import MixedPrecisionSearch
from onnxchain.comparators.tuning.fp16_variants import Variant, node_key
from onnxchain.comparators.tuning.search import Budget, KeepReason, KeptNodes
from onnxchain.comparators.verify import MismatchError
from onnxchain.errors import InputError, counted, listed
from onnxchain.loaders.base import CheckedTransform, immediate
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.passes import KEPT_BY_USER, inline_functions, select_nodes
from onnxchain.notes import WarningNote
from onnxchain.runners.base import BackendLike, as_backend
from onnxchain.runners.inputs.spec import InputsLike
from onnxchain.runners.random_ops import seeded
from onnxchain.runners.roles.role import RolesLike
from onnxchain.runners.side import ModelSide


@dataclass(frozen=True)
class AutoFp16(CheckedTransform):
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
    outputs: OutputsLike = None
    """The names or patterns of the outputs to judge. By default, all are."""
    detections: DetectionsLike = None
    """For a detector, the outputs to match as sets: `{boxes, scores, labels, iou, min_score, matched}`."""
    budget: float | None = None
    """The seconds after which the search ends with the best result so far. Confirming that takes a little longer."""
    runner: BackendLike = None
    """The runner of the float model, for one that needs custom ops or a GPU. The default is ONNX Runtime on the CPU."""
    roles: RolesLike = None
    """What some inputs or outputs mean, where the evidence is not enough: `{logits: "classes:1"}`."""

    def __post_init__(self) -> None:
        Budget.require_valid(self.budget)
        if not 0 <= self.min_fp16_share <= 1:
            raise InputError(f"min_fp16_share must be between 0 and 1, not {self.min_fp16_share}.")

    def transform(self, graph: Graph) -> None:
        budget = Budget(self.budget)
        graph.validate()
        inline_functions(graph)
        criteria = make_criteria(
            self.inputs, self.tolerance, self.mask, self.outputs, self.detections, self.roles
        ).generating(graph)
        # Seed the random ops once here, so that they generate the same values for every set of feeds.
        reference = ModelSide("the float32 model", seeded(graph.copy(), criteria.inputs.seed), as_backend(self.runner))
        requested = select_nodes(graph, self.keep_ops, self.keep_nodes)
        keeps: KeptNodes = {node_key(node): KeepReason(KEPT_BY_USER, with_weights=True) for node in requested}
        search = MixedPrecisionSearch(
            graph, reference, criteria, budget, self.keep_io_types is not False, self.min_fp16_share
        )
        outcome = search.run(data := DataSplit(reference, criteria), keeps)
        if outcome.failure:
            raise self._failure(outcome.trial.variant, outcome.trial.result, outcome.failure)
        graph.adopt(outcome.trial.variant.graph.skeleton())
        graph.notes += [*_notes(outcome.trial.variant, outcome.trial.result, outcome.confirmed_on), *search.warnings]
        data.mark_as_tuned(graph)

    def _failure(self, variant: Variant, result: CheckResult, what: str) -> MismatchError:
        count = sum(map(len, variant.kept.values()))
        reason = (result.reason or "").rstrip(".")
        return MismatchError(
            f"{what}. With {counted(count, 'node')} in float32{_share(variant)}: {reason}. "
            "Allow a larger tolerance or a lower min_fp16_share, give real feeds, or keep the model in float32.",
            result,
        )


auto_fp16 = immediate(AutoFp16)


def _share(variant: Variant) -> str:
    return "" if variant.fp16_share is None else f" and {variant.fp16_share:.1%} of the weight bytes in float16"


def _notes(variant: Variant, result: CheckResult, source: str | None) -> Iterator[str]:
    """Yield the step's notes for the user. `source` says where the validation feeds came from, if there were any."""
    measured = {keep.reason for keep in variant.keeps.values()}
    for reason, names in variant.kept.items():
        yield f"kept {listed(names, 40 if reason in measured else 3)} in float32: {reason}"
    error = max((max(output.rel_l2 or 0, output.worst_row or 0) for output in result.outputs.values()), default=0)
    count = len(result.feeds)
    feeds = f"{counted(count, f'{source} feed')} not" if source else counted(count, "feed")
    share = _share(variant)
    yield f"measured an error of at most {error:.1e} on {feeds} used for tuning, with simulated float16 rounding{share}"
    yield from (f"measured {line}" for line in describe_figures(result))
    yield from unjudged_notes(result)
    if source is None:
        yield WarningNote(
            "the result is not validated on other feeds, since generated ones do not suit this model. "
            "Give more real feeds"
        )
