"""Files that appear whole or not at all."""

from __future__ import annotations

import glob
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from onnxchain.errors import InputError, StepError
from onnxchain.loaders.graph.weights.file_ranges import Span
from onnxchain.loaders.graph.weights.locks import locked

TEMPORARY_PREFIX = ".onnxchain-"
"""What the name of every temporary file starts with."""


class Staging:
    """Temporary files beside a target, which take their final names by renaming."""

    def __init__(self, target: Path, durable: bool) -> None:
        self._folder = target.parent
        # A hash, since the target's own name may already be as long as a name can be.
        self._prefix = f"{TEMPORARY_PREFIX}{zlib.crc32(os.fsencode(target.name)):08x}-"
        self._durable = durable

    @contextmanager
    def new_file(self) -> Iterator[BinaryIO]:
        """A new temporary file to write within the block."""
        with open(self._folder / f"{self._prefix}{os.urandom(6).hex()}", "xb") as file:
            yield file
            if self._durable:
                file.flush()
                os.fsync(file.fileno())

    def write(self, parts: Iterable[bytes | memoryview | Span]) -> Path:
        """A new temporary file with this content."""
        with self.new_file() as file:
            for part in parts:
                if isinstance(part, Span):
                    file.flush()
                    done = part.file.copy_to(file.fileno(), part.offset, part.length)
                    file.writelines(Span(part.file, part.offset + done, part.length - done).chunks())
                else:
                    file.write(part)
        return Path(file.name)

    def duplicate(self, staged: Path) -> Path:
        """A temporary copy of a file. A hard link will not do: onnx refuses data that has one."""
        with staged.open("rb") as file:
            return self.write(iter(lambda: file.read(1 << 20), b""))

    def publish(self, staged: Path, final: Path) -> None:
        """Give a file its final name, and the rights of the file that it replaces."""
        with suppress(FileNotFoundError):
            shutil.copymode(final, staged)
        final.parent.mkdir(parents=True, exist_ok=True)
        os.replace(staged, final)

    def sweep(self, needed: Callable[[], Iterable[str]]) -> None:
        """Remove the target's temporary files, those of a killed process too, unless they are needed."""
        if found := list(self._folder.glob(glob.escape(self._prefix) + "*")):
            keep = set(needed())
            for path in found:
                if path.name not in keep:
                    path.unlink(missing_ok=True)


@contextmanager
def staging(target: Path, needed: Callable[[], Iterable[str]] = tuple, durable: bool = False) -> Iterator[Staging]:
    """Write to a folder, one writer at a time, and leave no temporary file but those whose names are `needed`.

    `durable` waits for the disk, so that even a power cut leaves the old content or the new.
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
    """Replace one file, whole or not at all."""
    with staging(target) as stage:
        stage.publish(stage.write(parts), target)


def sweep_folder(folder: Path) -> None:
    """Remove the temporary files of all targets, from a folder in which no model can need one."""
    if folder.is_dir():
        with locked(folder, required=False):
            for path in folder.glob(f"{TEMPORARY_PREFIX}*"):
                path.unlink(missing_ok=True)
