"""Find a worker's interpreter, and describe a backend so that the worker can recreate it."""

from __future__ import annotations

import dataclasses
import itertools
import os
import shutil
import sys
from pathlib import Path
from typing import Any

from onnxchain import _system
from onnxchain.errors import InputError
from onnxchain.loaders.base import FilePath
from onnxchain.runners.array_json import pack
from onnxchain.runners.base import Backend


def find_interpreter(python: FilePath) -> str:
    """Return the absolute path of the interpreter that `python` names, directly or as an environment's folder.

    Symbolic links are not resolved, since a virtual environment's interpreter is one.
    """
    path = Path(python).expanduser()
    for candidate in [path / name for name in _system.INTERPRETERS] if path.is_dir() else [os.path.expanduser(python)]:
        if found := shutil.which(os.fspath(candidate)):
            return os.path.abspath(found)
    raise InputError(f"python: {python} is neither an interpreter nor the folder of an environment.")


def backend_spec(backend: Backend, is_foreign: bool) -> dict[str, Any] | None:
    """Describe a backend's class and options for a new interpreter.

    Return None if that interpreter could not import the class, or if the options cannot be serialized. `is_foreign`
    means that the interpreter belongs to another environment.
    """
    backend_class = type(backend)
    base_fields = {field.name for field in dataclasses.fields(Backend)}
    names = [field.name for field in dataclasses.fields(backend) if field.init and field.name not in base_fields]
    options = {name: getattr(backend, name) for name in names}
    ancestors = itertools.accumulate(backend_class.__module__.split("."), "{}.{}".format)
    package = next((name for name in ancestors if getattr(sys.modules.get(name), "__file__", None)), None)
    if package in (None, "__main__") or "<locals>" in backend_class.__qualname__:
        return None
    try:
        pack(options, {})
    except InputError:
        return None
    return {
        "package": package,
        "package_file": sys.modules[str(package)].__file__,
        "module": backend_class.__module__,
        "class": backend_class.__qualname__,
        "options": options,
        "sys_path": [] if is_foreign else [os.path.abspath(entry) for entry in sys.path],
    }
