"""Helpers for normalizing arguments and inspecting their type hints."""

from __future__ import annotations

import dataclasses
import os
import typing
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, TypeVar

from onnxchain.errors import InputError, did_you_mean, listed

_T = TypeVar("_T")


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


def default_of(field: dataclasses.Field[Any]) -> Any:
    """Return the default of a dataclass field, or `dataclasses.MISSING` if it is required."""
    return field.default if field.default_factory is dataclasses.MISSING else field.default_factory()


def as_dataclass(kind: type[_T], given: Any, what: str) -> _T | None:
    """Build a dataclass from a mapping of its fields, as a config writes it. An instance or None passes through."""
    if given is None or isinstance(given, kind):
        return given
    fields = {field.name: field for field in dataclasses.fields(kind)}  # type: ignore[arg-type]
    if not isinstance(given, Mapping):
        raise InputError(f"{what} must be a mapping with the keys {listed(fields)}, not {given!r}.")
    for key in given:
        if key not in fields:
            raise InputError(f"unknown key {key!r} in {what}.{did_you_mean(key, fields)}")
    required = (name for name, field in fields.items() if field.default is field.default_factory is dataclasses.MISSING)
    if missing := [name for name in required if name not in given]:
        raise InputError(f"{what} needs {listed(missing)}.")
    return kind(**given)
