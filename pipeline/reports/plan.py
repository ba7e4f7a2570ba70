"""The result of `run --plan`, and how it is printed."""

from __future__ import annotations

from dataclasses import dataclass

from onnxchain.pipeline.reports.json import FORMAT
from onnxchain.pipeline.reports.results import with_cache_label
from onnxchain.pipeline.reports.terminal import print_line, print_problem


@dataclass(frozen=True)
class PlannedStep:
    step: str
    cached: bool


@dataclass(frozen=True)
class PlannedModel:
    name: str
    origin: str | None
    steps: tuple[PlannedStep, ...]


@dataclass(frozen=True)
class PlannedCheck:
    name: str
    cached: bool
    never_cached: str | None = None
    """The reason why this check can never be cached, if there is one."""


@dataclass(frozen=True)
class Plan:
    """The steps and checks that a run would need, and which of them are cached."""

    models: list[PlannedModel]
    checks: list[PlannedCheck]
    problems: list[str]
    """An error message for each source that is not a usable model."""
    format: int = FORMAT


def show_plan(plan: Plan) -> None:
    print_line("models", bold=True)
    for model in plan.models:
        parts = filter(None, [model.origin, *(with_cache_label(step.step, step.cached) for step in model.steps)])
        print_line(f"  {model.name}: {' → '.join(parts)}")
    if plan.checks:
        print_line("checks", bold=True)
        for check in plan.checks:
            why = f" (runs each time: {check.never_cached})" if check.never_cached else ""
            print_line(f"  {with_cache_label(check.name, check.cached)}{why}")
        print_line(f"{sum(not check.cached for check in plan.checks)} of {len(plan.checks)} checks would run")
    for problem in plan.problems:
        print_problem("error", problem)
