"""Locks between processes. The system releases a lock when its holder dies."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import filelock

from onnxchain import _system

_POLL_SECONDS = 0.01


@contextmanager
def locked(path: Path, required: bool = True) -> Iterator[None]:
    """Wait for the exclusive lock on a folder or a file, and hold it for the block. A missing file is created.

    With `required=False`, the block also runs if locking fails, as it does on some network file systems.
    """
    with ExitStack() as stack:
        try:
            descriptor = _system.open_for_locking(path)
            stack.callback(os.close, descriptor)
            filelock.lock_descriptor(descriptor, poll_interval=_POLL_SECONDS)
        except OSError:
            if required:
                raise
        yield


def is_locked(path: Path) -> bool:
    """Whether anyone holds the lock on a file. A file that does not exist is not locked."""
    with suppress(FileNotFoundError), open(path, "r+b") as file:
        return not filelock.lock_descriptor(file.fileno(), blocking=False)
    return False
