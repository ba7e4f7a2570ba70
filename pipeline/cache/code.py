"""What stands, in a key, for the code that does the work and the machine that it runs on."""

from __future__ import annotations

import ast
import hashlib
import importlib.util
import os
import platform
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from onnxchain._version import __version__
from onnxchain.loaders.evaluation import IMPORT_TIME
from onnxchain.pipeline.cache.hashing import NoKeyError, digest_of

_CORE = re.compile(r"onnx(?!chain)|ort_|numpy|ml_dtypes|protobuf|openvino|sympy", re.IGNORECASE)
_LIBRARIES = ("onnx", "onnxruntime", "openvino", "numpy")
_SETTINGS = ("ORT_", "OV_", "OPENVINO_", "ONEDNN_", "DNNL_", "MLAS_", "NPY_", "OPENBLAS_CORETYPE", "TF_", "KERAS_")
_CPU = re.compile(r"^(?:model name|flags|Features|CPU part)\s*:.*$", re.MULTILINE)
_THIS_PROCESS = os.urandom(16).hex()


class CodeDigests:
    """The code as it is during one run."""

    def __init__(self) -> None:
        self._packages: dict[str, str] = {}

    def of(self, declaration: type) -> str:
        """For a step or a runner. One from another package counts with its source and all that is installed."""
        modules = {base.__module__.partition(".")[0] for base in declaration.__mro__} - {"onnxchain"}
        foreign = sorted(modules - sys.stdlib_module_names)
        for name in foreign:
            if name not in self._packages:
                self._packages[name] = _source_digest(_with_imports(name))
        uses_more = foreign or getattr(declaration, "uses_framework", False)
        return digest_of(self.own, [self._packages[name] for name in foreign], self._everything if uses_more else None)

    @cached_property
    def source(self) -> str:
        """Our source as it is on disk, which is the same wherever one version is installed."""
        return _source_digest(self._own_files, as_loaded=False)

    @cached_property
    def own(self) -> str:
        """Our source, the libraries that it stands on, and what decides how they round."""
        settings = sorted((k, v) for k, v in os.environ.items() if k.startswith(_SETTINGS) and "TELEMETRY" not in k)
        heads = [Path(spec.origin) for name in _LIBRARIES if (spec := importlib.util.find_spec(name)) and spec.origin]
        return digest_of(
            __version__,
            _source_digest([*self._own_files, *heads]),
            [_release(folder) for folder in self._installed if _CORE.match(folder.name)],
            [platform.python_version(), platform.system(), platform.machine(), _processor(), settings],
        )

    @cached_property
    def _own_files(self) -> list[Path]:
        return [path for path in _package_files("onnxchain") if path.suffix == ".py"]

    @cached_property
    def _everything(self) -> str:
        return digest_of([_release(folder) for folder in self._installed])

    @cached_property
    def _installed(self) -> list[Path]:
        found = {folder for entry in sys.path for folder in Path(entry).absolute().glob("*.dist-info")}
        return sorted(found, key=lambda folder: (folder.name, folder))


def _release(folder: Path) -> list[str]:
    """A distribution's name and version, with the hashes of its files that the installer has noted."""
    record = b""
    with suppress(OSError):
        record = (folder / "RECORD").read_bytes()
    # Scripts hold the path of their environment, and so differ between two installations of the same.
    lines = sorted(line for line in record.splitlines() if b"sha256=" in line and not line.startswith(b".."))
    return [folder.name, hashlib.sha256(b"".join(lines)).hexdigest()]


def _processor() -> list[str]:
    try:
        return sorted(set(_CPU.findall(Path("/proc/cpuinfo").read_text())))
    except OSError:
        return [platform.node()]


def _source_digest(paths: list[Path], as_loaded: bool = True) -> str:
    digest = hashlib.sha256()
    try:
        for path in paths:
            digest.update(os.fsencode(path.name) + hashlib.sha256(path.read_bytes()).digest())
            # This process may be running the file as it was before, so what it makes must serve no other.
            if as_loaded and path.stat().st_ctime > IMPORT_TIME:
                digest.update(_THIS_PROCESS.encode())
    except OSError as error:
        raise NoKeyError(f"the code in {error.filename} cannot be read") from error
    return digest.hexdigest()


def _package_files(name: str) -> list[Path]:
    """The files of a top-level package or module."""
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        spec = None
    if spec is None or spec.submodule_search_locations is None:
        return [Path(spec.origin)] if spec and spec.has_location and spec.origin else []
    found: list[Path] = []
    for root in spec.submodule_search_locations:
        for folder, folders, names in os.walk(root, followlinks=True):
            folders[:] = sorted(name for name in folders if name != "__pycache__" and not name.startswith("."))
            found += (Path(folder, name) for name in sorted(names))
    return found


def _with_imports(name: str) -> list[Path]:
    """A package's files, and those of what it imports from outside the installed distributions."""
    files, seen = _package_files(name), {name, "onnxchain", *sys.stdlib_module_names}
    if not files:
        raise NoKeyError(f"the code of {name} is in no file")
    for path in files:  # it grows on the way
        for imported in _imports(path):
            if imported not in seen:
                seen.add(imported)
                files += (file for file in _package_files(imported) if not _is_installed(file))
    return files


def _is_installed(path: Path) -> bool:
    return "site-packages" in path.parts or "dist-packages" in path.parts


def _imports(path: Path) -> Iterator[str]:
    with suppress(OSError, SyntaxError, ValueError):
        for node in ast.walk(ast.parse(path.read_bytes())) if path.suffix == ".py" else ():
            if isinstance(node, ast.Import):
                yield from (alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                yield node.module.partition(".")[0]
