"""`SetUpperBound`: put upper bounds on data-dependent sizes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto, numpy_helper

from onnxchain.errors import InputError, StepError, did_you_mean, listed
from onnxchain.loaders.base import CheckedTransform, immediate
from onnxchain.loaders.graph import Graph, dtypes
from onnxchain.loaders.graph.analysis import Analysis
from onnxchain.loaders.graph.ir import Node, Tensor, edits, op_traits

# For each op, the index of the input that sets the size of its output.
_SIZE_INPUT = {
    **dict.fromkeys(["BlackmanWindow", "ConstantOfShape", "HammingWindow", "HannWindow"], 0),
    **dict.fromkeys(["AffineGrid", "CenterCropPad", "DFT", "Expand", "OneHot"], 1),
    **dict.fromkeys(["Pad", "Range", "Reshape", "Tile", "TopK"], 1),
    "MaxUnpool": 2,
    "Resize": 3,
}


@dataclass(frozen=True)
class SetUpperBound(CheckedTransform):
    """Insert a Min node to cap each tensor that sets a data-dependent size, such as the limit of a Range.

    TensorRT needs these bounds to allocate memory. Sizes that depend only on input shapes are not bounded.
    """

    upper_bounds: int | Mapping[str, int]
    """One bound for all such tensors, or a mapping from tensor names to bounds, in which the key `""` sets the
    default."""
    copy: bool | None = None
    """If False, a `ModelProto` that is passed in is modified in place instead of copied."""

    def transform(self, graph: Graph) -> None:
        graph.validate()
        bounds = dict(self.upper_bounds) if isinstance(self.upper_bounds, Mapping) else {"": self.upper_bounds}
        analysis = Analysis(graph.index)
        uses = _data_dependent_sizes(analysis)
        names = [tensor.name for tensor in uses]
        for name, bound in bounds.items():
            if name and name not in names:
                raise InputError(f"{name!r} is not a data-dependent size.{did_you_mean(name, names)}")
            if bound < 0:
                raise InputError(f"a bound must not be negative, but is {bound}.")
        for tensor, consumers in uses.items():
            if (limit := bounds.get(tensor.name, bounds.get(""))) is not None:
                _insert_min(graph, tensor, analysis[tensor].dtype or TensorProto.INT64, limit, consumers)
                graph.notes.append(f"bounded {tensor.name!r} by {limit}")
        if unbounded := [name for name in names if name not in bounds and "" not in bounds]:
            graph.notes.append(f"has no bound for {listed(unbounded)}")
        if not uses:
            graph.notes.append("found no size that depends on data")


set_upper_bound = immediate(SetUpperBound)


def _data_dependent_sizes(analysis: Analysis) -> dict[Tensor, list[Node]]:
    """Map each data-dependent tensor that is used as a size to the nodes that use it as one."""
    scopes = list(analysis.index.main.walk())
    data_dependent = {tensor for scope in scopes for tensor in scope.inputs if tensor.is_fed}
    uses: dict[Tensor, list[Node]] = {}
    for node in scopes[0].running_order():
        position = _SIZE_INPUT.get(node.op)
        if position is not None and position < len(node.inputs) and node.inputs[position] in data_dependent:
            uses.setdefault(node.inputs[position], []).append(node)
        reads_data = not data_dependent.isdisjoint(node.dependencies()) or node.op in op_traits.RANDOM
        if reads_data and node.op not in ("Shape", "Size"):
            data_dependent.update(t for t in node.outputs if t and not _follows_from_shapes(analysis, t))
    return uses


def _follows_from_shapes(analysis: Analysis, tensor: Tensor) -> bool:
    info = analysis[tensor]
    return info.constant or (info.elements is not None and all(map(analysis.symbols.is_size, info.elements)))


def _insert_min(graph: Graph, tensor: Tensor, dtype: int, limit: int, consumers: list[Node]) -> None:
    """Make the consumers read `Min(tensor, limit)` as their size input."""
    numpy_type = dtypes.to_numpy(dtype)
    if dtypes.is_integer(numpy_type):
        if graph.opsets[""] < 12:
            raise StepError(f"bounding {tensor.name!r} needs an integer Min. Use ConvertOpset to reach opset 12.")
        limit = min(limit, np.iinfo(numpy_type).max)
    scope = tensor.scope
    bound = edits.add_constant(scope, f"{tensor.name}_bound", numpy_helper.from_array(np.array(limit, numpy_type)))
    bounded = edits.new_tensor(scope, f"{tensor.name}_bounded")
    edits.add_node(scope, "Min", [tensor, bound], [bounded])
    for node in consumers:
        edits.set_input(node, _SIZE_INPUT[node.op], bounded)
