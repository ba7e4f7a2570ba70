"""`onnxchain diff`."""

from __future__ import annotations

import click

from onnxchain.errors import counted
from onnxchain.pipeline.commands.common import JSON, command

_MAX_CHANGES = 20
_SIGNS = {"added": ("+", "green"), "removed": ("-", "red"), "changed": ("~", "yellow")}


@command
@click.argument("old", metavar="A")
@click.argument("new", metavar="B")
@click.option(
    "--all",
    "show_all",
    is_flag=True,
    help=f"List every change, in place of the first {_MAX_CHANGES} of each kind or a summary of quantization.",
)
@JSON
def diff(old: str, new: str, show_all: bool, json: str | None) -> int:
    """List the differences between two models.

    Neither model is run. The exit code is 0 if they are the same, and 1 if they differ.
    """
    from onnxchain.comparators.diff import diff
    from onnxchain.pipeline.reports.json import FORMAT, write_json
    from onnxchain.pipeline.reports.terminal import print_line

    changes = diff.diff(old, new, summary=not show_all)
    if json:
        write_json(json, {"format": FORMAT, "same": not changes, "changes": changes})
    for kind in dict.fromkeys(change.kind for change in changes):
        of_kind = [change for change in changes if change.kind == kind]
        print_line(kind if kind in ("model", "quantization") else f"{kind}s", bold=True)
        for change in of_kind if show_all else of_kind[:_MAX_CHANGES]:
            sign, colour = _SIGNS[change.action]
            print_line(f"  {sign} {change.detail}", fg=colour)
        if len(of_kind) > _MAX_CHANGES and not show_all:
            print_line(f"  and {len(of_kind) - _MAX_CHANGES:,} more, which --all lists")
    if any(change.kind == "quantization" for change in changes):
        print_line("B is quantized. --all lists each change.", bold=True)
        return 1
    print_line(counted(len(changes), "difference") if changes else "The models are the same.", bold=True)
    return 1 if changes else 0
