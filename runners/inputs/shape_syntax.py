"""Parse the command-line syntax for tensor names and shapes."""

from __future__ import annotations

import re

from onnxchain.errors import InputError

_ENTRY = re.compile(r"\s*(?P<name>[^,\[\]]+?)\s*(?:[:=]?\[(?P<shape>[^\[\]]*)\])?\s*(?:,|$)")


def split_nodename_and_shape(name: str) -> tuple[list[str], dict[str, list[int | None]] | None]:
    """Parse a list such as `in/X:0[1,2,3],Y:1[4,5],Z` into the names and a mapping from name to shape.

    The mapping is None if no name has a shape. A negative size means a dynamic dimension, and is returned as None.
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
