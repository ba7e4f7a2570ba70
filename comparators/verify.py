"""The `Verify` step, which stops a chain if its model differs from a reference."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

from onnxchain.comparators.compare import compare_sides
from onnxchain.comparators.criteria import DetectionsLike, OutputsLike, make_criteria
from onnxchain.comparators.metrics.tolerance import ToleranceLike
from onnxchain.comparators.results import CheckResult, describe_figures, largest_error
from onnxchain.comparators.verdict import Verdict
from onnxchain.errors import InputError, OnnxchainError
from onnxchain.loaders.base import Loader, ModelSource, Transform, immediate
from onnxchain.loaders.evaluation import Upstream, has_own_call_impl
from onnxchain.loaders.frameworks.onnx_from_torch import OnnxFromTorch
from onnxchain.loaders.frameworks.torch_module import TorchModule, as_torch_module
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.onnx_from_gs import OnnxFromGs
from onnxchain.runners.base import Backend
from onnxchain.runners.inputs.spec import InputsLike
from onnxchain.runners.pytorch.side import TorchSide
from onnxchain.runners.registry import as_backend
from onnxchain.runners.side import ModelSide, Side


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
    """The model or PyTorch module to compare with. The default is the one that the chain starts from."""
    inputs: InputsLike = None
    """An `Inputs` object, feeds, or `.npz` files. By default, feeds are generated."""
    tolerance: ToleranceLike = None
    """The allowed error, in any form that a check accepts. The default follows the lowest precision of the two
    models."""
    mask: str | None = None
    """An input whose zeros mark positions to ignore."""
    runner: str | Backend | None = None
    """The type of runner for both models. The default is ONNX Runtime."""
    outputs: OutputsLike = None
    """The names or patterns of the outputs to judge. By default, all are."""
    detections: DetectionsLike = None
    """For a detector, the outputs to match as sets: `{boxes, scores, labels, iou, min_score, matched}`."""

    def sources(self) -> tuple[Any, ...]:
        # The reference is read first, since a step of the chain may overwrite its file or modify its ModelProto.
        return (self._reference, self.model)

    @functools.cached_property
    def _reference(self) -> Loader[Any]:
        source = _chain_source(self.model) if self.reference is None else self.reference
        return as_torch_module(source) or TakeReference(source)

    def load(self, upstream: Upstream) -> Graph:
        graph, backend = upstream.graph(self.model), as_backend(self.runner)
        if isinstance(self._reference, TorchModule):
            reference: Side = TorchSide("the module", upstream.value(self._reference), graph)
        else:
            reference = ModelSide("the reference", upstream.graph(self._reference), backend)
        result = compare_sides(
            reference,
            ModelSide("the model", graph, backend),
            make_criteria(self.inputs, self.tolerance, self.mask, self.outputs, self.detections),
        )
        if result.verdict is Verdict.INCONCLUSIVE:
            raise InconclusiveError(f"inconclusive: {result.reason}", result)
        if not result:
            warnings = "".join(f". Note that {warning}" for warning in result.warnings)
            raise MismatchError(f"the model differs from its reference: {result.reason}{warnings}", result)
        error = largest_error(result)
        graph.notes.append(f"passed on {len(result.feeds)} feeds, with a relative L2 error of at most {error:.1e}")
        graph.notes += (f"measured {line}" for line in describe_figures(result))
        graph.notes += (f"warns: {warning}" for warning in result.warnings)
        graph.notes += (
            f"warns: output {n!r}: {text}" for n, output in result.outputs.items() for text in output.warnings
        )
        return graph


verify = immediate(Verify)


@dataclass(frozen=True)
class TakeReference(Transform):
    """An internal step that loads the reference of a `Verify`, and changes nothing."""

    def transform(self, graph: Graph) -> None:
        pass


def _chain_source(model: Any) -> Any:
    """Return the model that a chain starts from. Raise `InputError` if that cannot be determined."""
    source = first = model
    while isinstance(source, Loader) and source.continues_model and source.sources():
        first, source = source, source.model if isinstance(source, Transform) else source.sources()[0]
    if isinstance(source, OnnxFromTorch):
        return source.module
    # Changes made inside a custom `call_impl`, or to a GraphSurgeon graph, are invisible here and would go unchecked.
    is_opaque = isinstance(first, OnnxFromGs) or (isinstance(source, Loader) and has_own_call_impl(source))
    if source is model or is_opaque:
        error = InputError("cannot tell which original model this chain starts from. Give a reference.")
        error.step = Verify.__name__
        raise error
    return source
