"""Shapes as they are typed on a command line."""

from __future__ import annotations

import re

from onnxchain.errors import InputError

_ENTRY = re.compile(r"\s*(?P<name>[^,\[\]]+?)\s*(?:[:=]?\[(?P<shape>[^\[\]]*)\])?\s*(?:,|$)")


def split_nodename_and_shape(name: str) -> tuple[list[str], dict[str, list[int | None]] | None]:
    """The names in a list such as `in/X:0[1,2,3],Y:1[4,5],Z`, and the shapes of those that have one, or None.

    A negative size, which stands for a dynamic one, comes as None.
    """
    names, shapes, position = [], {}, 0
    while position < len(name):
        entry = _ENTRY.match(name, position)
        sizes = [size.strip() for size in entry["shape"].split(",")] if entry and entry["shape"] else []
        if not entry or not all(re.fullmatch(r"-?\d+", size) for size in sizes):
            raise InputError(f"cannot read the shapes {name!r}. Write them as NAME[1,3,224,224],OTHER[1,8].")
        names.append(entry["name"])
        if entry["shape"] is not None:
            shapes[entry["name"]] = [None if int(size) < 0 else int(size) for size in sizes]
        position = entry.end()
    return names, shapes or None
