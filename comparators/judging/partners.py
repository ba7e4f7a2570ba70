"""Outputs that hold something for each detection, and so are compared between partners."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxchain.comparators.criteria import Criteria
from onnxchain.comparators.metrics.detections import DetectionMatching, Detections
from onnxchain.comparators.reference.baseline import Outputs, Sample
from onnxchain.errors import InputError, did_you_mean
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.runners.roles.outputs import box_format, output_roles
from onnxchain.runners.roles.role import GIVEN, Role


class DetectionOutputs:
    """Matches the detections of each run, and lines up the outputs that go with them."""

    def __init__(
        self,
        criteria: Criteria,
        settings: Detections,
        samples: Sequence[Sample],
        graph: Graph,
        roles: Mapping[str, Role],
    ) -> None:
        names = list(samples[0].outputs)
        for name in (name for name in settings.outputs if name not in names):
            raise InputError(f"detections names {name!r}, which is not an output to judge.{did_you_mean(name, names)}")
        self.names, self._lead = settings.outputs, settings.output or str(settings.scores)
        self.roles = {settings.output or str(settings.boxes): (role := _role(settings, samples, graph, roles))}
        self.matching = DetectionMatching(settings, role)
        self._is_head, has_limits = bool(settings.output), bool(set(criteria.tolerances) & {"", *self.names})
        self.followers = [
            name for name in names if name not in self.names and all(self._follows(s.outputs, name) for s in samples)
        ]
        """The outputs that are compared between partners."""
        self._first_channel = 0
        if has_limits:
            self.followers += (name for name in self.names if name != settings.labels)
        elif settings.output:
            rows = self.matching.anchors(samples[0].outputs[settings.output])
            self._first_channel = self.matching.first_extra(rows)
            self.followers += self.names if self._first_channel < rows.shape[-1] else []

    def between_partners(self, name: str, expected: Outputs, actual: Outputs) -> tuple[Any, Any]:
        """Return an output's values for the latest run's partners, a row for each. Without such rows, return all."""
        if name not in self.names and not (self._follows(expected, name) and self._follows(actual, name)):
            return expected[name], actual[name]
        ours, theirs = (
            self._rows(outputs, name)[self.matching.partners[:, side]]
            for side, outputs in enumerate((expected, actual))
        )
        return ours, theirs

    def _count(self, outputs: Outputs) -> tuple[int, ...]:
        lead = np.asarray(outputs[self._lead])
        return self.matching.anchors(lead).shape[:-1] if self._is_head else lead.shape

    def _follows(self, outputs: Outputs, name: str) -> bool:
        count = self._count(outputs)
        return isinstance(outputs[name], np.ndarray) and outputs[name].shape[: len(count)] == count

    def _rows(self, outputs: Outputs, name: str) -> Array:
        value, count = np.asarray(outputs[name]), math.prod(self._count(outputs))
        value = (
            self.matching.anchors(value)[..., self._first_channel :] if self._is_head and name in self.names else value
        )
        return value.reshape(count, value.size // count if count else 1)


def _role(settings: Detections, samples: Sequence[Sample], graph: Graph, given: Mapping[str, Role]) -> Role:
    if name := settings.output:
        head = Role("head", GIVEN, settings.layout or (given[name].form if name in given else None))
        return output_roles(graph, {name: [sample.outputs[name] for sample in samples]}, {name: head})[name]
    if (role := given.get(str(settings.boxes))) and role.form:
        return role
    rows = [np.zeros((0, 4))]
    for boxes, scores in (
        (np.asarray(s.outputs[str(settings.boxes)]), np.ravel(s.outputs[str(settings.scores)])) for s in samples
    ):
        if boxes.size == 4 * scores.size:  # the matching reports any other form
            rows.append(boxes.reshape(-1, 4)[scores >= max(settings.min_score, scores.max(initial=0) / 2)])
    return Role("boxes", "the order of the numbers in the best boxes", box_format(np.concatenate(rows).astype(float)))
