"""The four outcomes of a check, and their exit codes."""

from __future__ import annotations

import enum
from collections.abc import Iterable


class Verdict(enum.StrEnum):
    """The outcome of a check. The members are ordered from best to worst."""

    PASS = "pass"
    INCONCLUSIVE = "inconclusive"
    MISMATCH = "mismatch"
    ERROR = "error"

    @property
    def exit_code(self) -> int:
        return {"pass": 0, "mismatch": 1, "error": 3, "inconclusive": 4}[self]


def verdict_of(exit_code: int) -> Verdict:
    """Return the verdict for an error's exit code. An error from `Verify` means a mismatch or inconclusive."""
    return next((verdict for verdict in Verdict if verdict.exit_code == exit_code), Verdict.ERROR)


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """Return the worst of the verdicts, or `PASS` if there are none."""
    return max(verdicts, key=list(Verdict).index, default=Verdict.PASS)
