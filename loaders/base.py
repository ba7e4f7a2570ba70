"""What every step is: a frozen description of work that is done when it is called."""

from __future__ import annotations

import inspect
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Concatenate, ParamSpec, Protocol, TypeAlias, TypeVar, cast

from onnx import ModelProto

from onnxchain.loaders.call_impl import with_direct_call_warning
from onnxchain.loaders.evaluation import Evaluation, Step, T_co, Upstream, write_back
from onnxchain.loaders.graph import Graph

_T = TypeVar("_T")
_L = TypeVar("_L", bound="Loader[Any]")
_P = ParamSpec("_P")


class _SurgeonGraph(Protocol):
    """A graph of onnx-graphsurgeon, which takes too long to import for the sake of its name."""

    def toposort(self) -> Any: ...


FilePath: TypeAlias = str | os.PathLike[str]
"""A path. In a config file it is relative to that file."""

ModelSource: TypeAlias = Callable[[], Any] | FilePath | bytes | ModelProto | Graph | _SurgeonGraph
"""A loader or other callable, a path, `hf://owner/repo/file`, a serialized model, a `ModelProto` or a `gs.Graph`."""


class Loader(Step[T_co]):
    """A lazy step. Creating one does no work, and calling it does the work of the whole chain that ends in it.

    A subclass is a frozen dataclass that implements `sources` and `load`, or any class that implements `call_impl`.
    """

    cacheable: ClassVar[bool] = True
    """Set it to False in a step that has a side effect, or whose result depends on more than its arguments and code."""
    uses_framework: ClassVar[bool] = False
    """Whether the result depends on a framework such as TensorFlow. The cache then keys on all installed packages."""
    continues_model: ClassVar[bool] = False
    """Whether the first source is an earlier form of the same ONNX model. `Verify` and `locate` follow such links."""
    source_keyword: ClassVar[str | None] = None
    """For a step that may also come first in a chain: the keyword argument by which it takes the step before it."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "call_impl" in vars(cls):
            cls.call_impl = with_direct_call_warning(cls.call_impl)  # type: ignore[method-assign, assignment]

    def __call__(self) -> T_co:
        """The result. A model comes as a plain `ModelProto`, with all its weights in memory."""
        return cast("T_co", Evaluation([self]).plain(self))

    def run(self) -> None:
        """Do the work for its side effects alone, such as saving. No weight is loaded for the caller."""
        Evaluation([self]).result(self)

    def then(self, step: Callable[Concatenate[Any, _P], _L], /, *args: _P.args, **kwargs: _P.kwargs) -> _L:
        """Append a step to the chain: `a.then(Step, x)` is `Step(a, x)`."""
        if keyword := getattr(step, "source_keyword", None):
            return cast("Callable[..., _L]", step)(*args, **kwargs | {keyword: self})
        return step(self, *args, **kwargs)


@dataclass(frozen=True)
class Transform(Loader[ModelProto]):
    """A step that changes a model."""

    continues_model: ClassVar[bool] = True

    model: ModelSource
    """The model to change."""

    def sources(self) -> tuple[Any, ...]:
        return (self.model,)

    def load(self, upstream: Upstream) -> Graph:
        graph = upstream.graph(self.model)
        self.transform(graph)
        if getattr(self, "copy", None) is False:
            write_back(upstream, self.model, graph)
        return graph

    def transform(self, graph: Graph) -> None:
        """Change the graph in place. No other step sees it."""
        raise NotImplementedError(f"{type(self).__name__} does not implement transform")


def immediate(loader: Callable[_P, Loader[_T]]) -> Callable[_P, _T]:
    """The twin of a loader: a function with the same arguments, which does the work at once."""

    def twin(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        return loader(*args, **kwargs)()

    twin.__name__ = twin.__qualname__ = re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", loader.__name__).lower()
    twin.__module__, twin.__doc__ = loader.__module__, loader.__doc__
    if not TYPE_CHECKING:
        twin.__signature__ = inspect.signature(loader).replace(return_annotation=inspect.Signature.empty)
    return twin
