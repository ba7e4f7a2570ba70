"""Tensor names given as patterns, such as `present.*`."""

from __future__ import annotations

import fnmatch
from collections.abc import Collection, Mapping
from typing import TypeVar

from onnxchain.errors import InputError, did_you_mean

_T = TypeVar("_T")


def matching(pattern: str, names: Collection[str]) -> list[str]:
    """Return the names that a glob pattern matches. A pattern that is itself one of the names matches only that."""
    return [pattern] if pattern in names else [name for name in names if fnmatch.fnmatchcase(name, pattern)]


def by_name(settings: Mapping[str, _T], names: Collection[str], unknown: str) -> dict[str, _T]:
    """Expand the patterns among the keys. An exact name wins over a pattern, and a later pattern over an earlier one.

    `unknown` is the message for a key that matches nothing, with `{}` in place of the key.
    """
    expanded: dict[str, _T] = {}
    for pattern in sorted(settings, key=names.__contains__):
        if not (matches := matching(pattern, names)):
            raise InputError(unknown.format(repr(pattern)) + did_you_mean(pattern, names))
        expanded |= dict.fromkeys(matches, settings[pattern])
    return expanded
