"""The `Verify` step, which stops a chain if its model differs from a reference."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from onnxchain.comparators.chain_reference import Original, Reference, reference_of, unknown_origin
from onnxchain.comparators.compare import compare_sides
from onnxchain.comparators.criteria import DetectionsLike, OutputsLike, make_criteria
from onnxchain.comparators.metrics.tolerance import ToleranceLike
from onnxchain.comparators.results import CheckResult, describe_figures, describe_roles, largest_error, unjudged_notes
from onnxchain.comparators.verdict import Verdict
from onnxchain.errors import OnnxchainError
from onnxchain.loaders.base import Loader, ModelSource, Transform, immediate
from onnxchain.loaders.evaluation import Upstream
from onnxchain.loaders.frameworks.onnx_from_torch import OnnxFromTorch
from onnxchain.loaders.frameworks.onnx_from_transformers import OnnxFromTransformers
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.pretrained.folders import needs_export
from onnxchain.runners.base import BackendLike, as_backend
from onnxchain.runners.inputs.spec import InputsLike
from onnxchain.runners.roles.role import RolesLike
from onnxchain.runners.side import ModelSide


class _FailedCheckError(OnnxchainError):
    def __init__(self, message: str, result: CheckResult | None = None) -> None:
        super().__init__(message)
        self.result = result
        """The result of the check, with the errors of each output."""


class MismatchError(_FailedCheckError):
    """A model does not compute what its reference does."""

    exit_code = Verdict.MISMATCH.exit_code


class InconclusiveError(_FailedCheckError):
    """A check could not show whether a model is right."""

    exit_code = Verdict.INCONCLUSIVE.exit_code


@dataclass(frozen=True)
class Verify(Transform):
    """Compare the model with a reference, and return it unchanged if they agree. Otherwise raise an error.

    Put it before `SaveOnnx`, so that a wrong model is never saved.
    """

    reference: ModelSource | None = None
    """The model or PyTorch module to compare with. The default is the one that the chain starts from. After
    `Compose`, it is the two originals, run in turn."""
    inputs: InputsLike = None
    """An `Inputs` object, feeds, or `.npz` files. By default, feeds are generated."""
    tolerance: ToleranceLike = None
    """The allowed error, in any form that a check accepts. The default follows the lowest precision of the two
    models."""
    mask: str | None = None
    """An input whose zeros mark positions to ignore."""
    runner: BackendLike = None
    """The type of runner for both models. The default is ONNX Runtime."""
    outputs: OutputsLike = None
    """The names or patterns of the outputs to judge. By default, all are."""
    detections: DetectionsLike = None
    """For a detector, the outputs to match as sets: `{boxes, scores, labels, iou, min_score, matched}`."""
    roles: RolesLike = None
    """What some inputs or outputs mean, where the evidence is not enough: `{logits: "classes:1"}`."""

    def sources(self) -> tuple[Any, ...]:
        # The reference is read first, since a step of the chain may overwrite its file or modify its ModelProto.
        return (*self._reference.sources(), self.model)

    @functools.cached_property
    def _reference(self) -> Reference:
        if self.reference is not None:
            is_export = isinstance(self.reference, OnnxFromTransformers)
            return reference_of(self.reference) if is_export else Original(self.reference)
        has_steps = isinstance(self.model, Loader) and self.model.continues_model and self.model.sources()
        if not (has_steps or isinstance(self.model, OnnxFromTorch | OnnxFromTransformers) or needs_export(self.model)):
            raise unknown_origin()
        return reference_of(self.model)

    def load(self, upstream: Upstream) -> Graph:
        graph, backend = upstream.graph(self.model), as_backend(self.runner)
        result = compare_sides(
            self._reference.side(upstream, graph, backend),
            ModelSide("the model", graph, backend),
            make_criteria(self.inputs, self.tolerance, self.mask, self.outputs, self.detections, self.roles),
        )
        if result.verdict is Verdict.INCONCLUSIVE:
            raise InconclusiveError(f"inconclusive: {result.reason}", result)
        if not result:
            reason = str(result.reason).removesuffix(".") if result.warnings else result.reason
            warnings = "".join(f". Note that {warning}" for warning in result.warnings)
            raise MismatchError(f"the model differs from its reference: {reason}{warnings}", result)
        error = largest_error(result)
        graph.notes.append(f"passed on {len(result.feeds)} feeds, with a relative L2 error of at most {error:.1e}")
        graph.notes += (f"measured {line}" for line in describe_figures(result))
        graph.notes += [*(f"assumed the {line}" for line in describe_roles(result.roles)), *unjudged_notes(result)]
        for warning in result.warnings:
            graph.warn(warning)
        for name, output in result.outputs.items():
            for warning in output.warnings:
                graph.warn(f"output {name!r}: {warning}")
        return graph


verify = immediate(Verify)
