"""The forms that arguments take: a lone item for a list, and what a type hint allows."""

from __future__ import annotations

import os
import typing
from collections.abc import Iterable, Iterator, Mapping
from typing import Any


def as_list(given: object) -> list[Any]:
    """None is no item. A string or a mapping is one."""
    if isinstance(given, Iterable) and not isinstance(given, str | Mapping):
        return list(given)
    return [] if given is None else [given]


def members(hint: Any) -> Iterator[Any]:
    """All types that a hint is made of."""
    yield typing.get_origin(hint) or hint
    for argument in typing.get_args(hint):
        yield from members(argument)


def takes_path(hint: Any) -> bool:
    """Whether an argument with this type hint is a path, or may hold some."""
    return os.PathLike in members(hint)
