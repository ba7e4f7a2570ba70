"""Start a worker process, exchange requests with it, and make sure that it never outlives its parent."""

from __future__ import annotations

import os
import select
import signal
import socket
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NoReturn

from onnxchain.errors import BackendError, InputError
from onnxchain.runners.isolation import worker
from onnxchain.runners.isolation.channel import Channel

_PACKAGE = str(sys.modules["onnxchain"].__file__)
_START_SECONDS, _STOP_SECONDS = 10.0, 5.0
# A watchdog that leads the worker's process group. If this process is killed, the watchdog's stdin closes, and it
# removes the scratch folder and kills the group.
_GUARD = ("/bin/sh", "-c", 'read line; rm -rf -- "$0"; kill -s KILL 0')


class WorkerLostError(BackendError):
    """An isolated runner crashed or hung. Retrying with other inputs will not help, since its process is gone."""


class Process:
    """A worker process that answers requests: a new interpreter or, if `load` is given, a fork of this process."""

    def __init__(
        self, timeout: float | None, python: str | None = None, load: Callable[[Any], tuple[Any, Any]] | None = None
    ) -> None:
        self._timeout = timeout
        self._pid: int | None = None
        self._child: subprocess.Popen[bytes] | None = None
        self._status: int | None = None
        self._lost_reason: str | None = None
        with ExitStack() as stack:
            self.scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="onnxchain-")))
            """The worker's folder for temporary files, which is removed when the worker is closed."""
            self._output_file = stack.enter_context(tempfile.TemporaryFile())
            guard = subprocess.Popen([*_GUARD, self.scratch], stdin=subprocess.PIPE, process_group=0)
            self._guard = stack.enter_context(guard)
            stack.callback(self._kill)
            self._socket, worker_socket = socket.socketpair()
            self._channel = Channel(stack.enter_context(self._socket))
            with worker_socket:
                self._pid = self._fork(worker_socket, load) if load else self._spawn(worker_socket, python)
            self._stack = stack.pop_all()
        self._exchange(None, "starting", timeout and max(timeout, _START_SECONDS))

    def ask(self, verb: str, argument: Any, doing: str) -> Any:
        """Send a request and return its result. `doing` describes it for error messages, as in "loading the model"."""
        return self._exchange((verb, argument), doing, self._timeout)

    def close(self) -> None:
        """Let the runner free its resources, then kill the worker and every process that it started."""
        try:
            with suppress(BackendError):
                self._exchange(("stop", None), "stopping", _STOP_SECONDS)
        finally:
            self._stack.close()

    def _spawn(self, worker_socket: socket.socket, python: str | None) -> int:
        environment = {**os.environ, "TMPDIR": str(self.scratch)}
        if python:  # these would bring our packages into the other environment
            environment = {key: v for key, v in environment.items() if key not in ("PYTHONPATH", "PYTHONHOME")}
        try:
            self._child = subprocess.Popen(
                [python or sys.executable, worker.__file__, str(worker_socket.fileno()), _PACKAGE],
                stdin=subprocess.DEVNULL,
                stdout=self._output_file,
                stderr=self._output_file,
                pass_fds=[worker_socket.fileno()],
                env=environment,
                process_group=self._guard.pid,
            )
        except OSError as error:
            raise InputError(f"cannot start {python or sys.executable}: {error.strerror}.") from error
        return self._child.pid

    def _fork(self, worker_socket: socket.socket, load: Callable[[Any], tuple[Any, Any]]) -> int:
        # Python warns about forking a process that has threads, and numpy starts some.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            if pid := os.fork():
                with suppress(OSError):  # parent and child both set the group, since either may run first
                    os.setpgid(pid, self._guard.pid)
                return pid
        status = 1
        try:
            os.setpgid(0, self._guard.pid)
            assert self._guard.stdin is not None
            self._guard.stdin.close()
            self._socket.close()
            for descriptor in (1, 2):
                os.dup2(self._output_file.fileno(), descriptor)
            tempfile.tempdir = str(self.scratch)
            worker.serve(worker_socket, load)
        except SystemExit as exit_request:
            status = exit_request.code if isinstance(exit_request.code, int) else 1
        finally:
            os._exit(status)

    def _exchange(self, request: Any, doing: str, timeout: float | None) -> Any:
        if self._lost_reason:
            raise WorkerLostError(self._lost_reason)
        self._channel.deadline = None if timeout is None else time.monotonic() + timeout
        try:
            if request is not None:
                self._channel.send(request)
            self._await_reply()
            reply = self._channel.receive()
        except TimeoutError:
            self._abandon_worker(f"timed out after {timeout:g} s while {doing}, and its process was killed.")
        except (EOFError, OSError):
            self._abandon_worker(f"crashed while {doing}: {self._cause_of_death()}")
        except InputError:  # nothing was sent
            raise
        except BaseException:  # the unread reply would be mistaken for the reply to the next request
            self._lost_reason = "the isolated runner was interrupted."
            self._stack.close()
            raise
        if "error" in reply:
            raise (InputError if reply["exit_code"] == InputError.exit_code else BackendError)(reply["error"])
        return reply["result"]

    def _await_reply(self) -> None:
        """Wait until a reply arrives, the worker exits or the deadline passes.

        Waiting for EOF is not enough: a child of the worker may keep the connection open after the worker has died.
        """
        poller = select.poll()
        poller.register(self._socket, select.POLLIN)
        while not poller.poll(50):
            if self._has_ended():
                raise EOFError
            if self._channel.deadline is not None and time.monotonic() > self._channel.deadline:
                raise TimeoutError

    def _abandon_worker(self, what: str) -> NoReturn:
        self._lost_reason = f"the isolated runner {what}"
        self._stack.close()
        raise WorkerLostError(self._lost_reason) from None

    def _cause_of_death(self) -> str:
        for _ in range(200):  # the connection closes a moment before the process has ended
            if self._has_ended():
                break
            time.sleep(0.01)
        self._kill()
        status = self._status or 0
        known = {member.value: member.name for member in signal.Signals}
        cause = f"signal {known.get(-status, -status)}" if status < 0 else f"exit code {status}"
        self._output_file.seek(max(os.fstat(self._output_file.fileno()).st_size - 300, 0))
        lines = self._output_file.read().decode(errors="replace").strip().splitlines()
        return f"{cause}. Its last output was: {lines[-1].strip()}" if lines else f"{cause}."

    def _has_ended(self, wait: bool = False) -> bool:
        if self._status is None and self._child is not None:
            self._status = self._child.wait() if wait else self._child.poll()
        elif self._status is None and self._pid is not None:
            pid, status = os.waitpid(self._pid, 0 if wait else os.WNOHANG)
            self._status = os.waitstatus_to_exitcode(status) if pid else None
        return self._status is not None

    def _kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._guard.pid, signal.SIGKILL)
        if self._pid is not None and not self._has_ended():
            os.kill(self._pid, signal.SIGKILL)  # in case it has left the group
            self._has_ended(wait=True)
