"""What a new interpreter must be told in order to make a backend's runner."""

from __future__ import annotations

import dataclasses
import itertools
import os
import shutil
import sys
from pathlib import Path
from typing import Any

from onnxchain.errors import InputError
from onnxchain.loaders.base import FilePath
from onnxchain.runners.array_json import pack
from onnxchain.runners.base import Backend
from onnxchain.runners.onnxrt import OnnxrtBackend


def find_interpreter(python: FilePath) -> str:
    """The program that `python` stands for. Links stay, since a virtual environment's interpreter is one."""
    path = Path(python).expanduser()
    if found := shutil.which(path / "bin" / "python" if path.is_dir() else os.path.expanduser(python)):
        return os.path.abspath(found)
    raise InputError(f"python: {python} is neither an interpreter nor the folder of an environment.")


def backend_spec(backend: Backend, is_foreign: bool) -> dict[str, Any] | None:
    """The backend's class and options, or None if another interpreter could not find the one or read the other."""
    kind = type(backend)
    own = {field.name for field in dataclasses.fields(Backend)}
    options = {f.name: getattr(backend, f.name) for f in dataclasses.fields(backend) if f.init and f.name not in own}
    ancestors = itertools.accumulate(kind.__module__.split("."), "{}.{}".format)
    package = next((name for name in ancestors if getattr(sys.modules.get(name), "__file__", None)), None)
    if package in (None, "__main__") or "<locals>" in kind.__qualname__ or not _can_pack(options):
        return None
    return {
        "bare": is_foreign and kind is OnnxrtBackend,
        "package": package,
        "package_file": sys.modules[str(package)].__file__,
        "module": kind.__module__,
        "class": kind.__qualname__,
        "options": options,
        "sys_path": [] if is_foreign else [os.path.abspath(entry) for entry in sys.path],
    }


def _can_pack(value: object) -> bool:
    try:
        pack(value, {})
    except InputError:
        return False
    return True
