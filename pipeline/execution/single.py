"""Running one chain or one config in this process, without the cache."""

from __future__ import annotations

import logging

from onnxchain.errors import OnnxchainError
from onnxchain.loaders.evaluation import Evaluation, StepLog
from onnxchain.pipeline.config.chains import Config, Model
from onnxchain.pipeline.reports.report import ModelResult, Report

_log = logging.getLogger(__name__)


def run_chain(name: str, model: Model) -> Report:
    """Run one chain by itself. Its error, if it fails, is in the report."""
    log: StepLog = {}
    failure = None
    try:
        Evaluation([model.chain], log).result(model.chain)
    except OnnxchainError as error:
        _log.debug("The chain failed", exc_info=error)
        failure = error
    result = ModelResult(name=name, steps=model.records(log), error=str(failure) if failure else None)
    return Report(models=(result,), _error_codes=(failure.exit_code,) if failure else ())


def run_config(config: Config, locate: bool = False) -> Report:
    from onnxchain.pipeline.execution.run import Execution, Executor, KnownNames
    from onnxchain.pipeline.execution.workspace import Workspace  # a chain alone needs no comparator

    return Execution(Executor(Workspace()), KnownNames([config]), locate=locate).report([config])
