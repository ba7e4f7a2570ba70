"""Metrics on the texts that two models give."""

from __future__ import annotations

import math
import re

from onnxchain.comparators.metrics.metric import Observation, Output
from onnxchain.comparators.metrics.task_metric import TaskMetric
from onnxchain.errors import import_extra

_SAMPLING_SIGMAS = 2.33


class _OfText(TaskMetric):
    needs = "the scores of a decoder or of a CTC head"

    def fits(self, output: Output) -> bool:
        return output.has_rows and output.is_tensor and output.value.ndim in (2, 3)

    def suited(self, outputs: list[Output]) -> list[Output]:
        return ([output for output in outputs if "logit" in output.name.lower()] or outputs)[:1]

    def after_the_prompt(self) -> None:
        return None


class SameText(_OfText):
    key, label = "same_text", "share of equal texts"
    is_minimum = True

    def update(self, observation: Observation) -> None:
        self.total += sum(expected == actual for expected, actual in observation.texts)
        self.count += len(observation.texts)

    def basis(self) -> str:
        return f"{self.total:,.0f} of {self.count:,}"


class WordErrorRate(_OfText):
    """The edits that turn all texts of the reference into the candidate's, as a share of their length."""

    key, label = "wer", "word error rate"
    unit = "words"

    def update(self, observation: Observation) -> None:
        for expected, actual in (map(_plain, pair) for pair in observation.texts):
            length = len(expected.split() if self.unit == "words" else expected)
            self.count += length or 1
            if expected != actual and expected:
                edits = getattr(import_extra("jiwer", "text"), f"process_{self.unit}")(expected, actual)
                self.total += edits.substitutions + edits.deletions + edits.insertions
            elif expected != actual:
                self.total += len(actual.split() if self.unit == "words" else actual)

    def basis(self) -> str:
        return f"{self.total:,.0f} in {self.count:,} {self.unit}"

    def chance(self) -> float:
        return _SAMPLING_SIGMAS * math.sqrt(self.total) / self.count


class CharacterErrorRate(WordErrorRate):
    key, label = "cer", "character error rate"
    unit = "characters"


def _plain(text: str) -> str:
    """Leave out case and punctuation, unless a text is nothing else."""
    return " ".join(re.sub(r"[^\w\s]", "", text.casefold()).split() or text.split())
