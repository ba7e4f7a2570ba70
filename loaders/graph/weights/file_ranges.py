"""The files that weights stay in while a model is edited."""

from __future__ import annotations

import os
import tempfile
import threading
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxchain.errors import InputError, StepError

MAX_OPEN_FILES = 32
"""How many of one model's data files are kept open."""
_CHUNK = 1 << 20


class DataFile:
    """A file to read ranges from."""

    def read_into(self, buffer: memoryview, offset: int) -> None:
        """Fill the buffer with the bytes that start at `offset`."""
        raise NotImplementedError

    def copy_to(self, descriptor: int, offset: int, length: int) -> int:
        """Append a range to another file within the kernel, as far as that works. Returns the bytes copied."""
        return 0

    def current_path(self) -> Path | None:
        """A path under which another program finds these same bytes, if there is one."""
        return None


class SourceFile(DataFile):
    """A user's file, as it was when the model was read.

    It is held open, so that it stays readable when a save replaces it. A model may have more data files than
    a process can hold, and `hold=False` opens the file anew for each read.
    """

    def __init__(self, path: Path, hold: bool = True) -> None:
        self.path = path.resolve()
        self._held = None
        if hold:
            self._held = os.open(self.path, os.O_RDONLY)
            weakref.finalize(self, os.close, self._held)
        with self.opened() as descriptor:
            self._seen = os.fstat(descriptor)
        self.size = self._seen.st_size

    @contextmanager
    def opened(self) -> Iterator[int]:
        """A descriptor for the file."""
        if self._held is not None:
            yield self._held
        else:
            with open(self.path, "rb", buffering=0) as file:
                yield file.fileno()

    def read_into(self, buffer: memoryview, offset: int) -> None:
        with self.opened() as descriptor:
            complete = _fill(descriptor, buffer, offset)
            if not complete or self._differs(os.fstat(descriptor)):
                raise self._changed()

    def copy_to(self, descriptor: int, offset: int, length: int) -> int:
        done = 0
        # Not every system can, nor between any two file systems. A true fault shows again when the rest is written.
        with self.opened() as source, suppress(AttributeError, OSError):
            while done < length and (count := os.copy_file_range(source, descriptor, length - done, offset + done)):
                done += count
        self.check_unchanged()
        return done

    def check_unchanged(self) -> None:
        """Raise if the bytes are no longer those that the model was read with."""
        self.read_into(memoryview(bytearray()), 0)

    def current_path(self) -> Path | None:
        self.check_unchanged()
        return self.path if self._still_at_path() else None

    def _still_at_path(self) -> bool:
        return self.path.exists() and os.path.samestat(self.path.stat(), self._seen)

    def _differs(self, now: os.stat_result) -> bool:
        seen = self._seen
        if not os.path.samestat(now, seen) or (now.st_size, now.st_mtime_ns) != (seen.st_size, seen.st_mtime_ns):
            return True
        # A writer can put the modification time back, but not the change time. That one also moves when the
        # file is linked, renamed or given other rights, none of which touches the bytes.
        if now.st_ctime_ns == seen.st_ctime_ns:
            return False
        return (now.st_nlink, now.st_mode) == (seen.st_nlink, seen.st_mode) and self._still_at_path()

    def _changed(self) -> InputError:
        return InputError(f"{self.path} changed while its weights were in use. Run again once it is complete.")


class ScratchFile(DataFile):
    """Room for new weights. It has no name, so not even a kill leaves it behind."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile(prefix="onnxchain-", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._end = 0

    def append(self, parts: Iterable[memoryview], length: int) -> Span:
        with self._lock:
            span = Span(self, self._end, length)
            self._end += length
        position = span.offset
        with writing_to_tmpdir():
            for part in parts:
                while part.nbytes:
                    count = os.pwrite(self._file.fileno(), part, position)
                    part, position = part[count:], position + count
        return span

    def read_into(self, buffer: memoryview, offset: int) -> None:
        if not _fill(self._file.fileno(), buffer, offset):
            raise StepError("the scratch file for new weights was cut short")


@dataclass(frozen=True, slots=True)
class Span:
    """A range of bytes in a file."""

    file: DataFile
    offset: int
    length: int

    def __len__(self) -> int:
        return self.length

    def read(self) -> bytearray:
        data = bytearray(self.length)
        self.file.read_into(memoryview(data), self.offset)
        return data

    def chunks(self) -> Iterator[memoryview]:
        """The bytes, a part at a time. Each part is overwritten by the next."""
        buffer = memoryview(bytearray(min(self.length, _CHUNK)))
        for start in range(0, self.length, _CHUNK):
            part = buffer[: self.length - start]
            self.file.read_into(part, self.offset + start)
            yield part


class JoinedRows(DataFile):
    """Matrices of one height side by side, put together as they are read."""

    def __init__(self, matrices: Sequence[Span], height: int) -> None:
        self._matrices = matrices
        self._widths = [matrix.length // height for matrix in matrices]

    def read_into(self, buffer: memoryview, offset: int) -> None:
        width, done = sum(self._widths), 0
        while done < buffer.nbytes:
            top, skip = divmod(offset + done, width)
            count = min(buffer.nbytes - done, _CHUNK)
            rows = -(-(skip + count) // width)
            parts = zip(self._matrices, self._widths, strict=True)
            blocks = [Span(matrix.file, matrix.offset + top * own, rows * own).read() for matrix, own in parts]
            joined = np.hstack([np.frombuffer(block, np.uint8).reshape(rows, -1) for block in blocks])
            buffer[done : done + count] = joined.reshape(-1)[skip : skip + count].data
            done += count


@contextmanager
def writing_to_tmpdir() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StepError(
            f"cannot write new weights to {tempfile.gettempdir()}: {error.strerror}. "
            "Set TMPDIR to a folder with more room."
        ) from error


def _fill(descriptor: int, buffer: memoryview, offset: int) -> bool:
    done = 0
    while done < buffer.nbytes:
        count = os.preadv(descriptor, [buffer[done:]], offset + done)
        if not count:
            return False
        done += count
    return True
