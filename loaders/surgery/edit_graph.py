"""`EditGraph`: edit a model's graph with a user's function."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from onnx import ModelProto

from onnxchain.errors import InputError
from onnxchain.loaders.base import FilePath, Transform, immediate
from onnxchain.loaders.graph import EditSession, Graph
from onnxchain.loaders.scripts import call_script


@dataclass(frozen=True)
class EditGraph(Transform):
    """Call a function that edits the `Graph` in place. No weight is loaded unless the function reads it.

    The step fails if the edits leave a cycle, or a tensor that is still used after its producer was removed. Declared
    types that the edits invalidated are corrected.
    """

    func: Callable[[Graph], Any] | str
    """A function that takes the `Graph`, or the name of such a function in `script`."""
    script: FilePath | None = None
    """The Python file that defines `func`. The step executes this file's code."""

    def __post_init__(self) -> None:
        if isinstance(self.func, str) == (self.script is None):
            raise InputError("give EditGraph a function, or a function's name as func and its file as script.")

    def transform(self, graph: Graph) -> None:
        EditSession.of(graph.index)
        if self.script:
            result = call_script(self.script, str(self.func), graph)
        elif callable(self.func):
            result = self.func(graph)
        else:
            raise InputError(f"func must be a function that takes the graph, not {self.func!r}.")
        if isinstance(result, Graph | ModelProto) and result is not graph:
            raise InputError("func returned another model. It must edit the graph that it is given, in place.")


edit_graph = immediate(EditGraph)
