"""The sides that a command line names."""

from __future__ import annotations

from typing import Any

from onnxchain.comparators.compare import Criteria
from onnxchain.loaders.evaluation import Evaluation
from onnxchain.pipeline.config.command_line import compare_config
from onnxchain.pipeline.execution.workspace import open_source
from onnxchain.runners.side import Side


def read_sides(reference: str, candidate: str, **options: Any) -> tuple[Side, Side, Criteria]:
    """Each side is PATH or PATH@RUNNER, and the options are those of `compare`."""
    config = compare_config(reference, candidate, **options)
    (check,) = config.checks
    chains = [config.models[target.model].chain for target in check.targets]
    evaluation, sides = Evaluation(chains), []
    for target, chain in zip(check.targets, chains, strict=True):
        sides.append(Side(str(target), open_source(evaluation, chain, target.model), target.backend))
    return sides[0], sides[1], check.criteria
