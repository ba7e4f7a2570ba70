"""Measure the error of each candidate tensor: in total, and the own error that its producer introduces."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxchain.comparators.culprit import LayerError
from onnxchain.comparators.metrics.output_result import OutputResult
from onnxchain.comparators.metrics.tolerance import Tolerance
from onnxchain.comparators.metrics.values import compare_values
from onnxchain.comparators.verdict import Verdict
from onnxchain.loaders.graph import dtypes
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.graph.ir import Node, Tensor
from onnxchain.runners.tracing.trace import Trace

_log = logging.getLogger(__name__)
_UNLIMITED = Tolerance(rel_l2=1e300)


def relative_error(reference: Any, candidate: Any) -> float:
    """Return the relative L2 error of the whole value or of its worst row, whichever is larger.

    The error is infinite if the shapes, integer values or positions of NaN differ.
    """
    if isinstance(reference, np.ndarray) and isinstance(candidate, np.ndarray) and np.array_equal(reference, candidate):
        return 0.0
    return error_of(compare_values(reference, candidate, _UNLIMITED))


def error_of(result: OutputResult) -> float:
    """Reduce an output's result to a single error, as defined by `relative_error`."""
    if result.verdict is Verdict.MISMATCH and result.rel_l2 is None:
        return math.inf
    return max(result.rel_l2 or 0, result.worst_row or 0)


def layer_error(tensor: Tensor, error: float, own_error: float) -> LayerError:
    """Describe the errors of a node's output."""
    node = tensor.producer
    assert node is not None
    return LayerError(node=node.name, op_type=node.op_type, tensor=tensor.name, error=error, own_error=own_error)


def is_float(trace: Trace, tensor: Tensor) -> bool:
    """Return whether a tensor's value in a trace is a float array."""
    form = trace.form(tensor)
    return form is not None and dtypes.is_float(form[0])


def in_type_of(trace: Trace, tensor: Tensor, value: Any) -> Any:
    """Cast a value from the other side to the type that `tensor` has in `trace`."""
    form = trace.form(tensor)
    if form is None or not isinstance(value, np.ndarray):
        return value
    with np.errstate(all="ignore"):
        return value.astype(form[0], copy=False)


def interchangeable(reference: Trace, old: Tensor, candidate: Trace, new: Tensor) -> bool:
    """Return whether two tensors are close enough in shape and type for one to be fed in place of the other."""
    a, b = reference.form(old), candidate.form(new)
    if a is None or b is None:
        return a is b
    return a[1] == b[1] and (a[0] == b[0] or dtypes.is_float(a[0]) == dtypes.is_float(b[0]))


def interchangeable_pairs(reference: Trace, candidate: Trace, pairs: Mapping[Tensor, Tensor]) -> dict[Tensor, Tensor]:
    """Return the pairs whose candidate tensor can be fed the reference's value."""
    return {new: old for new, old in pairs.items() if interchangeable(reference, old, candidate, new)}


def own_errors(
    reference: Trace,
    candidate: Trace,
    pairs: Mapping[Tensor, Tensor],
    errors: Mapping[Tensor, float],
    scales: Mapping[Tensor, Array],
) -> tuple[dict[Tensor, float], Trace]:
    """Run each node of the candidate on the reference's values for its inputs. Return the errors and the values.

    Feeding the nodes this way makes them independent, so a whole window of them runs in one session. A tensor without a
    counterpart keeps the value that the candidate's node computes for it. `scales` has the factors by which some
    of the candidate's tensors are meant to differ from the reference's.
    """
    _log.info("Running each node of %s on the reference's inputs", candidate.cutter.side.name)
    fed = interchangeable_pairs(reference, candidate, pairs)
    tainted = {tensor for tensor in pairs if errors[tensor]}
    incompatible = tainted.difference(fed)
    nodes: list[Node] = []
    own = dict(errors)
    for node in candidate.cutter.nodes:
        read, paired = node.dependencies(), [tensor for tensor in node.outputs if tensor in pairs]
        if not incompatible.isdisjoint(read):
            incompatible.update(tensor for tensor in node.outputs if tensor not in pairs)
            own |= dict.fromkeys(paired, 0.0)  # not measurable, and the fault is upstream anyway
        elif not tainted.isdisjoint(read):
            tainted.update(tensor for tensor in node.outputs if tensor not in pairs)
            own |= dict.fromkeys(paired, 0.0)
            nodes.append(node)
    # If the trace kept only some tensors, recompute the missing inputs of these nodes.
    missing = [tensor for tensor in candidate.cutter.entries(nodes) if tensor not in candidate]
    needed = {*nodes, *candidate.cutter.behind(missing, candidate)}
    nodes = [node for node in candidate.cutter.nodes if node in needed]
    values = Trace(candidate.cutter, candidate.memory, base=candidate)

    def value(tensor: Tensor) -> Any:
        if tensor not in fed:
            return values[tensor]
        exact = reference[fed[tensor]]
        return in_type_of(candidate, tensor, exact * scales[tensor] if tensor in scales else exact)

    for window in values.windows(nodes):
        for results in values.run(window, value, pairs, fed):
            for tensor, result in results.items():
                if tensor in pairs:
                    unscaled = result / scales[tensor] if tensor in scales else result
                    own[tensor] = relative_error(reference[pairs[tensor]], unscaled)
                if tensor not in pairs or own[tensor]:
                    values[tensor] = result
            results.clear()
    return own, values
