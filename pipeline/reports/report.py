"""The outcome of a run, and its JSON form."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxchain.loaders.base import FilePath
from onnxchain.pipeline.reports.files import write_text
from onnxchain.pipeline.reports.json import FORMAT, to_jsonable, write_json
from onnxchain.pipeline.reports.results import RunResult


@dataclass(frozen=True, kw_only=True)
class Report(RunResult):
    """The outcome of a pipeline, which can be saved in several formats. It is true only if everything passed."""

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON holds it."""
        return {"format": FORMAT, "verdict": self.verdict.value, **to_jsonable(self)}

    def save_json(self, path: FilePath) -> None:
        write_json(Path(path), self.to_dict())

    def save_junit(self, path: FilePath) -> None:
        """JUnit XML, with one test for each check."""
        from onnxchain.pipeline.reports.junit import render

        write_text(path, render(self))

    def save_markdown(self, path: FilePath) -> None:
        """A summary for a CI job."""
        from onnxchain.pipeline.reports.markdown import render

        write_text(path, render(self))

    def save_html(self, path: FilePath) -> None:
        """One page that needs no other file."""
        from onnxchain.pipeline.reports.html import render

        write_text(path, render(self))
