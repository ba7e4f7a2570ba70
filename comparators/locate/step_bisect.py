"""Bisect a chain to find the step after which a check first fails."""

from __future__ import annotations

import dataclasses
import logging
from typing import Any

from onnxchain.comparators.compare import compare_sides
from onnxchain.comparators.locate.failing_case import FailingCase
from onnxchain.comparators.verdict import Verdict
from onnxchain.comparators.verify import Verify
from onnxchain.errors import OnnxchainError
from onnxchain.loaders.base import Loader
from onnxchain.loaders.check_model import CheckModel
from onnxchain.loaders.evaluation import Evaluation, has_own_call_impl
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.onnx_from_path import OnnxFromPath
from onnxchain.loaders.save_onnx import SaveOnnx

_log = logging.getLogger(__name__)
_READ_ONLY_STEPS = (CheckModel, SaveOnnx, Verify)


def breaking_step(case: FailingCase, chain: object) -> str | None:
    """Return the name of the step that breaks the model, or several joined by "or" if they cannot be told apart.

    The chain is replayed without the steps that only save or check. Return None if the chain's source already fails, or
    if a replay might repeat unknown side effects.
    """
    steps: list[Any] = []
    while isinstance(chain, Loader) and _can_replay(chain):
        if not isinstance(chain, _READ_ONLY_STEPS):
            steps.insert(0, chain)
        chain = getattr(chain, "model")  # noqa: B009
    if not steps or (callable(chain) and not isinstance(chain, OnnxFromPath)):
        return None
    graphs = [Evaluation([chain]).graph(chain)]
    if _fails(case, graphs[0]) is not False:
        return None
    for step in steps[:-1]:
        again = dataclasses.replace(step, model=graphs[-1])
        graphs.append(Evaluation([again]).graph(again))
    good, bad = 0, len(steps)
    unknown = list(range(1, len(steps)))
    while unknown:
        middle = unknown.pop(len(unknown) // 2)
        _log.info("Checking the model as %s left it", type(steps[middle - 1]).__name__)
        if (fails := _fails(case, graphs[middle])) is not None:
            good, bad = (good, middle) if fails else (middle, bad)
            unknown = [number for number in unknown if good < number < bad]
    return " or ".join(type(step).__name__ for step in steps[good:bad])


def _can_replay(step: Loader[Any]) -> bool:
    is_plain = dataclasses.is_dataclass(step) and hasattr(step, "model") and not has_own_call_impl(step)
    return is_plain and step.continues_model and (isinstance(step, Verify) or len(step.sources()) == 1)


def _fails(case: FailingCase, graph: Graph) -> bool | None:
    """Return whether a model fails the case, or None if it cannot be compared, as when it still has mark nodes."""
    try:
        result = compare_sides(case.reference, dataclasses.replace(case.candidate, graph=graph), case.criteria)
    except OnnxchainError:
        return None
    judged = [result.outputs[name] for name in case.expected if name in result.outputs]
    return any(output.verdict is Verdict.MISMATCH for output in judged) if judged else None
