"""Turn the crash of a backend into a result.

The command line does its work in a child process, which notes in shared memory what it is doing. If a backend takes
that process down, the parent starts the command again. This time the unit of work that crashed raises `CrashError`
without running, and the checks that had finished are recalled. So a run without a crash pays for one child, and no
tensor has to cross between processes. Outside the command line, the functions here do nothing.
"""

from __future__ import annotations

import hashlib
import json
import logging
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from onnxchain import _system
from onnxchain.errors import BackendError

_UNIT, _ACTIVITY, _EXIT_CODE = range(3)
_SLOT_BYTES = 1024


class CrashError(BackendError):
    """An earlier attempt at a unit of work has killed its process."""


class _Journal(logging.Handler):
    """What the attempts at one command share. As a log handler, it notes the latest activity."""

    def __init__(self) -> None:
        super().__init__()
        self.supervisor = _system.Supervisor(3 * _SLOT_BYTES)
        self.slots = self.supervisor.memory
        self.crashed: dict[str, str] = {}
        self.remembered: dict[str, Any] = {}
        self.unit = ""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING and not record.exc_info:
            self.write(_ACTIVITY, record.getMessage())

    def write(self, slot: int, text: str) -> None:
        data = text.encode(errors="replace")[:_SLOT_BYTES]
        self.slots[slot * _SLOT_BYTES : (slot + 1) * _SLOT_BYTES] = data.ljust(_SLOT_BYTES, b"\0")

    def read(self, slot: int) -> str:
        return self.slots[slot * _SLOT_BYTES : (slot + 1) * _SLOT_BYTES].rstrip(b"\0").decode(errors="replace")

    def append(self, kind: str, name: str, value: Any) -> None:
        """Keep an entry of `crashed` or `remembered` for later attempts."""
        with suppress(OSError):  # on a full disk, the work is done again
            self.supervisor.file.write(f"\n{json.dumps([kind, name, value], default=str)}\n".encode())

    def load(self) -> None:
        self.supervisor.file.seek(0)
        for line in self.supervisor.file.read().splitlines():
            with suppress(ValueError):  # the line that was being written
                kind, name, value = json.loads(line)
                (self.crashed if kind == "crashed" else self.remembered)[name] = value


_journal: _Journal | None = None


@contextmanager
def supervised() -> Iterator[None]:
    """Run the block in a child process, again after each crash. The parent exits with the child's exit code."""
    global _journal
    journal = _Journal()
    while (status := journal.supervisor.run_child()) is not None:
        if code := journal.read(_EXIT_CODE):  # a crash while the interpreter shuts down changes no result
            os._exit(int(code))
        if number := _system.signal_from_outside(status):
            os._exit(128 + number)
        unit, message = journal.read(_UNIT), _describe(status, journal.read(_ACTIVITY))
        if not unit or unit in journal.crashed:
            print(f"error: {message}", file=sys.stderr, flush=True)
            os._exit(CrashError.exit_code)
        journal.crashed[unit] = message
        journal.append("crashed", unit, message)
        journal.write(_UNIT, "")
    journal.load()
    _journal = journal
    logging.getLogger("onnxchain").addHandler(journal)
    try:
        yield
    except SystemExit as leaving:
        journal.write(_EXIT_CODE, str(leaving.code if isinstance(leaving.code, int) else int(bool(leaving.code))))
        raise
    except BaseException as error:
        is_interrupt = isinstance(error, KeyboardInterrupt)
        journal.write(_EXIT_CODE, str(128 + signal.SIGINT if is_interrupt else CrashError.exit_code))
        raise


def is_supervised() -> bool:
    return _journal is not None


@contextmanager
def unit(name: str) -> Iterator[None]:
    """Mark a unit of work, within the current one. Raise `CrashError` if an earlier attempt has crashed in it."""
    if _journal is None:
        yield
        return
    outer = _journal.unit
    key = hashlib.sha256(f"{outer}/{name}".encode(errors="replace")).hexdigest()
    if key in _journal.crashed:
        raise CrashError(_journal.crashed[key])
    _journal.unit = key
    _journal.write(_UNIT, key)
    _journal.write(_ACTIVITY, "")
    try:
        yield
    finally:
        _journal.unit = outer
        _journal.write(_UNIT, outer)


def remember(name: str, value: Any) -> None:
    """Keep some JSON data for later attempts."""
    if _journal is not None:
        _journal.append("remembered", name, value)


def recall(name: str) -> Any:
    """Return what an earlier attempt has remembered, or None."""
    return None if _journal is None else _journal.remembered.get(name)


def _describe(status: int, activity: str) -> str:
    doing = f" Its last activity was: {activity}." if activity else ""
    if _system.was_killed(status):
        return f"the process was killed, most likely for lack of memory.{doing}"
    return f"a backend crashed the process, with {_system.describe_exit(status)}.{doing}"
