"""What a check reports of the tokens and the texts that two models give."""

from __future__ import annotations

from dataclasses import dataclass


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


@dataclass(frozen=True, kw_only=True)
class TextDifference:
    """A sample for which the two sides, each by itself, give different texts."""

    name: str
    """Its file or line, or else the number of its feed."""
    reference: str
    candidate: str


@dataclass(frozen=True, kw_only=True)
class PositionError:
    """The relative L2 error of a decoder's scores at some positions of the context."""

    first: int
    last: int
    rel_l2: float
