"""Hashing files for cache keys. Hashes last for one run, so sizes and timestamps are never trusted across runs."""

from __future__ import annotations

import hashlib
import json
import os
import weakref
from collections.abc import Iterable
from pathlib import Path

from onnxchain.loaders.graph.weights import SourceFile, Span


class NoKeyError(Exception):
    """A result cannot be cached, because it depends on something that a key cannot capture. The message says what."""


def digest_of(*parts: object) -> str:
    """Return the SHA-256 of some JSON-serializable values."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def digest_of_bytes(parts: Iterable[bytes | memoryview]) -> str:
    """Return the SHA-256 of some data that comes in parts."""
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()


def file_state(stat: os.stat_result) -> tuple[int, ...]:
    """Return a value that changes whenever the file does. It includes the ctime, which a writer cannot set back."""
    return stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


class FileDigests:
    """Hashes each file once, and finds open files by their hash."""

    def __init__(self) -> None:
        self._by_state: dict[tuple[int, ...], str] = {}
        self._digests: weakref.WeakKeyDictionary[SourceFile, str] = weakref.WeakKeyDictionary()
        self._open: weakref.WeakValueDictionary[str, SourceFile] = weakref.WeakValueDictionary()

    def digest(self, file: SourceFile) -> str:
        """Return the hash of an open file's content, even if another file has since replaced it at its path."""
        if file not in self._digests:
            file.check_unchanged()
            state = file_state(file.stat)
            if state not in self._by_state:
                self._by_state[state] = digest_of_bytes(Span(file, 0, file.size).chunks() if file.size else ())
            self._digests[file] = self._by_state[state]
            self._open[self._digests[file]] = file
        return self._digests[file]

    def find(self, digest: str, path: Path, hold: bool) -> SourceFile:
        """Return an open file with this digest, or else open `path`. Raise ValueError if its content differs."""
        file = self._open.get(digest) or SourceFile(path, hold)
        if self.digest(file) != digest:
            raise ValueError(f"{path} has changed")
        return file

    def content(self, path: Path) -> object:
        """Return a JSON value that identifies the content of a file, or of all files in a folder."""
        try:
            if path.is_dir():
                return {str(p.relative_to(path)): self.content(p) for p in sorted(path.rglob("*")) if p.is_file()}
            if path.is_file():
                return [path.suffix, self.digest(SourceFile(path))]
        except OSError as error:
            raise NoKeyError(f"{path} cannot be read") from error
        raise NoKeyError(f"there is no file {path}")
