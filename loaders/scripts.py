"""A user's own function as a source or a step."""

from __future__ import annotations

import runpy
import sys
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar

from onnxchain.loaders.base import FilePath, Loader, ModelSource, immediate
from onnxchain.loaders.evaluation import Upstream
from onnxchain.loaders.graph.errors import InputError, nearest, one_line
from onnxchain.loaders.graph.storage.reading import require_file
from onnxchain.loaders.sources import to_graph


def load_attribute(path: FilePath, name: str) -> Any:
    """Run a Python file, which may import those beside it, and return something that it defines."""
    script = Path(path).expanduser()
    require_file(script)
    folder = str(script.resolve().parent)
    sys.path.insert(0, folder)
    try:
        defined = runpy.run_path(str(script), run_name=f"onnxchain_script_{script.stem}")
    except (Exception, SystemExit) as error:
        raise InputError(f"{script} failed to load: {type(error).__name__}: {one_line(error)}") from error
    finally:
        sys.path.remove(folder)
    if name not in defined:
        functions = (key for key, value in defined.items() if callable(value))
        raise InputError(f"{script} defines no {name!r}.{nearest(name, functions)}")
    return defined[name]


@dataclass(frozen=True)
class InvokeFromScript(Loader[Any]):
    """Call a function from a Python file. This runs the file's code.

    First in a chain, the function takes nothing and returns a model. Later in one, it takes a `ModelProto`, with
    all weights in memory, and changes it or returns another.
    """

    _continues: ClassVar[bool] = True

    path: FilePath
    """The Python file."""
    name: str
    """The function."""
    model: ModelSource | None = field(default=None, kw_only=True, metadata={"python_only": True})
    """The model to pass to it."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Arguments, if there are any, go to the function."""
        return self._function()(*args, **kwargs) if args or kwargs else super().__call__()

    @classmethod
    def _after(cls, model: ModelSource, /, *args: Any, **kwargs: Any) -> InvokeFromScript:
        return replace(cls(*args, **kwargs), model=model)

    def sources(self) -> tuple[Any, ...]:
        return () if self.model is None else (self.model,)

    def load(self, upstream: Upstream) -> Any:
        function = self._function()
        if self.model is None:
            return function()
        graph = upstream.graph(self.model)
        proto = graph.to_onnx()
        result = function(proto)
        changed = to_graph(proto if result is None else result)
        changed.origin = graph.origin
        return changed

    def _function(self) -> Any:
        function = load_attribute(self.path, self.name)
        if not callable(function):
            raise InputError(f"{self.name!r} in {self.path} is not a function.")
        return function


invoke_from_script = immediate(InvokeFromScript)
