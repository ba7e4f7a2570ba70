"""Carrying out one check of a config, on models that are made."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxchain.comparators.building import check_builds
from onnxchain.comparators.checking import Criteria, check
from onnxchain.comparators.goldens import check_golden
from onnxchain.comparators.results import CheckResult
from onnxchain.comparators.sides import Side
from onnxchain.loaders.graph.model import Graph
from onnxchain.pipeline.checks import Check, Stored
from onnxchain.runners.feeds import model_inputs
from onnxchain.runners.sizing import dimension_names


def run_check(one: Check, graphs: Mapping[str, Graph], known_names: set[str], update: bool = False) -> CheckResult:
    """`known_names` are the `input_names` of all the config's models. `update` records the check's golden anew."""
    sides = [Side(str(target), graphs[target.model], target.backend) for target in one.targets]
    criteria = one.criteria
    if one.shares_inputs:
        criteria = _without(criteria, known_names - input_names(sides[0].graph))
    if one.reference is None:
        return check_builds(sides[0], criteria.inputs)
    if isinstance(one.reference, Stored):
        return check_golden(one.reference.name, one.reference.path, sides[0], criteria, update)
    return check(sides[0], sides[1], criteria)


def recorders(checks: Iterable[Check]) -> list[Check]:
    """The first check of each golden. An update records from it, and the later ones are judged by that."""
    first: dict[Path, Check] = {}
    for one in checks:
        if isinstance(one.reference, Stored):
            first.setdefault(one.reference.path.resolve(), one)
    return list(first.values())


def input_names(graph: Graph) -> set[str]:
    """The names of the inputs and of their dimensions."""
    inputs = model_inputs(graph)
    return {*inputs, *dimension_names(spec.shape for spec in inputs.values())}


def _without(criteria: Criteria, foreign: set[str]) -> Criteria:
    """The config's inputs serve all its models, so what they say of another model is left out."""
    kept: dict[str, Any] = {
        key: {name: hint for name, hint in getattr(criteria.inputs, key).items() if name not in foreign}
        for key in ("dims", "shapes", "ranges")
    }
    return replace(criteria, inputs=replace(criteria.inputs, **kept))
