"""Rendering a report as JUnit XML."""

from __future__ import annotations

from collections.abc import Sequence
from xml.etree import ElementTree

from onnxchain.comparators.verdict import Verdict
from onnxchain.pipeline.reports.outline import Case, outline
from onnxchain.pipeline.reports.results import RunResult
from onnxchain.pipeline.reports.terminal import printable

# An inconclusive check fails the run, so it must not look skipped.
_TAGS = {Verdict.MISMATCH: "failure", Verdict.INCONCLUSIVE: "failure", Verdict.ERROR: "error"}


def render(report: RunResult) -> str:
    cases = outline(report).cases
    by_config: dict[str, list[Case]] = {}
    for case in cases:
        by_config.setdefault(printable(case.config) or "onnxchain", []).append(case)
    root = ElementTree.Element("testsuites", _totals("onnxchain", cases))
    for config, config_cases in by_config.items():
        suite = ElementTree.SubElement(root, "testsuite", _totals(config, config_cases))
        for case in config_cases:
            attributes = {"classname": config, "name": printable(case.name), "time": f"{case.seconds:.3f}"}
            test = ElementTree.SubElement(suite, "testcase", attributes)
            if case.verdict is Verdict.PASS:
                body = ElementTree.SubElement(test, "system-out")
            else:
                message = printable(case.reason)
                body = ElementTree.SubElement(test, _TAGS[case.verdict], type=case.verdict.value, message=message)
            body.text = case.text
            if case.warnings:
                ElementTree.SubElement(test, "system-err").text = "\n".join(map(printable, case.warnings))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _totals(name: str, cases: Sequence[Case]) -> dict[str, str]:
    tags = [_TAGS.get(case.verdict) for case in cases]
    counts = {"tests": len(tags), "failures": tags.count("failure"), "errors": tags.count("error"), "skipped": 0}
    seconds = sum(case.seconds for case in cases)
    return {"name": name, **{key: str(count) for key, count in counts.items()}, "time": f"{seconds:.3f}"}
