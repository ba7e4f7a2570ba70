"""The builds and checks of a config as units of work, so that a command can go on after one of them has crashed."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import Any

from onnxchain.errors import OnnxchainError
from onnxchain.pipeline import crashes
from onnxchain.pipeline.config.binder import adapter
from onnxchain.pipeline.config.chains import Config
from onnxchain.pipeline.config.checks import Check
from onnxchain.pipeline.config.saved_files import saves
from onnxchain.pipeline.execution.workspace import BuildResult, CheckOutcome, failed


def guarded_build(
    config: Config, build: Callable[[], Mapping[str, BuildResult[Any]]]
) -> Mapping[str, BuildResult[Any]]:
    try:
        with crashes.unit(_name(config, "models")):
            return build()
    except crashes.CrashError as error:
        return dict.fromkeys(config.models, BuildResult[Any](error=str(error), exit_code=error.exit_code))


def guarded_check(config: Config, check: Check, run: Callable[[], CheckOutcome]) -> CheckOutcome:
    """Run a check, unless it has already finished or crashed before the command was restarted."""
    name = _name(config, f"check {check.name}")
    if (earlier := crashes.recall(name)) is not None:
        outcomes: list[CheckOutcome] = adapter(list[CheckOutcome]).validate_python([earlier])
        return outcomes[0]
    try:
        with crashes.unit(name):
            outcome = run()
    except crashes.CrashError as error:
        return failed(check, str(error), error.exit_code)
    if config.path and crashes.is_supervised():  # a lone comparison has nothing after it that could crash
        crashes.remember(name, asdict(outcome))
    return outcome


def require_unchanged(config: Config) -> None:
    """Raise if the config has saved over one of its sources before a restart. It would change that model twice."""
    saved = dict(saves(config))
    for path in (path for _, loader in config.sources if (path := os.path.realpath(loader.path)) in saved):
        if os.path.exists(path):
            name, written = _name(config, f"source {path}"), os.stat(path).st_mtime_ns
            if crashes.recall(name) not in (None, written):
                raise OnnxchainError(f"a backend crashed after {path} was saved over, so the original model is gone.")
            crashes.remember(name, written)


def _name(config: Config, what: str) -> str:
    return repr([config.path, dict(config.matrix), what])
