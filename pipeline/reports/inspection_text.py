"""An inspection as text."""

from __future__ import annotations

from collections import Counter

from onnxchain.loaders.graph.dtypes import shape_text
from onnxchain.pipeline.byte_sizes import file_size
from onnxchain.pipeline.inspection import Inspection, Value
from onnxchain.pipeline.reports.terminal import print_line, table

_MAX_WEIGHTS = 20


def show_inspection(found: Inspection, all_weights: bool) -> None:
    opsets = ", ".join(f"{domain} {version}" for domain, version in found.opsets.items())
    print_line(
        f"IR version {found.ir_version}; opsets {opsets}" + (f"; made by {found.producer}" if found.producer else "")
    )
    for key, value in found.metadata.items():
        print_line(f"  {key}: {value[:100]}{'…' * (len(value) > 100)}")

    _heading("inputs")
    table(("name", "type", "shape", ""), [(*_row(v), "has a default" * v.has_default) for v in found.inputs])
    _heading("outputs")
    table(("name", "type", "shape"), map(_row, found.outputs))
    _heading(f"{sum(found.ops.values()):,} nodes" + f", {len(found.functions)} functions" * bool(found.functions))
    table(("op", "count"), [(op, f"{count:,}") for op, count in found.ops.items()], right=(1,))

    by_type: Counter[str] = Counter()
    for weight in found.weights:
        by_type[weight.type] += weight.bytes
    shares = ", ".join(f"{file_size(size)} {name}" for name, size in by_type.most_common())
    _heading(f"{len(found.weights):,} weights" + f": {shares}" * bool(shares))
    shown = found.weights if all_weights else found.weights[:_MAX_WEIGHTS]
    if shown:
        table(("name", "type", "shape", "size"), [(*_row(w), file_size(w.bytes)) for w in shown], right=(3,))
    if len(shown) < len(found.weights):
        print_line(f"  and {len(found.weights) - len(shown):,} smaller ones, which --all lists")

    _heading("problems" if found.problems else "no problems found")
    for problem in found.problems:
        print_line(f"  {problem}", fg="yellow")


def _heading(text: str) -> None:
    print_line()
    print_line(text, bold=True)


def _row(value: Value) -> tuple[str, str, str]:
    return value.name, value.type, shape_text(value.shape)
