"""Converting the entries of a config into the typed arguments of a dataclass."""

from __future__ import annotations

import functools
import os
import re
import types
import typing
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from onnx import ModelProto

from onnxchain import _system
from onnxchain.arguments import members
from onnxchain.comparators.metrics.tolerance import Tolerance, parse_tolerances
from onnxchain.loaders import hub
from onnxchain.loaders.frameworks.torch_module import TorchModule
from onnxchain.loaders.graph.target import TargetSource
from onnxchain.pipeline.config.declarations import dataclasses_in, parameters
from onnxchain.pipeline.config.document import Entry
from onnxchain.runners.base import Backend
from onnxchain.runners.inputs.spec import Inputs

_T = TypeVar("_T")


@dataclass(frozen=True)
class Binder:
    """Creates steps, runners and other dataclasses from config entries, guided by the type hints of their fields."""

    folder: Path
    """The folder that relative paths are resolved against."""
    find_model: Callable[[Entry], object]
    """Resolves a model's name or path to its chain."""
    find_runner: Callable[[Entry], Backend]
    """Resolves a runner's name, or a mapping with a `type`, to a backend."""

    def build(self, declaration: type[_T], entry: Entry, what: str, *leading: Any, inputs: Inputs | None = None) -> _T:
        """Create a `declaration` with the arguments in `entry`. `what` names it in error messages.

        For a step, a scalar or a list is taken as the first argument, and `leading` is the chain to append the step to.
        A step that takes feeds, and has no such entry, gets the shared `inputs`.
        """
        declared = parameters(declaration)
        if declared and entry.value is not None and not isinstance(entry.value, dict) and _is_step(declaration):
            first = next(iter(declared.values()))
            if isinstance(entry.value, bool) or bool in members(first.hint):
                raise entry.error(
                    f"{what} takes its arguments by name. To switch a step off, leave it out of the list."
                )
            given = {first.name: entry}
        else:
            given = entry.mapping(what, declared, "argument" if _is_step(declaration) else "key")
        arguments = {name: inputs for name, each in declared.items() if inputs and Inputs in members(each.hint)}
        for parameter in declared.values():
            is_previous_step = leading and parameter.name == getattr(declaration, "source_keyword", None)
            if parameter.is_required and parameter.name not in given | arguments and not is_previous_step:
                raise entry.error(f"{what} needs {parameter.name!r}.")
        for name, item in given.items():
            arguments[name] = self.convert(item, declared[name].hint, f"{name!r} of {what}")
        with entry.blamed():
            return typing.cast(_T, leading[0].then(declaration, **arguments)) if leading else declaration(**arguments)

    def convert(self, entry: Entry, hint: Any, what: str) -> Any:
        """Convert an entry to the type `hint`. `what` names it in error messages."""
        kinds = list(members(hint))
        if entry.value is None and type(None) in kinds:
            return None
        if ModelProto in kinds or TorchModule in kinds:
            return self.find_model(entry)
        if (Backend in kinds or TargetSource in kinds) and not isinstance(entry.value, list):
            return entry.value if entry.value in kinds else self.find_runner(entry)  # the hint may list other names
        if Tolerance in kinds:
            with entry.blamed():
                return {name: self._with_script_paths(one) for name, one in parse_tolerances(entry.plain()).items()}
        if typing.get_origin(hint) in (Sequence, list) and (items := dataclasses_in(typing.get_args(hint)[0])):
            return [self.build(items[0], item, what) for item in entry.items()]
        nested = dataclasses_in(hint)
        if nested and (isinstance(entry.value, dict) or hint in nested):
            return self.build(nested[0], entry, what)
        value = _validate(entry, hint, what)
        return self._resolved(value) if os.PathLike in kinds else value

    def path(self, text: str) -> str:
        """Resolve a path against the config's folder. A Hub address is returned unchanged."""
        if hub.is_address(text):
            return text
        return str(self.folder / os.path.expanduser(text)) + ("/" if _system.ends_with_separator(text) else "")

    def _with_script_paths(self, tolerance: Tolerance) -> Tolerance:
        return replace(tolerance, metrics=[replace(m, script=self.path(str(m.script))) for m in tolerance.metrics])

    def _resolved(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._resolved(item) for item in value]
        return self.path(os.fspath(value)) if isinstance(value, str | os.PathLike) else value


def _is_step(declaration: type) -> bool:
    return hasattr(declaration, "then")


@functools.cache
def adapter(hint: Any) -> Any:
    """Return the pydantic `TypeAdapter` for a type hint."""
    import pydantic  # slow to import, and a chain of steps without arguments never needs it

    config = pydantic.ConfigDict(coerce_numbers_to_str=True, arbitrary_types_allowed=True)
    return pydantic.TypeAdapter(hint, config=config)


def _validate(entry: Entry, hint: Any, what: str) -> Any:
    value = entry.plain()
    is_union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    if isinstance(value, str) and (hint is str or (is_union and str in typing.get_args(hint))):
        return value  # pydantic would do the same, and this saves `apply` from importing it for the output path
    # Where a list is expected, a single value counts as a list of one.
    attempts = [value] if value is None or isinstance(value, list) else [value, [value]]
    problems: list[Any] = []
    for attempt in attempts:
        try:
            return adapter(hint).validate_python(attempt)
        except ValueError as error:
            problems = problems or error.errors()  # type: ignore[attr-defined]
    depth = max(len(problem["loc"]) for problem in problems)
    deepest = [problem for problem in problems if problem["input"] != value and len(problem["loc"]) == depth]
    shown = deepest or problems
    wanted = dict.fromkeys(_expectation(problem["msg"]) for problem in shown)
    raise entry.error(f"{what} cannot take {shown[0]['input']!r}. It should be {' or '.join(wanted)}.")


def _expectation(message: str) -> str:
    """Reword a pydantic error message so that it completes the sentence "It should be ..."."""
    if "Sequence" in message:
        return "a list"
    if message.startswith(("Field required", "Tuple should")):
        return "a list of another length"
    expected = re.split(", unable|, got", message.removeprefix("Input should be "))[0]
    return expected.replace("a valid ", "a ").replace("a int", "an int")
