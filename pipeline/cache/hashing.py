"""The hashes of files. No hash outlives its run, so a file's size and times are never trusted between two."""

from __future__ import annotations

import hashlib
import json
import os
import weakref
from pathlib import Path

from onnxchain.loaders.graph.weights import SourceFile, Span


class NoKeyError(Exception):
    """A result follows from something that no key can capture. The message says what."""


def digest_of(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def file_state(stat: os.stat_result) -> tuple[int, ...]:
    """It changes whenever the file does, since no writer can put the change time back."""
    return stat.st_dev, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


class FileDigests:
    """Open files by their content."""

    def __init__(self) -> None:
        self._by_state: dict[tuple[int, ...], str] = {}
        self._digests: weakref.WeakKeyDictionary[SourceFile, str] = weakref.WeakKeyDictionary()
        self._open: weakref.WeakValueDictionary[str, SourceFile] = weakref.WeakValueDictionary()

    def digest(self, file: SourceFile) -> str:
        """The hash of the bytes that the file gives, even if another has taken its name since."""
        if file not in self._digests:
            with file.opened() as descriptor:
                now = os.fstat(descriptor)
            file.check_unchanged()
            state = file_state(now)
            if state not in self._by_state:
                digest = hashlib.sha256()
                for part in Span(file, 0, file.size).chunks() if file.size else ():
                    digest.update(part)
                self._by_state[state] = digest.hexdigest()
            self._digests[file] = self._by_state[state]
            self._open[self._digests[file]] = file
        return self._digests[file]

    def find(self, digest: str, path: Path, hold: bool) -> SourceFile:
        """A file with this content: one that is open already, or else the one at the path."""
        file = self._open.get(digest) or SourceFile(path, hold)
        if self.digest(file) != digest:
            raise ValueError(f"{path} has changed")
        return file

    def content(self, path: Path) -> object:
        """What stands for a file, or for a folder with all that is in it."""
        try:
            if path.is_dir():
                return {str(p.relative_to(path)): self.content(p) for p in sorted(path.rglob("*")) if p.is_file()}
            if path.is_file():
                return [path.suffix, self.digest(SourceFile(path))]
        except OSError as error:
            raise NoKeyError(f"{path} cannot be read") from error
        raise NoKeyError(f"there is no file {path}")
