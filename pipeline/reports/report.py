"""`Report`, the result of running a pipeline, with methods to save it in each format."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from onnxchain.comparators.verdict import Verdict
from onnxchain.loaders.base import FilePath
from onnxchain.pipeline.reports.files import write_text
from onnxchain.pipeline.reports.json import FORMAT, to_jsonable, write_json
from onnxchain.pipeline.reports.results import PipelineCheck, RunResult


@dataclass(frozen=True, kw_only=True)
class Report(RunResult):
    """The outcome of a pipeline, which can be saved in several formats. It is truthy only if everything passed."""

    def to_dict(self) -> dict[str, Any]:
        """Return the content of the JSON report."""
        return {"format": FORMAT, "verdict": self.verdict.value, **to_jsonable(self)}

    def save_json(self, path: FilePath) -> None:
        write_json(path, self.to_dict())

    def save_junit(self, path: FilePath) -> None:
        """Save the report as JUnit XML, with one test case for each check."""
        from onnxchain.pipeline.reports.junit import render

        write_text(path, render(self))

    def save_markdown(self, path: FilePath) -> None:
        """Save a Markdown summary, such as for a CI job."""
        from onnxchain.pipeline.reports.markdown import render

        write_text(path, render(self))

    def save_html(self, path: FilePath) -> None:
        """Save the report as a self-contained HTML page."""
        from onnxchain.pipeline.reports.html import render

        write_text(path, render(self))


def stopped_report(name: str, reason: str, exit_code: int) -> Report:
    """Return the report of a command that ended without a result: one check, with the verdict `error`."""
    check = PipelineCheck(
        name=name, reference="", candidate="", verdict=Verdict.ERROR, reason=reason, error_code=exit_code
    )
    return Report(checks=(check,))
