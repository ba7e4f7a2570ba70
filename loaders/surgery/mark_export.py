"""Emitting `Mark` nodes in PyTorch's TorchScript and dynamo ONNX exporters. It is imported only during an export."""

from __future__ import annotations

import contextlib
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from onnx import TensorProto
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from onnxchain.loaders.graph import dtypes
from onnxchain.loaders.surgery.mark_nodes import DOMAINS, OP_TYPE

_OP = f"{DOMAINS[0]}::{OP_TYPE}"


@dataclass
class _CallCounts:
    """The number of calls to each marked function in the latest trace. An exporter may trace a model more than once."""

    trace: object = None
    counts: Counter[str] = field(default_factory=Counter)


_latest = _CallCounts()


def count_call(function: str) -> int:
    """Record a call to a marked function, and return how many earlier calls the current trace made to it."""
    trace = torch._C._get_tracing_state() or get_proxy_mode()
    if trace is not _latest.trace:
        _latest.trace, _latest.counts = trace, Counter()
    _latest.counts[function] += 1
    return _latest.counts[function] - 1


def emit(tensor: Any, **attributes: int | str) -> Any:
    """Pass a tensor through a `Mark` node, which gets these attributes plus the tensor's `dtype` and `shape`."""
    attributes["dtype"] = _onnx_type(tensor.dtype)
    # A tensor created in inference mode has no version counter, which `mark` needs to detect in-place changes.
    with torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext():
        if torch.jit.is_tracing():
            return _TracedMark.apply(tensor, tensor.dim(), attributes)
        # int() would make a dynamic size static. The exporter rejects an empty list, so a scalar gets no shape.
        shape = [size if isinstance(size, int) else -1 for size in tensor.shape]
        with_shape = attributes | {"shape": shape} if shape else attributes
        return torch.onnx.ops.symbolic(_OP, [tensor], with_shape, dtype=tensor.dtype, shape=tensor.shape, version=1)


class _TracedMark(torch.autograd.Function):  # type: ignore[misc]
    """An identity function that the TorchScript exporter writes as a `Mark` node."""

    @staticmethod
    def forward(context: Any, tensor: Any, rank: int, attributes: dict[str, int | str]) -> Any:
        return tensor.clone()

    @staticmethod
    def symbolic(graph: Any, value: Any, rank: int, attributes: dict[str, int | str]) -> Any:
        typed: dict[str, Any] = {f"{k}_{'s' if isinstance(v, str) else 'i'}": v for k, v in attributes.items()}
        if rank:
            sizes = value.type().varyingSizes() or [None] * rank
            typed["shape_i"] = [-1 if size is None else size for size in sizes]
        return graph.op(_OP, value, **typed).setType(value.type())


def _onnx_type(dtype: Any) -> int:
    name = str(dtype).removeprefix("torch.")
    return next((n for n in TensorProto.DataType.values() if dtypes.name_of(n) == name), TensorProto.UNDEFINED)
