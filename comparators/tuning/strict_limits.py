"""The tolerance that `Optimize` holds if it is given none."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnxchain.comparators.criteria import Criteria
from onnxchain.comparators.reference.baseline import Baseline
from onnxchain.loaders.graph import Graph, dtypes
from onnxchain.name_patterns import by_name, matching
from onnxchain.runners.inputs.spec import given_roles
from onnxchain.runners.roles.outputs import output_roles
from onnxchain.runners.roles.role import CLASS_SCORES

_BY_ROLE = {
    "classes": {"top1": 0.95, "kl": 0.02},
    "probabilities": {"top1": 0.95, "overlap": 0.95},
    "independent_scores": {"overlap": 0.95},
    "embeddings": {"mean_cosine": 0.998},
    "head": {"matched": 0.95},
}
_FLOATS, _OTHERS, _SPEECH = {"rel_l2": 0.02}, {"agree": 0.99}, {"wer": 0.03}


def strict_tolerance(graph: Graph, baseline: Baseline, criteria: Criteria) -> dict[str, Any]:
    """Return the limits for each judged output, by its role, as a config writes them."""
    samples = baseline.first_runs()
    names = [name for name in samples[0].outputs if name not in baseline.cache_outputs]
    given = by_name(given_roles(criteria.inputs), [*samples[0].outputs, *samples[0].feed], "unknown name {} of a role.")
    names = [name for pattern in criteria.outputs for name in matching(pattern, names)] or names
    roles = output_roles(graph, {name: [sample.outputs[name] for sample in samples] for name in names}, given)
    limits: dict[str, Any] = {}
    for name in names:
        role, value = roles.get(name), samples[0].outputs[name]
        if role and role.is_certain and role.kind in _BY_ROLE:
            is_speech = criteria.inputs.audio and criteria.inputs.generate and role.kind in CLASS_SCORES
            limits[name] = _BY_ROLE[role.kind] | (_SPEECH if is_speech else {})
        elif isinstance(value, np.ndarray) and not dtypes.is_float(value.dtype):
            limits[name] = dict(_OTHERS)
        else:
            limits[name] = dict(_FLOATS)
    return limits
