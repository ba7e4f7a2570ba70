"""Evicting the least recently used cache entries, and cleaning up after runs that were killed."""

from __future__ import annotations

import math
import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from onnxchain.loaders.graph.weights import is_locked, locked, sweep_folder
from onnxchain.pipeline.byte_sizes import parse_size
from onnxchain.pipeline.cache.store import ALIVE, CLAIM, LOCK, read_entry

_LIMIT_VARIABLE = "ONNXCHAIN_CACHE_SIZE"
# The user may keep other files in the folder, so only names that match these patterns are touched.
_HASH = re.compile(r"[0-9a-f]{64}")
_RUN = re.compile(r"[0-9a-f]{16}")


@dataclass(frozen=True)
class Usage:
    """The number of results and TensorRT engines in the cache, and its total size."""

    entries: int
    engines: int
    bytes: int


def size_limit() -> int:
    """Return the cache's size limit in bytes: ONNXCHAIN_CACHE_SIZE, or 10 GB by default."""
    return parse_size(os.environ.get(_LIMIT_VARIABLE) or "10GB", _LIMIT_VARIABLE)


def usage(root: Path) -> Usage:
    entries, blobs, engines = (_files(root / name) for name in ("entries", "blobs", "engines"))
    return Usage(len(entries), len(engines), sum(stat.st_size for stat in (entries | blobs | engines).values()))


def prune(root: Path, limit: int, thorough: bool = False) -> None:
    """Remove the least recently used entries until the cache fits `limit`. Entries that a live run has used stay.

    `thorough` looks for damaged entries and unreferenced blobs even if the cache already fits.
    """
    sweep_folder(root / "engines")
    with locked(root / LOCK):
        starts = {run: _start_time(run) for run in root.glob("runs/*") if _RUN.fullmatch(run.name)}
        dead = [run for run, start in starts.items() if start is None]
        if thorough or dead or usage(root).bytes > limit:
            _evict(root, limit, min((start for start in starts.values() if start is not None), default=math.inf))
        for run in dead:
            shutil.rmtree(run, ignore_errors=True)
        for claim in root.glob(f"{CLAIM}*"):
            if _HASH.fullmatch(claim.name.removeprefix(CLAIM)) and not is_locked(claim):
                _remove(claim)


def _evict(root: Path, limit: int, in_use_since: float) -> None:
    blobs = {path.name: stat.st_size for path, stat in _files(root / "blobs").items()}
    kept: set[str] = set()
    total = 0
    files = _files(root / "entries") | _files(root / "engines")
    for path, stat in sorted(files.items(), key=lambda item: -item[1].st_mtime_ns):
        entry = read_entry(path) if path.parent.name == "entries" else {"blobs": []}
        needed = set(entry["blobs"]) - kept if entry else set()
        size = stat.st_size + sum(blobs.get(name, 0) for name in needed)
        if entry and all(name in blobs for name in needed) and (total + size <= limit or stat.st_mtime >= in_use_since):
            kept |= needed
            total += size
        else:
            _remove(path)
    for name in blobs.keys() - kept:
        _remove(root / "blobs" / name)


def _remove(path: Path) -> None:
    with suppress(FileNotFoundError, PermissionError):  # Windows keeps a file that is open, until a later run prunes
        path.unlink()


def _start_time(run: Path) -> float | None:
    """Return the time at which a run started, or None if it has ended."""
    with suppress(FileNotFoundError):
        return (run / ALIVE).stat().st_mtime if is_locked(run / ALIVE) else None
    return None


def _files(folder: Path) -> dict[Path, os.stat_result]:
    found = {}
    for path in folder.glob("*"):
        with suppress(FileNotFoundError):
            if _HASH.fullmatch(path.name):
                found[path] = path.stat()
    return found
