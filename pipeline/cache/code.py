"""The part of a cache key that identifies the code, the installed libraries and the machine."""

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

from onnxchain import _system
from onnxchain._version import __version__
from onnxchain.loaders.evaluation import IMPORT_TIME
from onnxchain.pipeline.cache.hashing import NoKeyError, digest_of

_CORE_DISTRIBUTIONS = re.compile(r"onnx(?!chain)|ort_|numpy|ml_dtypes|protobuf|openvino|sympy", re.IGNORECASE)
_LIBRARIES = ("onnx", "onnxruntime", "openvino", "numpy")
_ENV_PREFIXES = ("ORT_", "OV_", "OPENVINO_", "ONEDNN_", "DNNL_", "MLAS_", "NPY_", "OPENBLAS_CORETYPE", "TF_", "KERAS_")
_CPU_INFO = re.compile(r"^(?:model name|flags|Features|CPU part)\s*:.*$", re.MULTILINE)
_THIS_PROCESS = os.urandom(16).hex()


class CodeDigests:
    """Digests of source code and installed packages, each computed once per run."""

    def __init__(self) -> None:
        self._packages: dict[str, str] = {}

    def of(self, declaration: type) -> str:
        """Return the digest of the code behind a step or runner class.

        For a class from another package, it also covers that package's source and every installed distribution.
        """
        modules = {base.__module__.partition(".")[0] for base in declaration.__mro__} - {"onnxchain"}
        third_party = sorted(modules - sys.stdlib_module_names)
        for name in third_party:
            if name not in self._packages:
                self._packages[name] = _source_digest(_with_imports(name))
        covers_all = third_party or getattr(declaration, "uses_framework", False)
        packages = [self._packages[name] for name in third_party]
        return digest_of(self.own, packages, self._all_distributions if covers_all else None)

    @cached_property
    def source(self) -> str:
        """The digest of onnxchain's source on disk. It is the same for every installation of one version."""
        return _source_digest(self._own_files, as_loaded=False)

    @cached_property
    def own(self) -> str:
        """The digest of onnxchain's source, its core libraries, and the CPU and settings that affect rounding."""
        settings = sorted((k, v) for k, v in os.environ.items() if k.startswith(_ENV_PREFIXES) and "TELEMETRY" not in k)
        specs = map(importlib.util.find_spec, _LIBRARIES)
        init_files = [Path(spec.origin) for spec in specs if spec and spec.origin]
        return digest_of(
            __version__,
            _source_digest([*self._own_files, *init_files]),
            [_distribution_id(folder) for folder in self._installed if _CORE_DISTRIBUTIONS.match(folder.name)],
            [platform.python_version(), platform.system(), platform.machine(), _processor(), settings],
        )

    @cached_property
    def _own_files(self) -> list[Path]:
        # In a clone without symbolic links, the sub-packages are not inside the package's folder.
        files = sorted(Path(_system.__file__).parent.glob("*.py"))
        for name in ("comparators", "loaders", "pipeline", "runners"):
            files += (path for path in _package_files(f"onnxchain.{name}") if path.suffix == ".py")
        return files

    @cached_property
    def _all_distributions(self) -> str:
        return digest_of([_distribution_id(folder) for folder in self._installed])

    @cached_property
    def _installed(self) -> list[Path]:
        found = {folder for entry in sys.path for folder in Path(entry).absolute().glob("*.dist-info")}
        return sorted(found, key=lambda folder: (folder.name, folder))


def _distribution_id(folder: Path) -> list[str]:
    """Return a distribution's name and version, and a digest of the file hashes in its RECORD."""
    record = b""
    with suppress(OSError):
        record = (folder / "RECORD").read_bytes()
    # Skip scripts: they contain their environment's path, so they differ between installations of one release.
    lines = sorted(line for line in record.splitlines() if b"sha256=" in line and not line.startswith(b".."))
    return [folder.name, hashlib.sha256(b"".join(lines)).hexdigest()]


def _processor() -> list[str]:
    try:
        return sorted(set(_CPU_INFO.findall(Path("/proc/cpuinfo").read_text())))
    except OSError:
        return [platform.node()]


def _source_digest(paths: list[Path], as_loaded: bool = True) -> str:
    digest = hashlib.sha256()
    try:
        for path in paths:
            digest.update(os.fsencode(path.name) + hashlib.sha256(path.read_bytes()).digest())
            # A file changed since import may differ from the running code, so no other process may reuse the results.
            if as_loaded and _system.last_change(path) > IMPORT_TIME:
                digest.update(_THIS_PROCESS.encode())
    except OSError as error:
        raise NoKeyError(f"the code in {error.filename} cannot be read") from error
    return digest.hexdigest()


def _package_files(name: str) -> list[Path]:
    """Return the files of a package or module."""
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
    """Return a package's files and, transitively, those of its imports that are not in site-packages."""
    files, seen = _package_files(name), {name, "onnxchain", *sys.stdlib_module_names}
    if not files:
        raise NoKeyError(f"the code of {name} is in no file")
    for path in files:  # a worklist: the loop appends to it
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
