"""Carrying out one check of a config, on models that are made."""

from __future__ import annotations

from collections.abc import Sequence, Set
from dataclasses import replace
from typing import Any

from onnxchain.comparators.baseline import record
from onnxchain.comparators.build_check import check_builds
from onnxchain.comparators.compare import Criteria, Recorder, check
from onnxchain.comparators.goldens import check_golden
from onnxchain.comparators.results import CheckResult, Verdict
from onnxchain.loaders.graph.graph import Graph
from onnxchain.pipeline.config.checks import Check, Stored
from onnxchain.runners.inputs.feeds import model_inputs
from onnxchain.runners.inputs.sizes import dimension_names
from onnxchain.runners.side import Side

_HINTS = ("dims", "shapes", "ranges")


def run_check(one: Check, graphs: Sequence[Graph], chain: Any, recorder: Recorder) -> CheckResult:
    """`graphs` are those of the check's targets, and `chain` is the candidate's."""
    sides = [Side(str(target), graph, target.backend) for target, graph in zip(one.targets, graphs, strict=True)]
    if one.reference is None:
        return check_builds(sides[0], one.criteria.inputs)
    if isinstance(one.reference, Stored):
        return check_golden(one.reference.name, one.reference.path, sides[0], one.criteria, one.records)
    return check_and_locate(sides, one.criteria, chain, one.locate, recorder)


def check_and_locate(
    sides: Sequence[Side], criteria: Criteria, chain: Any, locate: bool, recorder: Recorder = record
) -> CheckResult:
    result = check(sides[0], sides[1], criteria, recorder)
    if not locate or result.verdict is not Verdict.MISMATCH:
        return result
    from onnxchain.comparators.locate.locate import with_culprit  # a pass never pays for this import

    return with_culprit(sides[0], sides[1], criteria, result, chain=chain)


def input_names(graph: Graph) -> frozenset[str]:
    """The names of the inputs and of their dimensions."""
    inputs = model_inputs(graph)
    return frozenset({*inputs, *dimension_names(spec.shape for spec in inputs.values())})


def hinted_names(one: Check) -> set[str]:
    """The inputs and dimensions that the config's `inputs` speak of, if the check goes by those."""
    return {name for key in _HINTS for name in getattr(one.criteria.inputs, key) if one.shares_inputs}


def without_hints(one: Check, foreign: Set[str]) -> Check:
    """The config's inputs serve all its models, so what they say of another model is left out."""
    inputs = one.criteria.inputs
    kept: dict[str, Any] = {
        key: {name: hint for name, hint in getattr(inputs, key).items() if name not in foreign} for key in _HINTS
    }
    return replace(one, criteria=replace(one.criteria, inputs=replace(inputs, **kept)))
