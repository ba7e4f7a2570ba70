"""Formatting reports as text. The HTML template, `page.html`, also calls some of these functions by name."""

from __future__ import annotations

import io
import re
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import redirect_stderr, redirect_stdout
from typing import Any

import click

from onnxchain.comparators.metrics.output_result import OutputResult, task_figures
from onnxchain.comparators.metrics.registry import label_of
from onnxchain.comparators.results import CheckResult, WorstSample, describe_figures, describe_roles
from onnxchain.comparators.verdict import Verdict
from onnxchain.errors import first_few, listed
from onnxchain.loaders.evaluation import StepRecord
from onnxchain.pipeline.byte_sizes import file_size
from onnxchain.pipeline.reports import candidates
from onnxchain.pipeline.reports.culprit_text import show_culprit, show_ranking
from onnxchain.pipeline.reports.results import (
    ModelResult,
    PipelineCheck,
    RunResult,
    as_pipeline_check,
    with_cache_label,
    with_matrix_label,
)
from onnxchain.pipeline.reports.terminal import print_line, print_problem, print_verdict, table

_MAX_TEXTS, _EXCERPT = 5, 160
_MAX_OUTPUTS = 30  # about a screen, and --json lists the rest
_MAX_CHECKS = 8  # with more, the passes in full would bury the failures
_LEAST_FAMILY = 6  # fewer numbered outputs are easier to read one by one
STEP_HEADERS = ("step", "nodes", "size", "time")
OUTPUT_HEADERS = ("output", "rel. L2", "worst row", "max abs", "cosine", "tolerance", "verdict")


def show_report(report: RunResult) -> None:
    """Print a report. For a large suite, print only the failures in full, followed by one line for each check."""
    checks = list(map(as_pipeline_check, report.checks))
    is_large = len(checks) > _MAX_CHECKS
    shown_failures = set()
    for model in report.models:
        failure = with_matrix_label(model.error or "", model.matrix)
        if (model.error and failure not in shown_failures) or (not model.error and (model.warnings or not is_large)):
            show_model(model)
        shown_failures.add(failure)  # models derived from a failed model repeat its error
    for check in checks:
        if not (check and is_large):
            show_check(check)
    if is_large or any(check.matrix for check in checks):
        rows = [(c.name, deciding_figure(c), _remarks(c), c.verdict.value) for c in checks]
        table(("check", "error", "", "verdict"), rows, right=(1,))
    for title, tried in () if is_large else candidates.rivals(report):
        print_line(title, bold=True)
        candidates.show_rows(tried)
    if len(checks) != 1 or any(model.error for model in report.models):
        print_verdict(report.verdict, summary(report))


def _remarks(check: PipelineCheck) -> str:
    warns = bool(check.warnings or any(output.warnings for output in check.outputs.values()))
    remarks = {"cached": check.cached, "golden updated": check.golden_updated, "warns": warns}
    return ", ".join(remark for remark, applies in remarks.items() if applies)


def show_model(model: ModelResult) -> None:
    if model.steps:
        print_line(with_matrix_label(model.name, model.matrix), bold=True)
        show_steps(model.steps)
        print_line()
    if model.error:
        print_problem("error", f"{with_matrix_label(f'model {model.name!r}', model.matrix)}: {model.error}")


def show_steps(steps: Sequence[StepRecord]) -> None:
    """Print a table of the steps that ran, followed by their notes."""
    table(STEP_HEADERS, map(step_row, steps), right=(1, 2, 3))
    for step in steps:
        for note in step.notes:
            if note in step.warnings:
                print_line(f"  {step.step} warns: {note}", fg="yellow")
            else:
                print_line(f"  {step.step} {note}")
    for step in (step for step in steps if step.tried):
        print_line()
        candidates.show_rows(step.tried)


def step_row(step: StepRecord) -> tuple[str, ...]:
    """Return the cells of a step's table row, in the order of `STEP_HEADERS`."""
    time = "cached" if step.cached else f"{step.seconds:.2f} s"
    return step.step, _change(step, "nodes", "{:,}".format), _change(step, "bytes", file_size), time


def _change(step: StepRecord, measure: str, format_value: Callable[[Any], str]) -> str:
    return " → ".join(dict.fromkeys(format_value(getattr(size, measure)) for size in (step.before, step.after) if size))


def show_check(result: CheckResult) -> None:
    """Print one check in full: its feeds, output errors, warnings, culprit and verdict."""
    check = as_pipeline_check(result)
    title = with_cache_label(check.name, check.cached)
    if check.verdict is Verdict.ERROR:
        print_problem("error", f"{title}: {check.reason}")
        return
    print_line(title, bold=True)
    if check.feeds:
        print_line(f"  {describe_feeds(check)}")
    if len(set(check.versions.values())) > (1 if check.reference else 0):
        print_line(f"  {' against '.join(reversed(list(check.versions.values())))}")
    shown, left_out = shown_outputs(check)
    if shown:
        table(OUTPUT_HEADERS, [(label, *output_row(check, name)[1:]) for name, label in shown.items()], (1, 2, 3, 4))
    if left_out:
        print_line(f"  and {left_out} more outputs, which --json lists")
    for line in findings(check):
        print_line(f"  {line}")
    for name in shown:
        output = check.outputs[name]
        line = f"output {name!r}: {output.reason}"
        if output.verdict is Verdict.MISMATCH and not (check.reason or "").startswith(line):
            print_line(f"  {line}")
        for warning in output.warnings:
            print_line(f"  warning: output {name!r}: {warning}", fg="yellow")
    if timing := check.latency:
        print_line(
            f"  time: {timing.ratio:.3g} times the reference's ({timing.low:.3g} to {timing.high:.3g}; "
            f"{timing.candidate_seconds * 1e3:.3g} ms against {timing.reference_seconds * 1e3:.3g} ms), "
            f"limit {timing.limit:g}"
        )
    if check.golden_updated:
        print_line("  the golden was updated")
    for warning in check.warnings:
        print_line(f"  warning: {warning}", fg="yellow")
    if check.culprit:
        show_culprit(check.culprit)
    if check.ranking:
        show_ranking(check.ranking)
    agreed = "the judged outputs agree" if check.not_judged else "all outputs agree"
    alone = "it runs" if check.has_run else "it builds; it was not run"
    print_verdict(check.verdict, check.reason or (agreed if check.reference else alone))
    if check.command:
        print_line(f"  to repeat it: {check.command}")
    print_line()


def shown_outputs(check: CheckResult, most: int = _MAX_OUTPUTS) -> tuple[dict[str, str], int]:
    """Return the outputs that get a row, each with its label, and the number of outputs that no row covers.

    Many passing outputs that differ only in a number, such as `present.0.key`, share the row of their worst. If there
    are still too many rows, those that failed are preferred.
    """
    families: dict[str, list[str]] = {}
    for name, output in check.outputs.items():
        if output.verdict is Verdict.PASS and not output.warnings:
            families.setdefault(re.sub(r"\d+", "*", name), []).append(name)
    rows = {name: (output_row(check, name)[0], 1) for name in check.outputs}
    for pattern, names in families.items():
        if len(names) >= _LEAST_FAMILY:
            worst = max(names, key=lambda name: check.outputs[name].rel_l2 or 0)
            rows[worst] = f"{pattern} (worst of {len(names)})", len(names)
            for name in set(names) - {worst}:
                del rows[name]
    kept = set(sorted(rows, key=lambda name: check.outputs[name].verdict is Verdict.PASS)[:most])
    left_out = sum(count for name, (_, count) in rows.items() if name not in kept)
    return {name: label for name, (label, _) in rows.items() if name in kept}, left_out


def describe_feeds(check: CheckResult) -> str:
    """Describe a check's feeds in one line: their number, the seed and the shapes of the first input."""
    count = f"{len(check.feeds)} feed{'' if len(check.feeds) == 1 else 's'}, seed {check.seed}"
    for name in check.feeds[0] if check.feeds else ():
        shapes = list(dict.fromkeys(str(list(feed.get(name, ()))) for feed in check.feeds))
        return f"{count}; {name} {first_few(shapes, 6)}"
    return count


def output_row(check: CheckResult, name: str) -> tuple[str, ...]:
    """Return the cells of an output's table row, in the order of `OUTPUT_HEADERS`."""
    output = check.outputs[name]
    errors = _main_error(output), format_error(output.worst_row), format_error(output.max_abs)
    cosine = "" if output.cosine is None else f"{output.cosine:.6f}"
    tolerance = output.tolerance
    limit = f" ({tolerance.rel_l2:g})" if tolerance and "rel_l2" not in str(tolerance) and tolerance.rel_l2 else ""
    if check.cache and name == list(check.outputs)[-1]:
        return (f"{name} (cache of {len(check.cache)})", *errors, cosine, "by later outputs", output.verdict.value)
    judged_by = tolerance or ("exact" if output.matched is None else "as sets")
    return (name, *errors, cosine, f"{judged_by}{limit}", output.verdict.value)


def findings(check: CheckResult) -> list[str]:
    """Return what a check has found besides its table: task metrics, generated tokens, drift, and what it left out."""
    lines = [*describe_figures(check)[:_MAX_OUTPUTS], *describe_roles(check.roles)[:_MAX_OUTPUTS]]
    if len(check.feeds) > 1 and check.worst_samples and (not check or check.roles):
        lines.append(f"worst samples: {', '.join(map(describe_sample, check.worst_samples))}")
    if (generation := check.generation) and generation.tokens:
        line = f"generated tokens: {generation.same:,} of {generation.tokens:,} are the same"
        if first := generation.first_difference:
            line += (
                f". The first that differs is token {first.token} after the prompt of feed {first.feed}: "
                f"id {first.candidate} for {first.reference}, with a margin of {first.margin:.3g}"
            )
        lines.append(line)
    for text in check.texts[:_MAX_TEXTS]:
        lines += [f"in {text.name}, the reference gives {_excerpt(text.reference, text.candidate)}"]
        lines += [f"and the candidate {_excerpt(text.candidate, text.reference)}"]
    if any(each.rel_l2 for each in check.by_position):
        errors = ", ".join(
            f"{each.first:,} to {each.last:,}: {format_error(each.rel_l2)}" for each in check.by_position
        )
        lines.append(f"rel. L2 by position: {errors}")
    if len(check.drift) > 1 and any(check.drift) and not (check.cache and (check.texts or not check.generation)):
        steps = sorted({round(i * (len(check.drift) - 1) / 4) for i in range(5)})
        errors = ", ".join(f"{step + 1}: {format_error(check.drift[step])}" for step in steps)
        lines.append(f"drift, as rel. L2 by iteration: {errors}")
    if check.not_judged:
        lines.append(f"not judged, since no given limit fits: {listed(check.not_judged, 6)}")
    return lines


def _excerpt(text: str, other: str) -> str:
    """Quote a text, from a little before it departs from another."""
    same = next((i for i, letter in enumerate(text) if letter != other[i : i + 1]), len(text))
    start = max(same - _EXCERPT // 2, 0)
    return repr(("…" if start else "") + text[start : start + _EXCERPT] + ("…" if text[start + _EXCERPT :] else ""))


def describe_sample(sample: WorstSample) -> str:
    return f"{sample.name} ({f'{sample.missed} unmatched' if sample.missed else format_error(sample.error)})"


def check_text(check: CheckResult) -> str:
    """Return what `show_check` prints, without colour."""
    with redirect_stdout(io.StringIO()) as text, redirect_stderr(text):
        show_check(check)
    return click.unstyle(text.getvalue()).strip()


def summary(report: RunResult) -> str:
    """Summarize a report in one line: the number of each verdict, of cache hits and of failed models."""
    counts = Counter(check.verdict.value for check in report.checks)
    parts = [f"{count} {verdict}" for verdict, count in counts.items()]
    if cached := sum(as_pipeline_check(check).cached for check in report.checks):
        parts.append(f"{cached} from the cache")
    if failed := sum(model.error is not None for model in report.models):
        parts.append(f"{failed} of {len(report.models)} models failed")
    return ", ".join(parts) or "the models were made; the config has no checks"


def deciding_figure(check: CheckResult) -> str:
    """Return the one figure that stands for a check: that of the output which failed, or else the largest error."""
    failed = (output for output in check.outputs.values() if output.verdict is check.verdict is not Verdict.PASS)
    if (output := next(failed, None)) is None:
        errors = (output.rel_l2 for output in check.outputs.values() if output.rel_l2 is not None)
        return format_error(max(errors, default=None))
    for key, value in task_figures(output).items():
        if f" is {value:.4g}" in (output.reason or "") and key != "agree":
            return f"{label_of(key)} {value:.4g}"
    if (output.reason or "").startswith("row "):
        return f"worst row {format_error(output.worst_row)}"
    return _main_error(output)


def _main_error(output: OutputResult) -> str:
    """Return the relative L2 error or, for labels, the share that differs."""
    share = output.differing if output.agree is None else 1 - output.agree
    if output.rel_l2 is not None or share is None:
        return format_error(output.rel_l2)
    return f"{100 * share:.3g}% differ"


def format_error(error: float | None) -> str:
    return "" if error is None else f"{error:.1e}" if error else "0"
