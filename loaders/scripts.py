"""A user's own function as a source or a step."""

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

_one_at_a_time = threading.RLock()
_beside: dict[Path, dict[str, ModuleType]] = {}
"""The modules that scripts have imported from their own folders."""


def call_script(path: FilePath, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Run a Python file, which may import those beside it, and call a function that it defines."""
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
        except SystemExit as error:  # which would end the whole run, and perhaps with 0
            raise StepError(f"{name!r} in {script} called sys.exit({error.code!r}).") from error


@contextmanager
def _importing_from(folder: Path) -> Iterator[None]:
    """The modules beside the scripts of other folders are put aside meanwhile, since the names may be the same."""
    with _one_at_a_time:
        for name, module in (item for other, kept in _beside.items() if other != folder for item in kept.items()):
            if sys.modules.get(name) is module:
                del sys.modules[name]
        own = _beside.setdefault(folder, {})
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
    spec = getattr(sys.modules[name], "__spec__", None)
    places = (spec.submodule_search_locations or [spec.origin or ""]) if spec else []
    return any(Path(place) in (folder / name, folder / f"{name}.py") for place in places)
