"""Convert between PyTorch's nested values and the flat, named arrays of an ONNX model."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from onnxchain.errors import import_extra
from onnxchain.loaders.graph.dtypes import Array


def is_tensor(value: object) -> bool:
    return "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor)


def to_array(tensor: Any) -> Array:
    """Return a tensor's values as an array, which may share its memory."""
    torch = sys.modules["torch"]
    if tensor.dtype == torch.bfloat16:
        return np.asarray(tensor.detach().view(torch.int16).numpy(force=True)).view("bfloat16")
    return np.asarray(tensor.numpy(force=True))


def to_tensor(array: Array, module: Any) -> Any:
    """Return a copy of an array as a tensor on a module's device."""
    torch = import_extra("torch", "torch")
    device = next((p.device for p in module.parameters()), None)
    if array.dtype.name == "bfloat16":
        return torch.tensor(array.astype(np.float32), dtype=torch.bfloat16, device=device)
    return torch.tensor(np.array(array, order="C"), device=device)


def leaves(value: Any, name: str = "", cache: str = "present") -> Iterator[tuple[str, Any]]:
    """Yield the tensors and arrays in nested tuples, dicts and dataclasses, each with its dotted path.

    The tensors of a transformers cache are named as exporters name them, such as `present.0.key`.
    """
    if is_tensor(value) or isinstance(value, np.ndarray):
        yield name, value
    elif hasattr(value, "self_attention_cache") or hasattr(value, "get_seq_length"):
        parts = {"": value}
        if hasattr(value, "self_attention_cache"):
            parts = {".decoder": value.self_attention_cache, ".encoder": value.cross_attention_cache}
        for number, layers in enumerate(zip(*(part.layers for part in parts.values()), strict=False)):
            for part, layer in zip(parts, layers, strict=True):
                held = {
                    kind: getattr(layer, f"{kind}s", None) for kind in ("key", "value")
                }  # a convolution has neither
                yield from leaves(held, f"{cache}.{number}{part}")
    else:
        for key, item in _members(value).items():
            yield from leaves(item, f"{name}.{key}" if name else str(key), cache)


def _members(value: Any) -> Mapping[Any, Any]:
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, list | tuple):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    return {}


@contextmanager
def evaluating(module: Any) -> Iterator[None]:
    """Put a module in eval mode, without gradients. Its modes and buffers, and torch's seed, are then restored."""
    torch = import_extra("torch", "torch")
    modes = {inner: inner.training for inner in module.modules()}
    buffers = [(inner, name, b, b.clone()) for inner in modes for name, b in inner.named_buffers(recurse=False)]
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    try:
        # That path of attention cannot be traced, and gives zeros at padded positions.
        torch.backends.mha.set_fastpath_enabled(False)
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            module.eval()
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_path)
        for inner, mode in modes.items():
            inner.training = mode
        for inner, name, buffer, saved in buffers:
            setattr(inner, name, buffer)
            buffer.data = buffer.data if buffer.shape == saved.shape and torch.equal(buffer, saved) else saved
