"""Atomic file writes: a file appears either complete or not at all."""

from __future__ import annotations

import glob
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from onnxchain import _system
from onnxchain.errors import InputError, StepError
from onnxchain.loaders.graph.weights.file_ranges import Span, keep_readable
from onnxchain.loaders.graph.weights.locks import locked

TEMPORARY_PREFIX = ".onnxchain-"
"""The prefix of the name of every temporary file."""


class Staging:
    """Writes temporary files in a target's folder, and publishes them by renaming."""

    def __init__(self, target: Path, durable: bool) -> None:
        self._folder = target.parent
        # A hash, since the target's own name may already be as long as the file system allows.
        self._prefix = f"{TEMPORARY_PREFIX}{zlib.crc32(os.fsencode(target.name)):08x}-"
        self._durable = durable

    @contextmanager
    def new_file(self) -> Iterator[BinaryIO]:
        """Open a new temporary file, to be written within the `with` block."""
        with open(self._folder / f"{self._prefix}{os.urandom(6).hex()}", "xb") as file:
            yield file
            if self._durable:
                file.flush()
                os.fsync(file.fileno())

    def write(self, parts: Iterable[bytes | memoryview | Span]) -> Path:
        """Write the parts to a new temporary file, and return its path."""
        with self.new_file() as file:
            for part in parts:
                if isinstance(part, Span):
                    file.flush()
                    done = part.file.copy_to(file.fileno(), part.offset, part.length)
                    file.writelines(part.slice(done, part.length - done).chunks())
                else:
                    file.write(part)
        return Path(file.name)

    def duplicate(self, staged: Path) -> Path:
        """Copy a file to a new temporary file. A hard link would not work: onnx rejects hard-linked external data."""
        with staged.open("rb") as file:
            return self.write(iter(lambda: file.read(1 << 20), b""))

    def publish(self, staged: Path, final: Path, later: Iterable[Path] = ()) -> None:
        """Rename a temporary file to its final path, with the permissions of the file that it replaces.

        Models that are loaded from that file stay usable. `later` lists files that are about to be replaced too.
        """
        keep_readable([final, *later])
        final.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileNotFoundError):
            shutil.copymode(final, staged)
        try:
            _system.replace(staged, final)
        except PermissionError:
            staged.chmod(0o600)  # Windows would not remove a read-only file
            raise

    def sweep(self, needed: Callable[[], Iterable[str]]) -> None:
        """Remove the target's temporary files, including those left by a killed process, except the `needed` names."""
        if found := list(self._folder.glob(glob.escape(self._prefix) + "*")):
            keep = set(needed())
            for path in found:
                if path.name not in keep:
                    keep_readable([path])
                    path.unlink(missing_ok=True)


@contextmanager
def staging(target: Path, needed: Callable[[], Iterable[str]] = tuple, durable: bool = False) -> Iterator[Staging]:
    """Lock the target's folder against other writers, and yield a `Staging` for the target.

    Temporary files are removed before and after the block, except those whose names `needed` returns. `durable` calls
    fsync on each file, so that even a power cut leaves either the old content or the new.
    """
    if target.is_dir():
        raise InputError(f"cannot write {target}: it is a folder. Give the path of a file.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with locked(target.parent, required=False):
            stage = Staging(target, durable)
            stage.sweep(needed)
            try:
                yield stage
            finally:
                stage.sweep(needed)
    except OSError as error:
        raise StepError(f"cannot write {target}: {error.strerror}.") from error


def write_file(target: Path, parts: Iterable[bytes | memoryview]) -> None:
    """Create or replace one file atomically."""
    with staging(target) as stage:
        stage.publish(stage.write(parts), target)


def sweep_folder(folder: Path) -> None:
    """Remove the temporary files of all targets. Use this only on a folder in which no model can refer to one."""
    if folder.is_dir():
        with locked(folder, required=False):
            for path in folder.glob(f"{TEMPORARY_PREFIX}*"):
                path.unlink(missing_ok=True)
