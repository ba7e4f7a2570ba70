"""The outcome of a run, and its JSON form."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from onnxchain.comparators.metrics.tolerance import PRESETS, Tolerance
from onnxchain.comparators.results import CheckResult, Verdict, verdict_of, worst
from onnxchain.loaders.base import FilePath
from onnxchain.loaders.evaluation import StepRecord
from onnxchain.loaders.graph.weights.atomic_write import write_file

FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class ModelResult:
    """What became of one model of a pipeline."""

    name: str
    steps: tuple[StepRecord, ...] = ()
    error: str | None = None
    config: str | None = None
    """The config file."""
    matrix: Mapping[str, str] = field(default_factory=dict)
    """Which entry of its matrix this belongs to."""


@dataclass(frozen=True, kw_only=True)
class PipelineCheck(CheckResult):
    """A check's result, with its place in a pipeline."""

    name: str
    """What `-k` selects it by."""
    config: str | None = None
    matrix: Mapping[str, str] = field(default_factory=dict)
    cached: bool = False
    command: str | None = None
    """What repeats it, if it did not pass."""
    _seconds: float = field(default=0.0, repr=False, compare=False)
    _models: tuple[str, ...] = field(default=(), repr=False)
    """The names of those that it judges."""


@dataclass(frozen=True, kw_only=True)
class Report:
    """The outcome of a pipeline. It is true only if everything passed."""

    models: tuple[ModelResult, ...] = ()
    checks: tuple[CheckResult, ...] = ()
    _error_codes: tuple[int, ...] = field(default=(), repr=False)

    @property
    def verdict(self) -> Verdict:
        """The worst of all."""
        return worst([*map(verdict_of, self._error_codes), *(check.verdict for check in self.checks)])

    @property
    def exit_code(self) -> int:
        """What the command line ends with. Bad input comes before all else."""
        return 2 if 2 in self._error_codes else self.verdict.exit_code

    def __bool__(self) -> bool:
        return self.verdict is Verdict.PASS

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON holds it."""
        return {"format": FORMAT, "verdict": self.verdict.value, **_jsonable(self)}

    def save_json(self, path: FilePath) -> None:
        write_json(Path(path), self.to_dict())

    def save_junit(self, path: FilePath) -> None:
        """JUnit XML, with one test for each check."""
        from onnxchain.pipeline.reports.junit import render

        _write_text(path, render(self))

    def save_markdown(self, path: FilePath) -> None:
        """A summary for a CI job."""
        from onnxchain.pipeline.reports.markdown import render

        _write_text(path, render(self))

    def save_html(self, path: FilePath) -> None:
        """One page that needs no other file."""
        from onnxchain.pipeline.reports.html import render

        _write_text(path, render(self))


def title(candidate: object, reference: object) -> str:
    return f"{candidate} against {reference}" if reference else f"building {candidate}"


def placed(check: CheckResult) -> PipelineCheck:
    """Any result as that of a pipeline."""
    if isinstance(check, PipelineCheck):
        return check
    return PipelineCheck(**vars(check), name=title(check.candidate, check.reference))


def labelled(text: str, matrix: Mapping[str, str]) -> str:
    """A name or message, with the entry of a matrix that it belongs to."""
    return f"{text} [{', '.join(f'{name}={label}' for name, label in matrix.items())}]" if matrix else text


def combine(reports: Iterable[Report]) -> Report:
    reports = list(reports)
    return Report(
        models=tuple(model for report in reports for model in report.models),
        checks=tuple(check for report in reports for check in report.checks),
        _error_codes=tuple(code for report in reports for code in report._error_codes),
    )


def write_json(path: Path, content: object) -> None:
    _write_text(path, json.dumps(_jsonable(content), indent=2, allow_nan=False) + "\n")


def _write_text(path: FilePath, text: str) -> None:
    target, data = Path(path).expanduser(), text.encode(errors="backslashreplace")
    if target.is_char_device() or target.is_fifo() or target.parent in (Path("/dev"), Path("/dev/fd")):
        with open(target, "ab") as stream:  # such as /dev/stdout, which must not be replaced
            stream.write(data)
    else:
        write_file(target, [data])


def _jsonable(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        names = (field.name for field in dataclasses.fields(value) if not field.name.startswith("_"))
        plain = {name: _jsonable(getattr(value, name)) for name in names}
        if isinstance(value, Tolerance):
            plain["preset"] = str(value) if value in PRESETS.values() else None
        return plain
    if isinstance(value, Mapping):
        return {key: _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None  # JSON has no infinity
    return value.value if isinstance(value, Verdict) else value
