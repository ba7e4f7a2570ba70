"""The option that limits memory."""

from __future__ import annotations

import re

import click

_SIZE = re.compile(r"(\d+\.?\d*)\s*([kmgt])(i?)b?", re.IGNORECASE)


def _bytes(context: click.Context, option: click.Parameter, text: str) -> int:
    found = _SIZE.fullmatch(text.strip())
    size = int(float(found[1]) * (1024 if found[3] else 1000) ** ("kmgt".index(found[2].lower()) + 1)) if found else 0
    if text.isdecimal():
        size = int(text)
    if size <= 0:
        raise click.BadParameter(f"it takes a size such as 500MB or 2GB, not {text!r}.")
    return size


MAX_MEMORY = click.option(
    "--max-memory",
    metavar="SIZE",
    default="1GB",
    show_default=True,
    callback=_bytes,
    help="The memory for comparing layers. The rest goes to disk.",
)
