"""Lazy packages, which import each public name on first use.

A package lists its public names once, as imports under `if TYPE_CHECKING:` in its `__init__.py`. Type checkers follow
those imports, and `exports` parses the same lines at run time.
"""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from types import ModuleType


@functools.cache
def exports(package: str) -> dict[str, str]:
    """Map each name that a package exports to the module that defines it."""
    found: dict[str, str] = {}
    for module, name in _declared_imports(package):
        found |= exports(module) if name == "*" else {name: module}
    return found


@functools.cache
def _declared_imports(package: str) -> list[tuple[str, str]]:
    """Return the module and name of each import under `if TYPE_CHECKING:` in a package's `__init__.py`."""
    import ast

    with open(str(importlib.import_module(package).__file__), "rb") as file:
        blocks = [block for block in ast.parse(file.read()).body if isinstance(block, ast.If)]
    lines = [line for block in blocks for line in block.body if isinstance(line, ast.ImportFrom)]
    return [(str(line.module), alias.name) for line in lines for alias in line.names]


def is_built_in(kind: type) -> bool:
    """Return whether onnxchain exports this class. A user's subclass of an exported class does not count."""
    return getattr(sys.modules["onnxchain"], kind.__name__, None) is kind


class _LazyPackage(ModuleType):
    """A package whose exported names take precedence over its submodules.

    Python binds each submodule to its package on import. That would replace the function `comparators.locate` by
    the package of the same name.
    """

    def __setattr__(self, name: str, value: object) -> None:
        if not isinstance(value, ModuleType) or all(name != own for _, own in _declared_imports(self.__name__)):
            super().__setattr__(name, value)


def attach(package: str) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """Make a package lazy, and return the `__getattr__` and `__dir__` that its `__init__.py` must define."""

    sys.modules[package].__class__ = _LazyPackage

    def get(name: str) -> object:
        if name == "__all__":
            return names()
        if name.startswith("__") or name not in exports(package):
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        value = getattr(importlib.import_module(exports(package)[name]), name)
        setattr(sys.modules[package], name, value)
        return value

    def names() -> list[str]:
        return sorted(exports(package))

    return get, names
