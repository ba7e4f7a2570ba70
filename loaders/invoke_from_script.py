"""`InvokeFromScript`: use a function from a Python file as a source or a step."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, ClassVar

from onnxchain.loaders.base import FilePath, Loader, ModelSource, immediate
from onnxchain.loaders.evaluation import Upstream
from onnxchain.loaders.scripts import call_script
from onnxchain.loaders.sources import to_graph


@dataclass(frozen=True)
class InvokeFromScript(Loader[Any]):
    """Call a function defined in a Python file. This executes the file's code.

    At the start of a chain, the function takes no arguments and returns a model. Later in a chain, it takes a
    `ModelProto` with all weights in memory, and either modifies it in place or returns a new model.
    """

    continues_model: ClassVar[bool] = True
    source_keyword: ClassVar[str | None] = "model"

    path: FilePath
    """The Python file that defines the function."""
    name: str
    """The name of the function."""
    model: ModelSource | None = field(default=None, kw_only=True, metadata={"python_only": True})
    """The model to pass to the function."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Run the chain. If any arguments are given, call the script's function with those instead."""
        return call_script(self.path, self.name, *args, **kwargs) if args or kwargs else super().__call__()

    def sources(self) -> tuple[Any, ...]:
        return () if self.model is None else (self.model,)

    def load(self, upstream: Upstream) -> Any:
        if self.model is None:
            return call_script(self.path, self.name)
        graph = upstream.graph(self.model)
        proto = graph.to_onnx()
        result = call_script(self.path, self.name, proto)
        changed = to_graph(proto if result is None else result)
        changed.origin = graph.origin
        return changed


invoke_from_script = immediate(InvokeFromScript)
