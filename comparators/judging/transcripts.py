"""The tokens and the texts that the two sides of a check give."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from onnxchain.comparators.generation import Generation, PositionError, TextDifference, TokenDifference
from onnxchain.comparators.judging.vocabulary import Decode, ctc_classes
from onnxchain.comparators.reference.baseline import Outputs, Sample
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.runners.inputs.recurrence.decoder import Decoder

_MAX_DIFFERENCES = 20
_FIRST_POSITIONS, _LONG_CONTEXT = 16, 128
_Texts: TypeAlias = list[tuple[str, str]]
GoOn: TypeAlias = Callable[[Array], Iterator[Array]]
"""Yields the tokens that the candidate generates by itself, after the given ones."""


class Transcripts:
    """The base class, for a model that gives no text."""

    def __init__(self) -> None:
        self._differences: list[TextDifference] = []

    def update(self, sample: Sample, actual: Outputs, past: int, go_on: GoOn) -> _Texts:
        """Take in a run, after which the cache holds `past` tokens. Return the texts of the samples that it ends."""
        return []

    def figures(self) -> dict[str, Any]:
        """Return some fields of a `CheckResult`."""
        return {"texts": tuple(self._differences)}

    def _noted(self, sample: Sample, texts: _Texts) -> _Texts:
        name = sample.name or f"feed {sample.number}"
        new = (TextDifference(name=name, reference=a, candidate=b) for a, b in texts if a != b)
        self._differences += itertools.islice(new, _MAX_DIFFERENCES - len(self._differences))
        return texts


class CtcTranscripts(Transcripts):
    """Takes the best class at each step, and drops repeats and blanks."""

    def __init__(self, graphs: Sequence[Graph]) -> None:
        super().__init__()
        self._blank, self._decode = ctc_classes(graphs)

    def update(self, sample: Sample, actual: Outputs, past: int, go_on: GoOn) -> _Texts:
        names = [name for name, value in sample.outputs.items() if np.ndim(value) == 3 and np.size(value)]
        name = next((name for name in names if "logit" in name.lower()), next(iter(names), ""))
        if not name or np.shape(actual.get(name, ())) != sample.outputs[name].shape:
            return []
        expected, chosen = sample.outputs[name].argmax(-1), actual[name].argmax(-1)
        if self._blank is None:  # most steps are blank
            self._blank = int(np.bincount(expected.ravel()).argmax())
        return self._noted(sample, [(self._text(a), self._text(b)) for a, b in zip(expected, chosen, strict=True)])

    def _text(self, classes: Array) -> str:
        return self._decode([each for each, _ in itertools.groupby(classes.tolist()) if each != self._blank])


class DecoderTranscripts(Transcripts):
    """Both sides get the reference's tokens. From the first that it would not choose, the candidate goes on alone."""

    def __init__(self, decoder: Decoder, count: int, decode: Decode | None) -> None:
        """`count` is the most tokens to generate, which may be 0. Without `decode`, there are no texts."""
        super().__init__()
        self._decoder, self._count, self._decode = decoder, count, decode
        self._generation = Generation()
        self._expected: list[Array] = []
        self._own: list[Array] | None = None
        self._squares: dict[int, Array] = defaultdict(lambda: np.zeros(2))
        self._longest = 0

    def update(self, sample: Sample, actual: Outputs, past: int, go_on: GoOn) -> _Texts:
        shared, rules = [name for name in sample.outputs if name in actual], self._decoder.rules
        feed = self._decoder.complete(sample.feed, past) if not sample.step else sample.feed
        expected, scores = (
            self._decoder.next_scores(feed, {n: s[n] for n in shared}) for s in (sample.outputs, actual)
        )
        if expected is None or scores is None or expected.shape != scores.shape:
            return []
        self._note_positions(sample, actual, past)
        if not sample.step:
            self._expected, self._own = [], None
        if sample.step >= self._count or self._has_ended(self._expected):
            return []
        chosen, other = rules.choose(expected, past), rules.choose(scores, past)
        self._count_tokens(sample, expected, chosen, other)
        if self._decode and self._own is None and (chosen != other).any():
            self._own, tokens = [*self._expected, other], go_on(other)
            while not self._has_ended(self._own) and (following := next(tokens, None)) is not None:
                self._own.append(following)
        self._expected.append(chosen)
        if not (self._decode and self._has_ended(self._expected)):
            return []
        texts = (self._texts(tokens, self._decode) for tokens in (self._expected, self._own or self._expected))
        return self._noted(sample, list(zip(*texts, strict=True)))

    def figures(self) -> dict[str, Any]:
        errors = (
            PositionError(first=end // 2 * (end > _FIRST_POSITIONS), last=min(end, self._longest) - 1, rel_l2=error)
            for end, (gap, size) in sorted(self._squares.items())
            if np.isfinite(error := float(np.sqrt(gap / (size or 1))))
        )
        generation = self._generation if self._count else None
        by_position = tuple(errors) if self._longest > _LONG_CONTEXT else ()
        return super().figures() | {"generation": generation, "by_position": by_position}

    def _has_ended(self, tokens: list[Array]) -> bool:
        return len(tokens) >= self._count or bool(tokens and np.isin(tokens, self._decoder.rules.ends).any(0).all())

    def _texts(self, tokens: list[Array], decode: Decode) -> list[str]:
        ends = self._decoder.rules.ends
        return [
            decode([*itertools.takewhile(lambda each: each not in ends, row)]) for row in np.array(tokens).T.tolist()
        ]

    def _count_tokens(self, sample: Sample, scores: Array, chosen: Array, other: Array) -> None:
        first = self._generation.first_difference
        if first is None and (rows := np.flatnonzero(chosen != other)).size:
            ours, theirs = int(chosen[rows[0]]), int(other[rows[0]])
            margin = float(scores[rows[0], ours] - scores[rows[0], theirs])
            first = TokenDifference(
                feed=sample.number, token=sample.step, reference=ours, candidate=theirs, margin=margin
            )
        tokens, same = self._generation.tokens + chosen.size, self._generation.same + int((chosen == other).sum())
        self._generation = replace(self._generation, tokens=tokens, same=same, first_difference=first)

    def _note_positions(self, sample: Sample, actual: Outputs, past: int) -> None:
        """Add up the error of the scores, in ranges of positions that double."""
        name = next((name for name in sample.outputs if "logit" in name.lower() and name in actual), None)
        if name is None or sample.outputs[name].ndim != 3 or (sample.mask and not np.all(sample.feed[sample.mask])):
            return
        expected, start, end = sample.outputs[name], past - sample.outputs[name].shape[1], _FIRST_POSITIONS
        self._longest = max(self._longest, past)
        while (low := end // 2 * (end > _FIRST_POSITIONS)) < past:
            wanted, got = (each[:, max(low - start, 0) : max(end - start, 0)] for each in (expected, actual[name]))
            if wanted.size and wanted.shape == got.shape:
                gap = np.subtract(got, wanted, dtype=np.float32).ravel()
                self._squares[end] += gap @ gap, np.einsum("ijk,ijk", wanted, wanted, dtype=float)
            end *= 2
