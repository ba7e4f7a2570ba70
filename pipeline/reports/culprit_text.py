"""Printing the culprit of a mismatch: the node where the two sides diverge."""

from __future__ import annotations

import json
import math
from collections.abc import Sequence

from onnxchain.comparators.culprit import Culprit, LayerCost
from onnxchain.comparators.metrics.registry import METRICS
from onnxchain.errors import listed
from onnxchain.pipeline.reports.terminal import print_line, table

_MAX_DIFFERENCES = 8  # more would bury the culprit, and --json lists them all
_MAX_LAYERS = 8  # enough rows to show how an error grows


def show_culprit(culprit: Culprit) -> None:
    """Print the culprit node, its errors and inputs, and how it differs from the reference."""
    name = f"{culprit.op_type} node" + (f" {culprit.node!r}" if culprit.node else "")
    print_line()
    print_line(f"  culprit: {name}, which makes {culprit.tensor!r}", fg="red", bold=True)
    if culprit.path:
        print_line(f"  inside: {' > '.join(culprit.path)}", bold=True)
    print_line(f"  {culprit.reason}")
    if culprit.step:
        print_line(f"  the step that broke it: {culprit.step}", bold=True)
    for difference in culprit.differences[:_MAX_DIFFERENCES]:
        print_line(f"  {difference}", bold=True)
    if len(culprit.differences) > _MAX_DIFFERENCES:
        print_line(f"  and {len(culprit.differences) - _MAX_DIFFERENCES} more differences, which --json lists")
    errors = {
        "own error": culprit.own_error,
        "inherited error": culprit.inherited_error,
        "effect on the outputs": culprit.output_error,
    }
    figures = ", ".join(f"{what}: {_error(error)}" for what, error in errors.items() if error is not None)
    print_line(f"  on feed {culprit.feed}, {figures}")
    if culprit.inputs:
        rows = [(i.tensor, i.type, "constant" if i.is_constant else _error(i.error)) for i in culprit.inputs]
        table(("input", "type", "error"), rows, right=(2,))
    is_renamed = culprit.reference_tensor != culprit.tensor
    details = {
        "attributes": ", ".join(f"{key} = {value}" for key, value in culprit.attributes.items()),
        "in the reference": is_renamed and listed(filter(None, [culprit.reference_tensor])),
        "nodes made from the submodule": listed(culprit.module_nodes, 6),
        "outputs of its node group": listed(culprit.among, 6),
        "first NaN or infinity": listed(filter(None, [culprit.first_non_finite])),
        "first integer or boolean that differs": listed(filter(None, [culprit.first_integer])),
        "tensors that differ but affect no output": listed(culprit.harmless, 4),
    }
    for what, text in details.items():
        if text:
            print_line(f"  {what}: {text}")
    if culprit.kind == "drift":
        _show_growth(culprit)
    print_line()


def show_ranking(ranking: Sequence[LayerCost]) -> None:
    """Print what each layer costs alone, and the argument that keeps them all in floats."""
    rows = []
    for layer in ranking:
        is_minimum = layer.metric in METRICS and METRICS[layer.metric].is_minimum
        value = f"{layer.value:.6f}" if is_minimum else _error(layer.value)
        rows.append((layer.node, layer.op_type, value, f"{layer.share:.0%}"))
    table(("costliest layers", "op", f"{ranking[0].metric} alone", "share"), rows, right=(2, 3))
    print_line(f"  keep_nodes: {json.dumps(list(dict.fromkeys(layer.node for layer in ranking)), ensure_ascii=False)}")
    print_line()


def _show_growth(culprit: Culprit) -> None:
    """Print how the error grows through the model, at a few evenly spaced layers."""
    layers = [layer for layer in culprit.layers if 0 < layer.error < math.inf]
    shown = layers[:: -max(math.ceil(len(layers) / _MAX_LAYERS), 1)][::-1]
    rows = [(layer.tensor, layer.op_type, _error(layer.own_error), _error(layer.error)) for layer in shown]
    table(("tensor", "op", "own error", "error"), rows, right=(2, 3))


def _error(error: float | None) -> str:
    if error is None:
        return "unknown"
    return "not finite" if error == math.inf else f"{error:.1e}" if error else "0"
