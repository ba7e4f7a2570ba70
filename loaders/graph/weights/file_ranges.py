"""Byte ranges of files, and the kinds of file that hold weights while a model is edited."""

from __future__ import annotations

import gc
import os
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxchain import _system
from onnxchain.errors import InputError, StepError
from onnxchain.loaders.graph.dtypes import Array

MAX_OPEN_FILES = 32
"""How many of one model's data files are kept open."""
_CHUNK_BYTES = 1 << 20


class DataFile:
    """The base class for sources of weight data that can be read by byte range."""

    def read_into(self, buffer: memoryview, offset: int) -> None:
        """Fill the buffer with the bytes that start at `offset`."""
        raise NotImplementedError

    def copy_to(self, descriptor: int, offset: int, length: int) -> int:
        """Append a range to another file with an in-kernel copy, as far as possible. Return the bytes copied."""
        return 0

    def current_path(self) -> Path | None:
        """Return a path from which another program can read these same bytes, or None if there is none."""
        return None


class SourceFile(DataFile):
    """A user's model or data file. Reading from it raises if it has changed since the model was loaded.

    The file is held open, so that it stays readable when a save replaces it. A model may have more data files than a
    process can keep open, so `hold=False` reopens the file for each read instead. So does every file on Windows, where
    nobody can replace an open file. Before onnxchain replaces such a file, `keep_readable` copies it.
    """

    def __init__(self, path: Path, hold: bool = True) -> None:
        self.path = path.resolve()
        self._descriptor = None
        self._copy: Span | None = None
        if hold and _system.CAN_REPLACE_OPEN_FILES:
            self._descriptor = os.open(self.path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._descriptor)
        with self.opened() as descriptor:
            self.stat = os.fstat(descriptor)
            """The file's status when the model was loaded."""
        self.size = self.stat.st_size
        if self._descriptor is None:
            _not_held.add(self)

    @contextmanager
    def opened(self) -> Iterator[int]:
        """Yield a file descriptor that is valid within the `with` block."""
        if self._descriptor is not None:
            yield self._descriptor
        else:
            with open(self.path, "rb", buffering=0) as file:
                yield file.fileno()

    def read_into(self, buffer: memoryview, offset: int) -> None:
        if self._copy is not None:
            self._copy.file.read_into(buffer, self._copy.offset + offset)
            return
        try:
            with self.opened() as descriptor:
                if not _read_exactly(descriptor, buffer, offset) or self._has_changed(os.fstat(descriptor)):
                    raise InputError(f"{self.path} changed while its weights were in use. Run again once it is whole.")
        except FileNotFoundError:
            raise InputError(f"{self.path} was removed while its weights were in use.") from None

    def copy_to(self, descriptor: int, offset: int, length: int) -> int:
        if self._copy is not None:
            return 0
        done = 0
        # `copy_file_range` is not available on every system, nor between all file systems. A real I/O error is raised
        # again when the caller writes the rest.
        with suppress(AttributeError, OSError), self.opened() as source:
            while done < length and (count := os.copy_file_range(source, descriptor, length - done, offset + done)):
                done += count
        self.check_unchanged()
        return done

    def check_unchanged(self) -> None:
        """Raise `InputError` if the file has changed since the model was read."""
        self.read_into(memoryview(bytearray()), 0)

    def current_path(self) -> Path | None:
        self.check_unchanged()
        return self.path if self._copy is None and self._still_at_path() else None

    def _still_at_path(self) -> bool:
        return self.path.exists() and os.path.samestat(self.path.stat(), self.stat)

    def _has_changed(self, now: os.stat_result) -> bool:
        original = self.stat
        is_rewritten = (now.st_size, now.st_mtime_ns) != (original.st_size, original.st_mtime_ns)
        if is_rewritten or not os.path.samestat(now, original):
            return True
        # A writer can restore the mtime, but not the ctime. However, the ctime also changes when the file is linked,
        # renamed or given other permissions, none of which alters its content.
        if now.st_ctime_ns == original.st_ctime_ns:
            return False
        return (now.st_nlink, now.st_mode) == (original.st_nlink, original.st_mode) and self._still_at_path()


_not_held: weakref.WeakSet[SourceFile] = weakref.WeakSet()


def keep_readable(paths: Iterable[Path]) -> None:
    """Copy files that are about to be replaced, if loaded models read them without holding them open."""
    doomed = {path.resolve() for path in paths if _not_held and not path.is_symlink()}
    if any(file.path in doomed for file in list(_not_held)):
        gc.collect()  # a graph has reference cycles, so one that nothing uses may still exist
        scratch = ScratchFile()
        copies: dict[Path, Span] = {}
        for file in [file for file in _not_held if file.path in doomed]:
            with suppress(InputError):  # the file has changed since this model was loaded
                file.check_unchanged()
                if file.path not in copies:
                    copies[file.path] = scratch.append(Span(file, 0, file.size).chunks(), file.size)
                file._copy = copies[file.path]
            _not_held.discard(file)


class ScratchFile(DataFile):
    """A temporary file for new weights. It has no name, so even a killed process does not leave it behind."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="onnxchain-", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._end = 0

    def append(self, parts: Iterable[memoryview], length: int) -> Span:
        """Append parts that total `length` bytes, and return their span. This is thread-safe."""
        with self._lock:
            span = Span(self, self._end, length)
            self._end += length
        position = span.offset
        with writing_to_tmpdir():
            for part in parts:
                while part.nbytes:
                    count = _system.write_at(self._file.fileno(), part, position)
                    part, position = part[count:], position + count
        return span

    def read_into(self, buffer: memoryview, offset: int) -> None:
        if not _read_exactly(self._file.fileno(), buffer, offset):
            raise StepError("the scratch file for new weights was cut short")


@dataclass(frozen=True, slots=True)
class Span:
    """A range of bytes in a file, given by its offset and length.

    A *span* refers to data without holding it in memory. Nothing is read until `read` or `chunks` is called.
    """

    file: DataFile
    offset: int
    length: int

    def __len__(self) -> int:
        return self.length

    def slice(self, start: int, length: int) -> Span:
        """Return the span of `length` bytes that begins `start` bytes into this one."""
        return Span(self.file, self.offset + start, length)

    def read(self) -> bytearray:
        data = bytearray(self.length)
        self.file.read_into(memoryview(data), self.offset)
        return data

    def chunks(self) -> Iterator[memoryview]:
        """Yield the bytes in chunks. The chunks share one buffer, so each is overwritten by the next."""
        buffer = memoryview(bytearray(min(self.length, _CHUNK_BYTES)))
        for start in range(0, self.length, _CHUNK_BYTES):
            part = buffer[: self.length - start]
            self.file.read_into(part, self.offset + start)
            yield part


class JoinedRows(DataFile):
    """A virtual file that concatenates matrices of equal height horizontally, as it is read."""

    def __init__(self, matrices: Sequence[Span], height: int) -> None:
        self._matrices = matrices
        self._widths = [matrix.length // height for matrix in matrices]

    def read_into(self, buffer: memoryview, offset: int) -> None:
        width = sum(self._widths)
        done = 0
        while done < buffer.nbytes:
            first_row, skip = divmod(offset + done, width)
            count = min(buffer.nbytes - done, _CHUNK_BYTES)
            rows = -(-(skip + count) // width)
            parts = zip(self._matrices, self._widths, strict=True)
            blocks = [matrix.slice(first_row * row_bytes, rows * row_bytes).read() for matrix, row_bytes in parts]
            joined = np.hstack([np.frombuffer(block, np.uint8).reshape(rows, -1) for block in blocks])
            buffer[done : done + count] = joined.reshape(-1)[skip : skip + count].data
            done += count


class ScaledRows(DataFile):
    """A virtual file that multiplies each row of a matrix by its factor, as it is read. Both have one type."""

    def __init__(self, matrix: Span, factors: Array) -> None:
        self._matrix, self._factors = matrix, factors.reshape(-1, 1)

    def read_into(self, buffer: memoryview, offset: int) -> None:
        width = self._matrix.length // len(self._factors)
        first, skip = divmod(offset, width)
        factors = self._factors[first : -(-(offset + buffer.nbytes) // width)]
        rows = np.empty((len(factors), width // factors.itemsize), factors.dtype)
        self._matrix.file.read_into(rows.reshape(-1).view(np.uint8).data, self._matrix.offset + first * width)
        rows *= factors
        buffer[:] = rows.reshape(-1).view(np.uint8)[skip : skip + buffer.nbytes].data


@contextmanager
def writing_to_tmpdir() -> Iterator[None]:
    """Turn an `OSError` within the block into a `StepError` that tells the user to set TMPDIR."""
    try:
        yield
    except OSError as error:
        raise StepError(
            f"cannot write new weights to {tempfile.gettempdir()}: {error.strerror}. "
            "Set TMPDIR to a folder with more room."
        ) from error


def _read_exactly(descriptor: int, buffer: memoryview, offset: int) -> bool:
    """Fill the buffer from `offset`. Return False if the file ends first."""
    done = 0
    while done < buffer.nbytes:
        count = _system.read_at(descriptor, buffer[done:], offset + done)
        if not count:
            return False
        done += count
    return True
