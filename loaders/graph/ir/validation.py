"""Finding structural faults that make a graph unusable, without reading any weight."""

from __future__ import annotations

import math
from collections.abc import Iterator

from onnx import TensorProto, helper

from onnxchain.errors import InputError
from onnxchain.loaders.graph import dtypes
from onnxchain.loaders.graph.ir.core import Index, Scope


def find_faults(index: Index) -> Iterator[str]:
    """Yield a message for each tensor defined twice or never, each cycle, and data that does not match its shape."""
    for name in dict.fromkeys(index.defined_twice):
        yield f"tensor {name!r} is defined twice."
    for scope in index.main.walk():
        yield from _undefined_tensors(scope)
        try:
            scope.sorted_nodes()
        except InputError as cycle:
            yield str(cycle)
        stored = [(tensor.name, tensor.initializer) for tensor in scope.stored]
        stored += [(n.outputs[0].name, n.attribute("value")) for n in scope.nodes if n.op == "Constant" and n.outputs]
        for name, tensor in stored:
            if isinstance(tensor, TensorProto) and (mismatch := _data_mismatch(index, tensor)):
                yield f"tensor {name!r} {mismatch}."


def _undefined_tensors(scope: Scope) -> Iterator[str]:
    for tensor in scope.tensors.values():
        if tensor.producer is None and tensor.is_used and not tensor.is_defined:
            use = f"is read by {next(iter(tensor.readers))}" if tensor.readers else "is an output"
            yield f"tensor {tensor.name!r} {use}, but no input, initializer or node defines it."


def _data_mismatch(index: Index, tensor: TensorProto) -> str | None:
    """Describe what is wrong with a stored tensor's type, shape or amount of data. None if nothing is."""
    dtype, shape = tensor.data_type, list(tensor.dims)
    if not dtypes.is_known(dtype):
        return f"has the element type {dtype}, which the installed onnx does not know"
    if min(shape, default=0) < 0:
        return f"has the shape {shape}"
    if index.weights.is_absent(tensor):
        return None
    weight = index.weights.find(tensor)
    if weight or tensor.HasField("raw_data"):
        unit, actual, needed = "bytes", len(weight.span if weight else tensor.raw_data), dtypes.byte_size(dtype, shape)
    elif dtypes.bits(dtype) >= 8:
        parts = 2 if dtypes.to_numpy(dtype).kind == "c" else 1
        values = getattr(tensor, helper.tensor_dtype_to_field(dtype))
        unit, actual, needed = "values", len(values), parts * math.prod(shape)
    else:
        return None
    return None if actual == needed else f"holds {actual:,} {unit}, but {dtypes.name_of(dtype)}{shape} takes {needed:,}"
