"""The tokens that two decoders choose after a prompt, and the first on which they differ."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxchain.loaders.graph.dtypes import Array
from onnxchain.runners.inputs.feeds import Feed

if TYPE_CHECKING:
    from onnxchain.runners.inputs.decoder import Decoder


@dataclass(frozen=True, kw_only=True)
class TokenDifference:
    """A token that the candidate would have chosen differently."""

    feed: int
    token: int
    """How many tokens were generated before it."""
    reference: int
    """The id that the reference chose."""
    candidate: int
    margin: float
    """How far the reference scored its own choice above the candidate's. Near 0, the two were almost tied."""


@dataclass(frozen=True, kw_only=True)
class Generation:
    """The outcome of generating tokens. Both sides are always given the reference's choice."""

    tokens: int = 0
    """The number of tokens that were generated, for all prompts together."""
    same: int = 0
    first_difference: TokenDifference | None = None


def token_scores(decoder: Decoder, feed: Feed, outputs: Mapping[str, Any]) -> Array | None:
    """Return a decoder's scores for the next token of each row, or None if no output is recognized as logits."""
    others = [name for name in outputs if name not in decoder.cache.values()]
    names = [name for name in others if "logit" in name.lower()] or [n for n in others[:1] if "hidden" not in n.lower()]
    scores = decoder.last_scores(feed, outputs[names[0]]) if names else None
    return None if scores is None or scores.dtype.kind in "iub" else scores.astype(np.float32, copy=False)


def with_tokens(generation: Generation, expected: Array, actual: Array, feed: int, step: int) -> Generation:
    """Add one token for each row, given the scores of both sides."""
    chosen, other = np.argmax(expected, -1), np.argmax(actual, -1)
    first = generation.first_difference
    if first is None and (rows := np.flatnonzero(chosen != other)).size:
        ours, theirs, scores = int(chosen[rows[0]]), int(other[rows[0]]), expected[rows[0]]
        first = TokenDifference(
            feed=feed, token=step, reference=ours, candidate=theirs, margin=float(scores[ours] - scores[theirs])
        )
    same = int(np.count_nonzero(chosen == other))
    return Generation(tokens=generation.tokens + chosen.size, same=generation.same + same, first_difference=first)
