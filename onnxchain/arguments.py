"""Arguments that take a list, and a lone item as a list of one."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any


def as_list(given: object) -> list[Any]:
    """None is no item. A string or a mapping is one."""
    if isinstance(given, Iterable) and not isinstance(given, str | Mapping):
        return list(given)
    return [] if given is None else [given]
