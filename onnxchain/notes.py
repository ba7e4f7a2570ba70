"""The messages that a step leaves for the user."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

INTERRUPTED = "was interrupted, and keeps the best model that it had found"
"""The note of a search that Ctrl-C has ended."""


class Note(str):
    """A message with a level. A plain string among a step's notes counts as information."""

    level: ClassVar[Literal["info", "warning"]] = "info"


class WarningNote(Note):
    """A message that the result may not be what the user wants."""

    level = "warning"


@dataclass(frozen=True)
class Tried:
    """One form of a model, as a row of a table. What was not measured is None."""

    name: str
    bytes: int | None
    seconds: float | None
    """The time of one run."""
    error: float | None
    """The largest relative L2 error of an output."""
    figure: str
    """The error in the terms of the tolerance."""
    remark: str
    is_chosen: bool = False


@dataclass(frozen=True)
class StepCall:
    """A step by its name, with arguments as a config writes them."""

    step: str
    arguments: Mapping[str, Any] = field(default_factory=dict)


class SearchNote(Note):
    """What a search has chosen, with all that it tried and the plain steps that make its result."""

    tried: tuple[Tried, ...] = ()
    recipe: tuple[StepCall, ...] = ()

    @classmethod
    def of(cls, text: str, tried: Iterable[Tried], recipe: Iterable[StepCall] = ()) -> SearchNote:
        note = cls(text)
        note.tried, note.recipe = tuple(tried), tuple(recipe)
        return note


def search_among(notes: Iterable[str]) -> SearchNote:
    """Return the note of a search, or an empty one."""
    return next((note for note in notes if isinstance(note, SearchNote)), SearchNote())


def warnings_among(notes: Iterable[str]) -> tuple[str, ...]:
    return tuple(str(note) for note in notes if isinstance(note, Note) and note.level == "warning")
