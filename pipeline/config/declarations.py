"""Finding steps by name, and reading the fields of their dataclasses.

A step's dataclass is the single source of its YAML form, its argument validation and its help text.
"""

from __future__ import annotations

import ast
import dataclasses
import functools
import importlib
import inspect
import itertools
import textwrap
import typing
from collections.abc import Callable
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any

from onnxchain import _lazy
from onnxchain.arguments import default_of
from onnxchain.errors import InputError, did_you_mean
from onnxchain.loaders.base import Loader, Transform

_GROUP = "onnxchain.steps"
_PACKAGES = ("onnxchain.loaders", "onnxchain.comparators")
_hints: Callable[[type], dict[str, Any]] = functools.cache(typing.get_type_hints)


@dataclass(frozen=True)
class Parameter:
    """A dataclass field that a config can set."""

    name: str
    hint: Any
    default: Any
    """`dataclasses.MISSING` if it is required."""

    @property
    def is_required(self) -> bool:
        return self.default is dataclasses.MISSING


def parameters(declaration: type) -> dict[str, Parameter]:
    """Return the fields that a config can set, by name. A step's input model is not one of them."""
    hints = _hints(declaration)
    fields = [field for field in dataclasses.fields(declaration) if field.init and "python_only" not in field.metadata]
    own = fields[1:] if takes_input(declaration) else fields
    return {field.name: Parameter(field.name, hints[field.name], default_of(field)) for field in own}


def takes_input(step: type) -> bool:
    """Whether a step's first argument is the result of the step before it."""
    if not issubclass(step, Loader) or takes_input_optionally(step):
        return False
    first = [field.name for field in dataclasses.fields(step)][:1]  # type: ignore[arg-type]
    return step.sources is not Loader.sources or first == ["model"]


def dataclasses_in(hint: Any) -> list[type]:
    """Return the dataclasses among a hint's type arguments, or the hint itself if it is a dataclass."""
    return [m for m in typing.get_args(hint) or [hint] if isinstance(m, type) and dataclasses.is_dataclass(m)]


def takes_input_optionally(step: type) -> bool:
    """Whether a step can come first in a chain, and also after another."""
    return getattr(step, "source_keyword", None) is not None


def paragraphs(declaration: type) -> list[str]:
    """Return the paragraphs of a class's docstring, each on one line. The first is its summary."""
    return [" ".join(paragraph.split()) for paragraph in (inspect.getdoc(declaration) or "").split("\n\n")]


def field_docs(declaration: type) -> dict[str, str]:
    """Return the docstring of each field. They are parsed from the source, since Python discards them at run time."""
    docs = {}
    for owner in filter(dataclasses.is_dataclass, reversed(declaration.__mro__)):
        definition = ast.parse(textwrap.dedent(inspect.getsource(owner))).body[0]
        for line, following in itertools.pairwise(getattr(definition, "body", [])):
            match line, following:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(value=ast.Constant(value=str(doc))):
                    docs[name] = " ".join(doc.split())
    return docs


def find_step(name: str) -> type:
    """Return the step class with this name, built in or from a plugin. Raise `InputError` if there is none."""
    if found := _built_in_step(name):
        return found
    for entry in entry_points(group=_GROUP, name=name):
        if not _is_step(found := entry.load()):
            raise InputError(f"the step {name!r} ({entry.value}) is not a dataclass derived from Loader.")
        return typing.cast(type, found)
    raise InputError(f"unknown step {name!r}.{did_you_mean(name, step_names())}")


def step_names() -> list[str]:
    """Return the sorted names of all built-in and plugin steps."""
    exported = (name for package in _PACKAGES for name in _lazy.exports(package))
    return sorted({*filter(_built_in_step, exported), *entry_points(group=_GROUP).names})


def _built_in_step(name: str) -> type | None:
    for package in _PACKAGES:
        if name in _lazy.exports(package) and _is_step(found := getattr(importlib.import_module(package), name)):
            return typing.cast(type, found)
    return None


def _is_step(found: object) -> bool:
    is_loader = isinstance(found, type) and issubclass(found, Loader)
    return is_loader and dataclasses.is_dataclass(found) and found is not Transform
