"""What every step is: a frozen description of work that is done when it is called."""

from __future__ import annotations

import functools
import inspect
import os
import re
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Concatenate, Generic, ParamSpec, Protocol, TypeAlias, TypeVar, cast

from onnx import ModelProto

from onnxchain.loaders.evaluation import Evaluation, Upstream
from onnxchain.loaders.graph.graph import Graph

T_co = TypeVar("T_co", covariant=True)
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

_implementing: ContextVar[object] = ContextVar("implementing", default=None)


class Loader(Generic[T_co]):
    """A lazy step. Making one does no work; calling it does the work of the whole chain that ends in it.

    A subclass is a frozen dataclass that implements `load`, or any class that implements `call_impl`.
    """

    cacheable: ClassVar[bool] = True
    """Set it to False in a step that has an effect, or whose result follows from more than its arguments and code."""
    uses_framework: ClassVar[bool] = False
    """Whether the result depends on a framework such as TensorFlow. The cache then keys on all installed packages."""
    _continues: ClassVar[bool] = False
    """Whether its first source is an earlier form of the same ONNX model."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "call_impl" in vars(cls):
            cls.call_impl = _warns_unless_called_by_loader(cls.call_impl)  # type: ignore[method-assign, assignment]

    def __call__(self) -> T_co:
        """The result. A model comes as a plain `ModelProto`, with all its weights in memory."""
        return cast("T_co", Evaluation([self]).plain(self))

    def run(self) -> None:
        """Do the work for its effects alone, such as saving, without loading a weight for the caller."""
        Evaluation([self]).result(self)

    def then(self, step: Callable[Concatenate[Any, _P], _L], /, *args: _P.args, **kwargs: _P.kwargs) -> _L:
        """`a.then(Step, x)` is `Step(a, x)`."""
        return cast("_L", getattr(step, "_after", step)(self, *args, **kwargs))

    def sources(self) -> tuple[Any, ...]:
        """The arguments that are evaluated before this step, and once however many steps share them."""
        return ()

    def load(self, upstream: Upstream) -> T_co | Graph:
        """Do this step's own work. A model may be returned as a `Graph`."""
        raise NotImplementedError(f"{type(self).__name__} implements neither load nor call_impl")

    def call_impl(self) -> T_co:
        """The place for a subclass's work in the style of Polygraphy. Call the loader, not this."""
        _warn_if_called_directly(self)
        return cast("T_co", Evaluation([self], bare=self).plain(self))

    def _work(self, upstream: Upstream, bare: bool) -> object:
        if bare or not self._has_own_call_impl():
            result = self.load(upstream)
            if isinstance(result, Graph):
                result.finish_editing()
            return result
        token = _implementing.set(self)
        try:
            return self.call_impl()
        finally:
            _implementing.reset(token)

    def _has_own_call_impl(self) -> bool:
        return type(self).call_impl is not Loader.call_impl


@dataclass(frozen=True)
class Transform(Loader[ModelProto]):
    """A step that changes a model."""

    _continues: ClassVar[bool] = True

    model: ModelSource
    """The model to change."""

    def sources(self) -> tuple[Any, ...]:
        return (self.model,)

    def load(self, upstream: Upstream) -> Graph:
        graph = upstream.graph(self.model)
        self.transform(graph)
        if getattr(self, "copy", None) is False:
            upstream._write_back(self.model, graph)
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


def _warn_if_called_directly(loader: object) -> None:
    if _implementing.get() is not loader:
        name = type(loader).__name__
        warnings.warn(f"Calling {name}.call_impl() directly is not recommended. Call the loader itself.", stacklevel=3)


def _warns_unless_called_by_loader(method: Callable[[Any], _T]) -> Callable[[Any], _T]:
    @functools.wraps(method)
    def call_impl(self: Any) -> _T:
        _warn_if_called_directly(self)
        token = _implementing.set(self)
        try:
            return method(self)
        finally:
            _implementing.reset(token)

    return call_impl
