"""Turn the crash of a backend into a result.

The command line does its work in a child process, which notes in shared memory what it is doing. If a backend takes
that process down, the parent starts the command again. This time the unit of work that crashed raises `CrashError`
without running, and the checks that had finished are recalled. So a run without a crash pays for one fork, and no
tensor has to cross between processes. Outside the command line, the functions here do nothing.
"""

from __future__ import annotations

import hashlib
import json
import logging
import mmap
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from onnxchain.errors import BackendError

_FORWARDED = (signal.SIGINT, signal.SIGTERM)
_FROM_OUTSIDE = (*_FORWARDED, signal.SIGHUP, signal.SIGPIPE, signal.SIGQUIT)
_UNIT, _ACTIVITY, _EXIT_CODE = range(3)
_SLOT_BYTES = 1024


class CrashError(BackendError):
    """An earlier attempt at a unit of work has killed its process."""


class _Journal(logging.Handler):
    """What the attempts at one command share. As a log handler, it notes the latest activity."""

    def __init__(self) -> None:
        super().__init__()
        self.slots = mmap.mmap(-1, 3 * _SLOT_BYTES)
        self.file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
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

    def load(self) -> None:
        self.file.seek(0)
        for line in self.file.read().splitlines():
            with suppress(ValueError):  # the line that was being written
                self.remembered.update(json.loads(line))


_journal: _Journal | None = None


@contextmanager
def supervised() -> Iterator[None]:
    """Run the block in a child process, again after each crash. The parent exits with the child's exit code."""
    global _journal
    journal = _Journal()
    while (status := _fork_and_wait()) is not None:
        if code := journal.read(_EXIT_CODE):  # a crash while the interpreter shuts down changes no result
            os._exit(int(code))
        if -status in _FROM_OUTSIDE:
            os._exit(128 - status)
        unit, message = journal.read(_UNIT), _describe(status, journal.read(_ACTIVITY))
        if not unit or unit in journal.crashed:
            print(f"error: {message}", file=sys.stderr, flush=True)
            os._exit(CrashError.exit_code)
        journal.crashed[unit] = message
        journal.load()
        journal.write(_UNIT, "")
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
        with suppress(OSError):  # on a full disk, the work is done again
            _journal.file.write(f"\n{json.dumps({name: value}, default=str)}\n".encode())


def recall(name: str) -> Any:
    """Return what an earlier attempt has remembered, or None."""
    return None if _journal is None else _journal.remembered.get(name)


def _fork_and_wait() -> int | None:
    """Return the exit code of a new child, which is negative for a signal. In the child itself, return None."""
    lifeline, held = os.pipe()
    handled = [number for number in _FORWARDED if signal.getsignal(number) is not signal.SIG_IGN]
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _FORWARDED)
    pid = os.fork()
    os.close(lifeline if pid else held)
    if not pid:
        threading.Thread(target=_end_with_parent, args=[lifeline], daemon=True).start()
    interrupt = _Interrupt()
    for number in handled:
        signal.signal(number, (lambda number, _: _forward(pid, number)) if pid else interrupt)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    if not pid:
        return None
    status = os.waitpid(pid, 0)[1]
    os.close(held)
    return os.waitstatus_to_exitcode(status)


def _forward(pid: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, number)


def _end_with_parent(lifeline: int) -> None:
    os.read(lifeline, 1)
    os.kill(os.getpid(), signal.SIGKILL)


class _Interrupt:
    """Unwinds the stack on Ctrl-C or SIGTERM, which removes temporary files."""

    def __init__(self) -> None:
        self._ignores_until = 0.0

    def __call__(self, number: int, frame: object) -> None:
        # A terminal signals both processes, and the parent forwards its signal too.
        if time.monotonic() >= self._ignores_until:
            self._ignores_until = time.monotonic() + 0.5
            raise KeyboardInterrupt(number)


def _describe(status: int, activity: str) -> str:
    names = {member.value: member.name for member in signal.Signals}
    cause = f"signal {names.get(-status, -status)}" if status < 0 else f"exit code {status}"
    doing = f" Its last activity was: {activity}." if activity else ""
    if -status == signal.SIGKILL:
        return f"the process was killed, most likely for lack of memory.{doing}"
    return f"a backend crashed the process, with {cause}.{doing}"
