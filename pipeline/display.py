"""Reports and plans as text."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

from onnxchain.comparators.results import CheckResult, OutputResult, Verdict
from onnxchain.loaders.evaluation import StepRecord
from onnxchain.pipeline.config import Config
from onnxchain.pipeline.report import ModelResult, Report
from onnxchain.pipeline.terminal import complain, file_size, say, say_verdict, table

_MOST_OUTPUTS = 30


def show_report(report: Report) -> None:
    for model in report.models:
        show_model(model)
    for check in report.checks:
        show_check(check)
    counts = Counter(check.verdict.value for check in report.checks)
    failed_models = sum(model.error is not None for model in report.models)
    summary = [f"{count} {verdict}" for verdict, count in counts.items()]
    if failed_models:
        summary.append(f"{failed_models} of {len(report.models)} models failed")
    if len(report.checks) != 1 or failed_models:
        say_verdict(report.verdict, ", ".join(summary) or "the models were made; the config has no checks")


def show_model(model: ModelResult) -> None:
    if model.steps:
        say(model.name, bold=True)
        show_steps(model.steps)
        say()
    if model.error:
        complain("error", f"model {model.name!r}: {model.error}")


def show_steps(steps: Sequence[StepRecord]) -> None:
    rows = [
        (s.step, _change(s, "nodes", "{:,}".format), _change(s, "bytes", file_size), f"{s.seconds:.2f} s")
        for s in steps
    ]
    table(("step", "nodes", "size", "time"), rows, right=(1, 2, 3))
    for step in steps:
        for note in step.notes:
            say(f"  {step.step} {note}")


def _change(step: StepRecord, figure: str, spell: Callable[[Any], str]) -> str:
    return " → ".join(dict.fromkeys(spell(getattr(size, figure)) for size in (step.before, step.after) if size))


def show_check(check: CheckResult) -> None:
    title = _title(check.candidate, check.reference)
    if check.verdict is Verdict.ERROR:
        complain("error", f"{title}: {check.reason}")
        return
    say(title, bold=True)
    if check.feeds:
        say(f"  {_feeds(check)}")
    if len(set(check.versions.values())) > (1 if check.reference else 0):
        say(f"  {' against '.join(reversed(list(check.versions.values())))}")
    # Of very many outputs, those that failed matter most.
    ranked = sorted(check.outputs, key=lambda name: check.outputs[name].verdict is Verdict.PASS)
    shown = set(ranked[:_MOST_OUTPUTS])
    rows = [_row(name, output) for name, output in check.outputs.items() if name in shown]
    if rows:
        table(("output", "rel. L2", "worst row", "max abs", "cosine", "tolerance", "verdict"), rows, right=(1, 2, 3, 4))
    if len(ranked) > len(shown):
        say(f"  and {len(ranked) - len(shown)} more outputs, which --json lists")
    for name in ranked[:_MOST_OUTPUTS]:
        output = check.outputs[name]
        if output.verdict is Verdict.MISMATCH and (line := f"output {name!r}: {output.reason}") != check.reason:
            say(f"  {line}")
        for warning in output.warnings:
            say(f"  warning: output {name!r}: {warning}", fg="yellow")
    if timing := check.latency:
        say(
            f"  time: {timing.ratio:.3g} times the reference's ({timing.low:.3g} to {timing.high:.3g}; "
            f"{timing.candidate_seconds * 1e3:.3g} ms against {timing.reference_seconds * 1e3:.3g} ms), "
            f"limit {timing.limit:g}"
        )
    if check.golden_updated:
        say("  the golden was updated")
    for warning in check.warnings:
        say(f"  warning: {warning}", fg="yellow")
    say_verdict(
        check.verdict, check.reason or ("all outputs agree" if check.reference else "it builds; it was not run")
    )
    say()


def _title(candidate: object, reference: object) -> str:
    return f"{candidate} against {reference}" if reference else f"building {candidate}"


def _feeds(check: CheckResult) -> str:
    count = f"{len(check.feeds)} feed{'' if len(check.feeds) == 1 else 's'}, seed {check.seed}"
    for name in check.feeds[0] if check.feeds else ():
        shapes = list(dict.fromkeys(str(list(feed.get(name, ()))) for feed in check.feeds))
        return f"{count}; {name} {', '.join(shapes[:6])}{', …' if len(shapes) > 6 else ''}"
    return count


def _row(name: str, output: OutputResult) -> tuple[str, ...]:
    errors = ("" if e is None else f"{e:.1e}" if e else "0" for e in (output.rel_l2, output.worst_row, output.max_abs))
    cosine = "" if output.cosine is None else f"{output.cosine:.6f}"
    tolerance = output.tolerance
    limit = f" ({tolerance.rel_l2:g})" if tolerance and "rel_l2" not in str(tolerance) and tolerance.rel_l2 else ""
    return (name, *errors, cosine, f"{tolerance or 'exact'}{limit}", output.verdict.value)


def show_plan(config: Config) -> None:
    say("models", bold=True)
    for name, model in config.models.items():
        parts = filter(None, [model.origin, *(type(step).__name__ for step in model.steps)])
        say(f"  {name}: {' → '.join(parts)}")
    if config.checks:
        say("checks", bold=True)
    for check in config.checks:
        say(f"  {_title(check.candidate, check.reference)}")
