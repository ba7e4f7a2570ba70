"""The results of a run: the data that every report format shows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from onnxchain.comparators.results import CheckResult, check_title
from onnxchain.comparators.verdict import Verdict, verdict_of, worst
from onnxchain.errors import InputError
from onnxchain.loaders.evaluation import StepRecord

_NOT_IN_JSON = {"in_json": False}


@dataclass(frozen=True, kw_only=True)
class ModelResult:
    """The result of building one model of a pipeline: the steps that ran, and the error if one failed."""

    name: str
    steps: tuple[StepRecord, ...] = ()
    error: str | None = None
    config: str | None = None
    """The config file."""
    matrix: Mapping[str, str] = field(default_factory=dict)
    """The matrix entry that the model belongs to, as the label of each variable's value."""
    exit_code: int = field(default=0, repr=False, metadata=_NOT_IN_JSON)
    """The exit code for `error`, or 0 if there is none."""

    @property
    def warnings(self) -> list[str]:
        """The warnings of the steps, each after the step's name."""
        return [f"{step.step} warns: {warning}" for step in self.steps for warning in step.warnings]


@dataclass(frozen=True, kw_only=True)
class PipelineCheck(CheckResult):
    """A check's result, with the config and the matrix entry that it belongs to."""

    name: str
    """The name that `-k` matches."""
    config: str | None = None
    matrix: Mapping[str, str] = field(default_factory=dict)
    cached: bool = False
    command: str | None = None
    """The shell command that repeats the check, if it did not pass."""
    error_code: int = field(default=0, repr=False, metadata=_NOT_IN_JSON)
    """The exit code of the error that ended the check, or 0 if there was none."""
    seconds: float = field(default=0.0, repr=False, compare=False, metadata=_NOT_IN_JSON)
    models: tuple[str, ...] = field(default=(), repr=False, metadata=_NOT_IN_JSON)
    """The names of the models that it checks."""
    has_run: bool = field(default=False, repr=False, metadata=_NOT_IN_JSON)
    """For a check without a reference, whether the candidate was run and not only built."""


@dataclass(frozen=True, kw_only=True)
class RunResult:
    """The models and the checks of a run. It is truthy only if everything passed."""

    models: tuple[ModelResult, ...] = ()
    checks: tuple[CheckResult, ...] = ()

    @property
    def verdict(self) -> Verdict:
        """The worst verdict of any model or check."""
        return worst([*(verdict_of(m.exit_code) for m in self.models), *(check.verdict for check in self.checks)])

    @property
    def exit_code(self) -> int:
        """The exit code of the command line. Bad input takes precedence over every verdict."""
        codes = [model.exit_code for model in self.models]
        codes += (as_pipeline_check(check).error_code for check in self.checks)
        return InputError.exit_code if InputError.exit_code in codes else self.verdict.exit_code

    def __bool__(self) -> bool:
        return self.verdict is Verdict.PASS


def as_pipeline_check(check: CheckResult) -> PipelineCheck:
    """Convert a plain `CheckResult` to a `PipelineCheck`. A `PipelineCheck` is returned unchanged."""
    if isinstance(check, PipelineCheck):
        return check
    return PipelineCheck(**vars(check), name=check_title(check.candidate, check.reference))


def with_matrix_label(text: str, matrix: Mapping[str, str]) -> str:
    """Append a matrix entry's labels to a name or message, as in `name [runner=openvino]`."""
    return f"{text} [{', '.join(f'{name}={label}' for name, label in matrix.items())}]" if matrix else text


def with_cache_label(text: str, is_cached: bool) -> str:
    return f"{text} (cached)" if is_cached else text
