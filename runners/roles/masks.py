"""Finding out which way round a mask is, by following what becomes of a 0 and of a 1 in the graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from onnxchain.loaders.graph.analysis import Analysis
from onnxchain.loaders.graph.ir import Node, Tensor, op_traits
from onnxchain.runners.roles.role import MASKS, Role

_HIDING = -1000
"""Added to attention scores, a number below this hides a position."""
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Log": np.log,
    "Not": np.logical_not,
    "Equal": np.equal,
    "Less": np.less,
    "Greater": np.greater,
    "Where": np.where,
}


def mask_roles(analysis: Analysis, mask: Tensor) -> list[Role]:
    """Return the polarity of a mask. If the graph does not tell, return those that its name allows."""
    for hides_ones, node in _effects(analysis, mask):
        evidence = f"a {int(hides_ones)} hides a position at {node}"
        return [Role("inverted_mask" if hides_ones else "mask", evidence)]
    if "pad" in mask.name.lower():  # Keras marks the tokens, and PyTorch the padding
        return [Role(kind, "its name, which may mean either") for kind in reversed(MASKS)]
    return [Role("mask", "its name and shape")]


def _effects(analysis: Analysis, mask: Tensor) -> Iterator[tuple[bool, Node]]:
    """Yield whether the ones hide, at each node where the mask meets the data."""
    values, pending = {mask: np.array([0.0, 1.0])}, [mask]
    for tensor in pending:
        own = values[tensor]
        for node in tensor.readers if own[0] != own[1] else ():
            known = [values.get(operand, _uniform(analysis, operand)) for operand in node.inputs]
            is_first, result = node.inputs[0] is tensor, None
            if node.op in _FUNCTIONS and all(each is not None for each in known):
                with np.errstate(all="ignore"):
                    result = np.asarray(_FUNCTIONS[node.op](*known), float)
            elif node.op in ("And", "Or") or (is_first and node.op in (*op_traits.SELECTIONS, "Cast")):
                result = own
            elif own.min() < _HIDING:
                yield bool(own[1] < own[0]), node
            elif node.op == "Where" and is_first:
                fills = [each is not None and each <= 0 for each in known[1:]]
                yield from [(fills[0] == bool(own[1]), node)] if fills[0] != fills[1] else []
            elif node.op == "Mul" or op_traits.layer_kind(node.op_type) in ("attention", "matrix"):
                yield bool(own[1] == 0), node
            if result is not None and node.outputs[0] not in values:
                values[node.outputs[0]] = result
                pending.append(node.outputs[0])


def _uniform(analysis: Analysis, tensor: Tensor) -> Any:
    """Return the one number that a constant holds, or None."""
    while (node := tensor.producer) and node.op in ("Cast", "CastLike", "Expand") and not analysis[tensor].constant:
        tensor = node.inputs[0]
    info = analysis[tensor]
    is_number = info.constant and info.value is not None and info.value.size == 1 and info.value.dtype.kind != "O"
    return float(info.value.item()) if is_number and info.value is not None else None
