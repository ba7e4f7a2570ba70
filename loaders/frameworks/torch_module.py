"""`TorchModule`: a PyTorch module as the reference of a check, or as the start of a chain."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass, field
from typing import Any, ClassVar

from onnxchain.errors import InputError, import_extra
from onnxchain.loaders.base import FilePath, Loader
from onnxchain.loaders.evaluation import Upstream
from onnxchain.loaders.pretrained import folders
from onnxchain.loaders.pretrained.checkpoint import load_module
from onnxchain.loaders.scripts import call_script
from onnxchain.loaders.sources import is_module


@dataclass(frozen=True)
class TorchModule(Loader[Any]):
    """A `torch.nn.Module`, to check a model against or to export with `OnnxFromTorch`. It needs the extra `torch`."""

    cacheable: ClassVar[bool] = False

    module: Any = field(default=None, metadata={"python_only": True})
    """The module, or a function that returns it."""
    script: FilePath | None = None
    """A Python file with a function that returns the module."""
    name: str = "build"
    """The name of that function."""

    def __post_init__(self) -> None:
        if (self.module is None) == (self.script is None):
            raise InputError("give either a module or a script that builds one.")

    @functools.cached_property
    def _built(self) -> Any:
        """The module is built once, so that a check sees the weights that were exported, even random ones."""
        import_extra("torch", "torch")
        module = self.module if self.script is None else call_script(self.script, self.name)
        module = module() if callable(module) and not is_module(module) else module
        if not is_module(module):
            source = "expected" if self.script is None else f"{self.name!r} in {self.script} must return"
            raise InputError(f"{source} a torch.nn.Module, not {type(module).__name__}.")
        return module

    def load(self, upstream: Upstream) -> Any:
        return self._built


def as_torch_module(value: object) -> TorchModule | None:
    """Return a `TorchModule` for one or for a bare module, and None for anything else."""
    return TorchModule(value) if is_module(value) else value if isinstance(value, TorchModule) else None


def pretrained_module(location: FilePath, task: str | None = None) -> TorchModule:
    """Return the module of transformers that a repository or a folder holds, in float32."""
    return TorchModule(_Pretrained(os.fspath(location), task))


def as_reference_module(value: object) -> TorchModule | None:
    """Like `as_torch_module`. As a reference, the weights of a model of transformers stand for the module too."""
    return pretrained_module(str(value)) if folders.has_weights(value) else as_torch_module(value)


@dataclass(frozen=True)
class _Pretrained:
    location: str
    task: str | None

    def __call__(self) -> Any:
        return load_module(folders.fetch_weights(self.location), self.task)
