"""Record the tensors that pass between the submodules of a PyTorch module, and which is computed from which."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from onnxchain.loaders.frameworks.torch_values import evaluating, leaves, to_array
from onnxchain.runners.inputs.feeds import Feed
from onnxchain.runners.pytorch.side import TorchSide
from onnxchain.runners.tracing.value_store import ValueStore


@dataclass(frozen=True, eq=False)
class Value:
    """A float tensor that a submodule has returned, or that its own code has computed for another submodule."""

    calls: tuple[str, ...]
    """The names of the submodules that were running, from the root to the one that made the tensor."""
    sources: frozenset[Value]
    """The nearest recorded values that it is computed from."""


@dataclass
class Recording:
    store: ValueStore[Value]
    values: list[Value] = field(default_factory=list)
    """In the order in which they were made."""
    outputs: dict[str, frozenset[Value]] = field(default_factory=dict)
    """The nearest recorded values behind each output."""


def record_module(side: TorchSide, feed: Feed, memory: int) -> Recording:
    """Run a module once. Values beyond `memory` bytes go to disk."""
    recorder = _Recorder(Recording(ValueStore(memory)))
    with evaluating(side.module), ExitStack() as hooks:
        for name, module in side.module.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):
                hooks.enter_context(module.register_forward_pre_hook(recorder.entering(name), with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(recorder.leaving))
        with recorder:
            outputs = side.run(feed)
    recorder.recording.outputs = {name: recorder.sources.get(tensor, frozenset()) for name, tensor in outputs.items()}
    return recorder.recording


class _Recorder(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Sees every torch function, to follow values through the code between submodules."""

    def __init__(self, recording: Recording) -> None:
        super().__init__()
        self.recording = recording
        self.sources, self._unchanged = WeakTensorKeyDictionary(), WeakTensorKeyDictionary()
        self._calls: list[str] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = function(*args, **kwargs)
        name = getattr(function, "__name__", "")
        is_marked = name.endswith("_") and not name.endswith("__")
        is_in_place = is_marked or name.startswith(("__set", "__i")) or kwargs.get("inplace")
        given = [tensor for _, tensor in leaves([args, kwargs]) if isinstance(tensor, torch.Tensor)]
        sources = frozenset[Value]().union(*(self.sources.get(tensor, ()) for tensor in given))
        for _, tensor in leaves(args[0] if name == "__setitem__" else result):
            if isinstance(tensor, torch.Tensor) and (is_in_place or all(tensor is not other for other in given)):
                self.sources[tensor] = sources
                self._unchanged.pop(tensor, None)
        return result

    def entering(self, name: str) -> Callable[[Any, Any, Any], None]:
        def hook(module: Any, args: Any, kwargs: Any) -> None:
            self._record([args, kwargs] if self._calls else [])
            self._calls.append(name)

        return hook

    def leaving(self, module: Any, args: Any, result: Any) -> None:
        self._record(result)
        self._calls.pop()

    def _record(self, nested: Any) -> None:
        # A cache that is passed along holds the tensors of other layers.
        for path, tensor in leaves(nested, cache="/cache"):
            is_new = isinstance(tensor, torch.Tensor) and tensor not in self._unchanged
            is_passed_cache = path.startswith("/cache") and len(self._calls) > 1
            if is_new and tensor.is_floating_point() and tensor.numel() and not is_passed_cache:
                value = Value(tuple(self._calls), self.sources.get(tensor, frozenset()))
                self.recording.values.append(value)
                self.recording.store[value] = to_array(tensor)
                self.sources[tensor], self._unchanged[tensor] = frozenset([value]), True
