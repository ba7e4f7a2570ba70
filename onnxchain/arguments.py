"""Helpers for normalizing arguments and inspecting their type hints."""

from __future__ import annotations

import os
import typing
from collections.abc import Iterable, Iterator, Mapping
from typing import Any


def as_list(given: object) -> list[Any]:
    """Convert an argument to a list. None gives an empty list, and a string, mapping or scalar gives one item."""
    if isinstance(given, Iterable) and not isinstance(given, str | Mapping):
        return list(given)
    return [] if given is None else [given]


def members(hint: Any) -> Iterator[Any]:
    """Yield a type hint and all hints nested in it. A generic such as `list[int]` yields `list`, then `int`."""
    yield typing.get_origin(hint) or hint
    for argument in typing.get_args(hint):
        yield from members(argument)


def takes_path(hint: Any) -> bool:
    """Return whether a type hint allows a path, directly or inside a container."""
    return os.PathLike in members(hint)
