"""The on-disk layout of the cache, which several runs may use at once.

    entries/KEY   a line with the entry's hash, then JSON that lists its blobs. The mtime is the time of last use.
    blobs/HASH    bytes, named by their SHA-256
    claim-KEY     locked while a process works on that entry, so that others wait for its result
    runs/ID/      the unfinished files of one run, and a file that the run keeps locked until it ends

Files are put in place by an atomic rename, and are verified against their hash whenever they are read.
"""

from __future__ import annotations

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, TypeVar

from onnxchain import _system
from onnxchain.loaders.graph.weights import locked

_T = TypeVar("_T")
FORMAT = 1
ALIVE = "alive"
CLAIM = "claim-"
LOCK = "lock"
"""The file that is locked while entries are added or removed."""


@dataclass(frozen=True)
class Store:
    """Reads and writes the entries and blobs of a cache folder."""

    root: Path
    scratch: Path | None = None
    """This run's folder for unfinished files. If it is None, the store is read-only."""

    def read(self, key: str) -> Any:
        """Return an entry's content and mark it as recently used. Return None if it is missing or damaged."""
        path = self.root / "entries" / key
        entry = read_entry(path)
        if entry and self.scratch:
            with suppress(OSError):
                os.utime(path)
        return entry and entry["content"]

    def blob(self, digest: str) -> Path:
        """Return the path of the blob with this hash."""
        return self.root / "blobs" / digest

    def read_blob(self, digest: str) -> bytes:
        """Return a blob's data. Raise ValueError if it does not match its hash."""
        with self.open_blob(digest) as file:
            return file.read()

    def open_blob(self, digest: str) -> IO[bytes]:
        """Open a blob for reading. Raise ValueError if it does not match its hash."""
        file = open(self.blob(digest), "rb")  # noqa: SIM115
        if hashlib.file_digest(file, "sha256").hexdigest() != digest:
            file.close()
            raise ValueError(f"the blob {digest} is damaged")
        file.seek(0)
        return file

    @contextmanager
    def draft(self) -> Iterator[PendingEntry]:
        """Yield a new entry to fill in. Its files are deleted on exit unless it was committed."""
        draft = PendingEntry(self)
        try:
            yield draft
        finally:
            for path in draft.files:
                path.unlink(missing_ok=True)

    @contextmanager
    def claimed(self, key: str) -> Iterator[None]:
        """Lock a key, waiting for any process that holds it. The lock only avoids duplicate work, so it is optional."""
        claim = self.root / f"{CLAIM}{key}"
        with locked(claim, required=False):
            try:
                yield
            finally:
                with suppress(OSError):
                    claim.unlink()


@dataclass
class PendingEntry:
    """An entry that is being written. Other runs see it only after `commit`."""

    store: Store
    files: list[Path] = field(default_factory=list)
    blobs: dict[str, Path | None] = field(default_factory=dict)
    """The blobs that the entry needs, by hash. The value is a new file, or None if the store already has the blob."""

    def add(self, parts: Iterable[bytes | memoryview]) -> str:
        """Add a blob and return its hash."""
        path, digest = self._write(parts)
        self.blobs[digest] = path
        return digest

    def add_written(self, write: Callable[[IO[bytes]], _T]) -> tuple[str, _T]:
        """Add a blob that a function writes to a file. Return its hash, and what the function returned."""
        path, _ = self._write([])
        with open(path, "r+b") as file:
            result = write(file)
            file.seek(0)
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        self.blobs[digest] = path
        return digest, result

    def commit(self, key: str, content: object) -> None:
        """Move the blobs and the entry into the store, under `key`."""
        body = json.dumps({"format": FORMAT, "key": key, "blobs": sorted(self.blobs), "content": content}).encode()
        entry, _ = self._write([hashlib.sha256(body).hexdigest().encode(), b"\n", body])
        self.files.remove(entry)  # if the commit is interrupted, this file stays behind for `prune` to find
        with locked(self.store.root / LOCK):
            for folder in ("blobs", "entries"):
                (self.store.root / folder).mkdir(exist_ok=True)
            for digest, path in self.blobs.items():
                # Never replace an intact blob: a backend may be reading it by its path.
                if path and not _has_digest(self.store.blob(digest), digest):
                    _system.replace(path, self.store.blob(digest))
            _system.replace(entry, self.store.root / "entries" / key)

    def _write(self, parts: Iterable[bytes | memoryview]) -> tuple[Path, str]:
        assert self.store.scratch is not None
        path, digest = self.store.scratch / os.urandom(8).hex(), hashlib.sha256()
        self.files.append(path)
        with open(path, "xb") as file:
            for part in parts:
                digest.update(part)
                file.write(part)
        return path, digest.hexdigest()


def read_entry(path: Path) -> Any:
    """Parse an entry file. Return None if it is missing, damaged or in another format."""
    try:
        digest, _, body = path.read_bytes().partition(b"\n")
    except OSError:
        return None
    entry = json.loads(body) if hashlib.sha256(body).hexdigest().encode() == digest else {}
    return entry if (entry.get("format"), entry.get("key")) == (FORMAT, path.name) else None


@contextmanager
def running(root: Path) -> Iterator[Path]:
    """Yield a locked folder for a run's unfinished files.

    If the run is killed, the next run finds the folder unlocked and cleans it up.
    """
    folder = root / "runs" / os.urandom(8).hex()
    folder.parent.mkdir(parents=True, exist_ok=True)
    alive = ExitStack()
    with locked(root / LOCK):
        folder.mkdir()
        alive.enter_context(locked(folder / ALIVE))
    try:
        yield folder
    finally:
        alive.close()
        # Keep what a killed worker or an interrupted commit left: it tells `prune` to look for blobs without an entry.
        if [path.name for path in folder.glob("*")] == [ALIVE]:
            shutil.rmtree(folder, ignore_errors=True)


def _has_digest(path: Path, digest: str) -> bool:
    with suppress(OSError), open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == digest
    return False
