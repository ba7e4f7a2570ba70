"""The base classes of all steps. A step is an immutable description of work, which runs when the step is called."""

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
from onnxchain.loaders.graph import Graph, passes

_T = TypeVar("_T")
_L = TypeVar("_L", bound="Loader[Any]")
_P = ParamSpec("_P")


class _SurgeonGraph(Protocol):
    """A structural type for `gs.Graph`. onnx-graphsurgeon is too slow to import just for a type hint."""

    def toposort(self) -> Any: ...


FilePath: TypeAlias = str | os.PathLike[str]
"""A file system path. In a config file, a relative path is resolved against that file's folder."""

ModelSource: TypeAlias = Callable[[], Any] | FilePath | bytes | ModelProto | Graph | _SurgeonGraph
"""A loader or other callable, a path, `hf://owner/repo/file`, a serialized model, a `ModelProto` or a `gs.Graph`."""


class Loader(Step[T_co]):
    """A lazy step. Creating one does no work; calling it runs the whole chain that ends in it.

    A subclass is either a frozen dataclass that implements `sources` and `load`, or, in Polygraphy's style, any class
    that implements `call_impl`.
    """

    cacheable: ClassVar[bool] = True
    """Whether the result may be cached. Set it to False in a step that has a side effect, or whose result depends on
    more than its arguments and code."""
    uses_framework: ClassVar[bool] = False
    """Whether the result depends on a framework such as TensorFlow. If so, the cache key covers all installed
    packages."""
    continues_model: ClassVar[bool] = False
    """Whether the step's first source is an earlier version of the same ONNX model. `Verify` and `locate` follow these
    links back through a chain."""
    source_keyword: ClassVar[str | None] = None
    """The keyword argument through which `then` passes the previous step, for a step that can also start a chain. None
    passes it as the first positional argument."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "call_impl" in vars(cls):
            cls.call_impl = with_direct_call_warning(cls.call_impl)  # type: ignore[method-assign, assignment]

    def __call__(self) -> T_co:
        """Run the chain and return its result. A model is returned as a `ModelProto` with all weights in memory."""
        return cast("T_co", Evaluation([self]).plain(self))

    def run(self) -> None:
        """Run the chain for its side effects only, such as saving. This avoids loading the weights for a result."""
        Evaluation([self]).result(self)

    def then(self, step: Callable[Concatenate[Any, _P], _L], /, *args: _P.args, **kwargs: _P.kwargs) -> _L:
        """Append a step to the chain: `a.then(Step, x)` is `Step(a, x)`."""
        if keyword := getattr(step, "source_keyword", None):
            return cast("Callable[..., _L]", step)(*args, **kwargs | {keyword: self})
        return step(self, *args, **kwargs)


class ModelLoader(Loader[T_co]):
    """The base class of steps whose only source is their field `model`."""

    continues_model: ClassVar[bool] = True

    model: ModelSource

    def sources(self) -> tuple[Any, ...]:
        return (self.model,)


@dataclass(frozen=True)
class Transform(ModelLoader[ModelProto]):
    """The base class of steps that take a model and return a modified one. A subclass implements `transform`."""

    model: ModelSource
    """The model to change."""

    def load(self, upstream: Upstream) -> Graph:
        graph = upstream.graph(self.model)
        self._apply(graph)
        if getattr(self, "copy", None) is False:
            write_back(upstream, self.model, graph)
        return graph

    def transform(self, graph: Graph) -> None:
        """Modify the graph in place. It is not shared with any other step."""
        raise NotImplementedError(f"{type(self).__name__} does not implement transform")

    def _apply(self, graph: Graph) -> None:
        self.transform(graph)


@dataclass(frozen=True)
class CheckedTransform(Transform):
    """A step that fails if it has made an invalid node, or types or shapes that do not fit."""

    def _apply(self, graph: Graph) -> None:
        original = graph.copy()
        self.transform(graph)
        passes.require_valid_changes(original, graph)


def immediate(loader: Callable[_P, Loader[_T]]) -> Callable[_P, _T]:
    """Return the eager twin of a step class: a function with the same arguments that runs the step immediately."""

    def run_now(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        return loader(*args, **kwargs)()

    run_now.__name__ = run_now.__qualname__ = re.sub(r"(?<=[a-z\d])(?=[A-Z])", "_", loader.__name__).lower()
    run_now.__module__, run_now.__doc__ = loader.__module__, loader.__doc__
    if not TYPE_CHECKING:
        run_now.__signature__ = inspect.signature(loader).replace(return_annotation=inspect.Signature.empty)
    return run_now
