"""The four outcomes of a check, and their exit codes."""

from __future__ import annotations

import enum
from collections.abc import Iterable


class Verdict(enum.StrEnum):
    """From the best to the worst."""

    PASS = "pass"
    INCONCLUSIVE = "inconclusive"
    MISMATCH = "mismatch"
    ERROR = "error"

    @property
    def exit_code(self) -> int:
        return {"pass": 0, "mismatch": 1, "error": 3, "inconclusive": 4}[self]


def verdict_of(exit_code: int) -> Verdict:
    """What an error with this exit code amounts to. That of a `Verify` is a mismatch or inconclusive."""
    return next((verdict for verdict in Verdict if verdict.exit_code == exit_code), Verdict.ERROR)


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    return max(verdicts, key=list(Verdict).index, default=Verdict.PASS)
