"""Running one chain or one config in this process, without the cache."""

from __future__ import annotations

from onnxchain.loaders.evaluation import Evaluation, StepRecord
from onnxchain.pipeline.config import Config, Model
from onnxchain.pipeline.report import ModelResult, Report


def run_chain(name: str, model: Model) -> Report:
    """Run one chain by itself, and raise if it fails."""
    records: dict[int, StepRecord] = {}
    Evaluation([model.chain], lambda step, record: records.update({id(step): record})).result(model.chain)
    return Report(models=(ModelResult(name=name, steps=tuple(records[id(step)] for step in model.steps)),))


def run_config(config: Config, locate: bool = False) -> Report:
    from onnxchain.pipeline.bench import Bench  # a chain alone needs no comparator
    from onnxchain.pipeline.execution import Execution, Executor, KnownNames

    return Execution(Executor(Bench()), KnownNames([config]), locate=locate).report([config])
