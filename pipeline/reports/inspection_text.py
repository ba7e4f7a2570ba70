"""Printing the model summary of `onnxchain inspect`."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from onnxchain.comparators.results import describe_roles
from onnxchain.errors import listed
from onnxchain.loaders.graph.dtypes import shape_text
from onnxchain.pipeline.byte_sizes import file_size
from onnxchain.pipeline.inspection import Inspection, Value
from onnxchain.pipeline.reports.terminal import print_line, table
from onnxchain.runners.onnxrt_versions import OldestRuntime

_MAX_WEIGHTS = 20  # about a screen, and --all lists the rest
_MIN_FOLDED = 4  # fewer numbered tensors are easier to read one by one


def show_inspection(inspection: Inspection, all_weights: bool) -> None:
    """Print a model's summary. Only the largest weights are listed, unless `all_weights` is true."""
    opsets = ", ".join(f"{domain} {version}" for domain, version in inspection.opsets.items())
    producer = f"; made by {inspection.producer}" if inspection.producer else ""
    print_line(f"IR version {inspection.ir_version}; opsets {opsets}{producer}")
    if oldest := inspection.oldest_onnxruntime:
        print_line(_oldest_text(oldest))
    for key, value in inspection.metadata.items():
        print_line(f"  {key}: {value[:100]}…" if len(value) > 100 else f"  {key}: {value}")

    _heading("inputs")
    inputs = [(*_row(value), "has a default" if value.has_default else "") for value in inspection.inputs]
    table(("name", "type", "shape", ""), _folded(inputs, all_weights))
    _heading("outputs")
    table(("name", "type", "shape"), _folded(list(map(_row, inspection.outputs)), all_weights))
    if inspection.roles:
        _heading("roles")
    for line in describe_roles(inspection.roles):
        print_line(f"  {line}")
    functions = f", {len(inspection.functions)} functions" if inspection.functions else ""
    _heading(f"{sum(inspection.ops.values()):,} nodes{functions}")
    table(("op", "count"), [(op, f"{count:,}") for op, count in inspection.ops.items()], right=(1,))

    by_type: Counter[str] = Counter()
    for weight in inspection.weights:
        by_type[weight.type] += weight.bytes
    shares = ", ".join(f"{file_size(size)} {name}" for name, size in by_type.most_common())
    _heading(f"{len(inspection.weights):,} weights" + (shares and f": {shares}"))
    shown = inspection.weights if all_weights else inspection.weights[:_MAX_WEIGHTS]
    if shown:
        table(("name", "type", "shape", "size"), [(*_row(w), file_size(w.bytes)) for w in shown], right=(3,))
    if len(shown) < len(inspection.weights):
        print_line(f"  and {len(inspection.weights) - len(shown):,} smaller ones, which --all lists")

    _heading("problems" if inspection.problems else "no problems found")
    for problem in inspection.problems:
        print_line(f"  {problem}", fg="yellow")
    for advice in inspection.advice:
        print_line(f"  {advice}")
    if inspection.target:
        _heading(f"{inspection.target} {'cannot run' if inspection.unsupported else 'loads the model'}")
    for text in inspection.fallbacks:
        print_line(f"  {text}", fg="yellow")
    for found in inspection.unsupported:
        names = listed(found.nodes, len(found.nodes) if all_weights else 20)
        print_line(f"  {len(found.nodes):,} {found.op}: {names}" if found.nodes else "  the model", fg="yellow")
        print_line(f"    {found.reason}")


def _oldest_text(oldest: OldestRuntime) -> str:
    if oldest.version is None:
        return f"No known release of ONNX Runtime has {oldest.reason} on the CPU"
    if oldest.reason is None:
        return f"Needs nothing newer than ONNX Runtime {oldest.version}, the oldest release that is known here"
    return f"Needs ONNX Runtime {oldest.version} or later, for {oldest.reason}"


def _heading(text: str) -> None:
    print_line()
    print_line(text, bold=True)


def _row(value: Value) -> tuple[str, str, str]:
    return value.name, value.type, shape_text(value.shape)


def _folded(rows: Sequence[tuple[str, ...]], shows_all: bool) -> list[tuple[str, ...]]:
    """Give one row to numbered tensors of one type and shape, such as a decoder's cache."""
    groups: dict[tuple[str, ...], list[tuple[str, ...]]] = {}
    for row in rows:
        groups.setdefault((row[0] if shows_all else re.sub(r"\d.*", "*", row[0]), *row[1:]), []).append(row)
    folded = {
        group[0]: (f"{key[0]} ({len(group)} tensors)", *key[1:])
        for key, group in groups.items()
        if len(group) >= _MIN_FOLDED
    }
    hidden = {row for group in groups.values() if group[0] in folded for row in group[1:]}
    return [folded.get(row, row) for row in rows if row not in hidden]
