"""Calling a function from a user's Python file, with that file's folder on the import path."""

from __future__ import annotations

import runpy
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from onnxchain.errors import InputError, StepError, did_you_mean, one_line
from onnxchain.loaders.base import FilePath
from onnxchain.loaders.graph.io import require_file

_import_lock = threading.RLock()
_modules_by_folder: dict[Path, dict[str, ModuleType]] = {}
"""For each script folder, the modules that its scripts have imported from it, by name."""


def call_script(path: FilePath, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Run a Python file and call a function that it defines. The file may import modules from its own folder."""
    script = Path(path).expanduser()
    require_file(script)
    with _importing_from(script.resolve().parent):
        try:
            defined = runpy.run_path(str(script), run_name=f"onnxchain_script_{script.stem}")
        except (Exception, SystemExit) as error:
            raise InputError(f"{script} failed to load: {type(error).__name__}: {one_line(error)}") from error
        if name not in defined:
            functions = (key for key, value in defined.items() if callable(value))
            raise InputError(f"{script} defines no {name!r}.{did_you_mean(name, functions)}")
        if not callable(defined[name]):
            raise InputError(f"{name!r} in {script} is not a function.")
        try:
            return defined[name](*args, **kwargs)
        except SystemExit as error:  # it would end the whole run, possibly with exit code 0
            raise StepError(f"{name!r} in {script} called sys.exit({error.code!r}).") from error


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """Put a folder on `sys.path` while the block runs.

    Modules imported from the folders of other scripts are removed from `sys.modules`, because their names may clash
    with modules in this folder. They are restored when a script from their own folder runs again.
    """
    with _import_lock:
        foreign = (item for other, modules in _modules_by_folder.items() if other != folder for item in modules.items())
        for name, module in foreign:
            if sys.modules.get(name) is module:
                del sys.modules[name]
        own = _modules_by_folder.setdefault(folder, {})
        sys.modules.update(own)
        before = set(sys.modules).difference(own)
        sys.path.insert(0, str(folder))
        try:
            yield
        finally:
            sys.path.remove(str(folder))
            new = set(sys.modules) - before
            local = {name for name in new if "." not in name and _comes_from(folder, name)}
            own |= {name: sys.modules[name] for name in new if name.partition(".")[0] in local}


def _comes_from(folder: Path, name: str) -> bool:
    """Return whether an imported top-level module or package is located directly in the folder."""
    spec = getattr(sys.modules[name], "__spec__", None)
    places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    return any(Path(place) in (folder / name, folder / f"{name}.py") for place in places)
