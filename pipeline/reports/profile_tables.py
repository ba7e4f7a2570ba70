"""Laying out a profile as tables, for the terminal and for a web page."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnxchain.comparators.profiling.results import Change, ModelProfile, NodeTime, OpTime
from onnxchain.errors import first_few
from onnxchain.pipeline.byte_sizes import file_size
from onnxchain.pipeline.reports.terminal import print_line, table

_MAX_SHAPES = 3


@dataclass(frozen=True)
class Table:
    heads: tuple[str, ...]
    rows: list[tuple[str, ...]]
    bars: list[tuple[float, ...]]
    """The seconds to draw beside each row: the model's, and then the other model's."""
    names: int = 1
    """How many of the first columns hold names, and not numbers."""


def show_profile(profile: ModelProfile, rows: int) -> None:
    for one in filter(None, (profile, profile.against)):
        print_line(one.model, bold=True)
        print_line(f"  {totals(one)}")
    print_line(f"  on {describe_shapes(profile)}")
    for each in tables(profile, rows):
        print_line()
        table(each.heads, each.rows, right=range(each.names, len(each.heads)))
    print_line()
    for finding in profile.findings:
        print_line(finding, fg="yellow")
    print_line(conclusion(profile), bold=True)


def totals(profile: ModelProfile) -> str:
    return (
        f"{_ms(profile.seconds)} ms a run, {_count(profile.multiply_adds) or 0} multiply-adds, "
        f"{file_size(profile.weight_bytes)} of weights, "
        f"{file_size(profile.peak_activation_bytes)} of activations at the peak"
    )


def describe_shapes(profile: ModelProfile) -> str:
    shapes = [f"{name} {list(shape)}" for name, shape in profile.shapes.items()]
    return first_few(shapes, _MAX_SHAPES) or "no input"


def conclusion(profile: ModelProfile) -> str:
    if other := profile.against:
        return f"{profile.model} takes {profile.seconds / other.seconds:.3g} times as long as {other.model}."
    count = f"{len(profile.nodes):,} kernels ran."
    return count if profile.findings else f"{count} None of the usual reasons for a slow model applies."


def tables(profile: ModelProfile, rows: int) -> Iterator[Table]:
    """Yield the tables of a profile, each with at most that many rows."""
    if profile.against:
        by_size = sorted(profile.op_changes, key=lambda change: -abs(change.seconds - change.other_seconds))[:rows]
        yield _changes("op", [change for change in profile.op_changes if change in by_size])
        if slower := [change for change in profile.node_changes if change.seconds > change.other_seconds]:
            yield _changes("nodes that got slower", slower[:rows])
        return

    def figures(one: OpTime | NodeTime) -> tuple[str, ...]:
        return _ms(one.seconds), f"{one.seconds / total:.1%}", _count(one.multiply_adds)

    total = profile.kernel_seconds
    ops, nodes = profile.ops[:rows], profile.nodes[:rows]
    yield Table(
        ("op", "nodes", "ms", "share", "multiply-adds"),
        [(op.op_type, f"{op.nodes:,}", *figures(op)) for op in ops],
        [(op.seconds,) for op in ops],
    )
    yield Table(
        ("node", "runs as", "ms", "share", "multiply-adds", "weights"),
        [(n.node, n.op_type, *figures(n), file_size(n.weight_bytes) if n.weight_bytes else "") for n in nodes],
        [(node.seconds,) for node in nodes],
        names=2,
    )


def _changes(title: str, changes: Sequence[Change]) -> Table:
    times = [(change.name, change.seconds, change.other_seconds) for change in changes]
    return Table(
        (title, "ms", "ms in the other", "change"),
        [(name, _ms(own), _ms(other), f"{(own - other) * 1e3:+.3f}") for name, own, other in times],
        [(own, other) for _, own, other in times],
    )


def _ms(seconds: float) -> str:
    return f"{seconds * 1e3:,.3f}" if seconds else ""


def _count(number: int) -> str:
    for size, unit in ((1e12, " T"), (1e9, " G"), (1e6, " M"), (1e3, " k"), (1, "")):
        if number >= size:
            return f"{number / size:.{2 if unit else 0}f}{unit}"
    return ""
