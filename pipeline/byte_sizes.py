"""Parsing and formatting sizes in bytes, such as `500MB`."""

from __future__ import annotations

import re

from onnxchain.errors import InputError

_SIZE = re.compile(r"(\d+\.?\d*)\s*(?:([kmgt])(i?))?b?")


def parse_size(text: str, what: str) -> int:
    """Parse `500MB`, `2 GiB` or `4096` as a number of bytes. `what` names the setting in an error message."""
    found = _SIZE.fullmatch(text.strip().lower())
    if not found:
        raise InputError(f"{what} must be a size, such as 500MB or 2GB, not {text!r}.")
    return int(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " "))


def file_size(count: float) -> str:
    """Format a number of bytes in decimal units, such as `1.5 MB`."""
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"
