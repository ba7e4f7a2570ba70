"""`mark`: a decorator that marks the input and output tensors of a PyTorch function in an ONNX export."""

from __future__ import annotations

import copy
import functools
import inspect
import itertools
import warnings
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from typing import Any, ParamSpec, TypeVar

from onnxchain.arguments import as_list
from onnxchain.errors import InputError, import_extra

_P = ParamSpec("_P")
_R = TypeVar("_R")
_Visit = Callable[[Any, str], Any]
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


def mark(
    func_name: str | None = None, inputs: str | Sequence[str] | None = None, outputs: str | Sequence[str] | None = None
) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Decorate a function or method so that `torch.onnx.export` puts a `Mark` node on its input and output tensors.

    `func_name` is the name by which `ExtractMarked` finds the marks, and defaults to the function's name. `inputs` has
    either one name for each argument that holds tensors, in order, or one name for every parameter. `outputs` has one
    name for the whole result, or several names that are assigned to its items in the same way.

    A tensor inside a tuple, list or dict gets its index or key appended to the name, as in `features.0`. Outside an
    export, the decorator has no effect.
    """
    if not isinstance(func_name, str | None):
        raise InputError('mark takes a name. Write @mark("name"), or @mark() for the name of the function.')
    torch = import_extra("torch", "torch")
    input_names, output_names = as_list(inputs), as_list(outputs)

    def decorate(function: Callable[_P, _R]) -> Callable[_P, _R]:
        @functools.wraps(function)
        def marked(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            if not torch.onnx.is_in_onnx_export():
                return function(*args, **kwargs)
            call = _MarkedCall(torch, func_name or function.__name__)
            bound = inspect.signature(function).bind(*args, **kwargs)
            call.mark_arguments(bound, input_names)
            try:
                result: _R = call.mark_result(function(*bound.args, **bound.kwargs), output_names)
            finally:
                call.restore_containers()
            call.propagate_mutations()
            return result

        return marked

    return decorate


class _MarkedCall:
    """One call of a marked function during an export."""

    def __init__(self, torch: Any, function: str) -> None:
        from onnxchain.loaders.surgery import mark_export

        self._tensor, self._function = torch.Tensor, function
        self._emit = functools.partial(mark_export.emit, func=function, func_id=mark_export.count_call(function))
        self._inputs: list[tuple[Any, Any, int]] = []
        self._swaps: list[tuple[Any, Any, Any, Any]] = []

    def mark_arguments(self, bound: inspect.BoundArguments, names: Sequence[str]) -> None:
        def visit(tensor: Any, name: str) -> Any:
            marked = self._emit(tensor, type="input", id=len(self._inputs), name=name)
            self._inputs.append((tensor, marked, marked._version))  # the number of changes in place so far
            return marked

        remaining, by_parameter = iter(names), _names_by_parameter(bound.signature, names)
        for key, value in bound.arguments.items():
            if by_parameter:
                bound.arguments[key] = self._map(value, by_parameter.get(key, ""), visit, in_place=True)
            elif bound.signature.parameters[key].kind in _VARIADIC:
                bound.arguments[key] = self._name_items(value, remaining, visit, in_place=True)
            elif self._holds_tensor(value):
                bound.arguments[key] = self._map(value, next(remaining, ""), visit, in_place=True)

    def mark_result(self, result: Any, names: Sequence[str]) -> Any:
        positions = itertools.count()

        def visit(tensor: Any, name: str) -> Any:
            if any(_view_base(tensor) is _view_base(marked) for _, marked, _ in self._inputs):
                warnings.warn(
                    f"the result of {self._function!r} shares memory with an argument, and in the export it does not. "
                    "The model is wrong if either is changed in place afterwards and the other is then read.",
                    stacklevel=2,
                )
            return self._emit(tensor, type="output", id=next(positions), name=name)

        if len(names) > 1 and (items := _items(result)):
            if len(names) == len(items):  # every item has a name, so drop those of items without tensors
                names = [name for name, (_, item) in zip(names, items, strict=True) if self._holds_tensor(item)]
            return self._name_items(result, iter(names), visit, in_place=False)
        return self._map(result, names[0] if names else "", visit, in_place=False)

    def restore_containers(self) -> None:
        """Put the unmarked tensors back into the caller's lists and dicts.

        Those containers were modified instead of copied, because the function may add items to them.
        """
        for container, key, original, marked in reversed(self._swaps):
            if dict(_items(container)).get(key) is marked:
                container[key] = original

    def propagate_mutations(self) -> None:
        """Copy in-place changes from the marked arguments back to the caller's tensors, since marking copied them."""
        for original, marked, version in self._inputs:
            if marked._version != version:
                original.copy_(marked)

    def _name_items(self, container: Any, names: Iterator[str], visit: _Visit, in_place: bool) -> Any:
        """Visit the tensors in a container, using the next of `names` for each item that holds any."""
        named = {key: next(names, "") for key, item in _items(container) if self._holds_tensor(item)}
        return self._replace(container, named, visit, in_place)

    def _map(self, value: Any, name: str, visit: _Visit, in_place: bool) -> Any:
        """Replace each tensor nested in a value with `visit(tensor, name)`, appending its path to the name."""
        if isinstance(value, self._tensor):
            return visit(value, name)
        named = {key: name and f"{name}.{key}" for key, item in _items(value) if self._holds_tensor(item)}
        return self._replace(value, named, visit, in_place)

    def _replace(self, container: Any, names: dict[Any, str], visit: _Visit, in_place: bool) -> Any:
        new = {key: self._map(container[key], name, visit, in_place) for key, name in names.items()}
        if not new:
            return container
        if isinstance(container, tuple):
            items = [new.get(position, item) for position, item in enumerate(container)]
            return getattr(type(container), "_make", type(container))(items)
        result = container if in_place else copy.copy(container)
        for key, item in new.items():
            if in_place:
                self._swaps.append((container, key, container[key], item))
            result[key] = item
        return result

    def _holds_tensor(self, value: Any) -> bool:
        return isinstance(value, self._tensor) or any(self._holds_tensor(item) for _, item in _items(value))


def _names_by_parameter(signature: inspect.Signature, names: Sequence[str]) -> dict[str, str]:
    """Map parameters to input names if the pairing is unambiguous. Otherwise return an empty dict.

    A fixed pairing keeps a name from shifting to the next argument when its own is not a tensor, such as None or a
    size.
    """
    keys = [key for key in signature.parameters if key not in ("self", "cls")]
    if any(parameter.kind in _VARIADIC for parameter in signature.parameters.values()):
        return {}
    if len(names) == len(keys):
        return dict(zip(keys, names, strict=True))
    return {name: name for name in names} if [key for key in keys if key in names] == list(names) else {}


def _view_base(tensor: Any) -> Any:
    """Return the tensor that this one is a view of, or the tensor itself if it is not a view."""
    return tensor if tensor._base is None else tensor._base


def _items(value: Any) -> list[tuple[Any, Any]]:
    if isinstance(value, MutableMapping):
        return list(value.items())
    return list(enumerate(value)) if isinstance(value, list | tuple) else []
