"""Start a worker process, exchange requests with it, and make sure that it never outlives its parent."""

from __future__ import annotations

import os
import selectors
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from typing import Any, NoReturn

from onnxchain import _system
from onnxchain.errors import BackendError, InputError
from onnxchain.runners.isolation import worker
from onnxchain.runners.isolation.channel import Channel

_PACKAGE = str(sys.modules["onnxchain"].__file__)
_START_SECONDS = 10.0  # a short timeout for the model must not cut off the start of the interpreter
_STOP_SECONDS = 5.0  # a runner that hangs while it frees its resources is killed after this


class WorkerLostError(BackendError):
    """An isolated runner crashed or hung. Retrying with other inputs will not help, since its process is gone."""


class Process:
    """A worker process that answers requests: a new interpreter or, if `load` is given, a fork of this process."""

    def __init__(
        self, timeout: float | None, python: str | None = None, load: Callable[[Any], tuple[Any, Any]] | None = None
    ) -> None:
        self._timeout = timeout
        self._child: subprocess.Popen[bytes] | _system.Fork | None = None
        self._lost_reason: str | None = None
        with ExitStack() as stack:
            self.scratch = stack.enter_context(_system.temporary_folder())
            """The worker's folder for temporary files, which is removed when the worker is closed."""
            self._output_file = stack.enter_context(tempfile.TemporaryFile())
            self._group = stack.enter_context(closing(_system.ProcessGroup(self.scratch)))
            stack.callback(self._kill)
            self._socket, worker_socket = _system.socket_pair()
            self._channel = Channel(stack.enter_context(self._socket))
            with worker_socket:
                self._child = self._fork(worker_socket, load) if load else self._spawn(worker_socket, python)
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

    def _spawn(self, worker_socket: socket.socket, python: str | None) -> subprocess.Popen[bytes]:
        environment = {**os.environ, "TMPDIR": str(self.scratch)}
        if python:  # these would bring our packages into the other environment
            environment = {key: v for key, v in environment.items() if key not in ("PYTHONPATH", "PYTHONHOME")}
        try:
            return self._group.start_worker(
                [python or sys.executable, worker.__file__, _PACKAGE],
                worker_socket,
                stdout=self._output_file,
                stderr=self._output_file,
                env=environment,
            )
        except OSError as error:
            raise InputError(f"cannot start {python or sys.executable}: {error.strerror}.") from error

    def _fork(self, worker_socket: socket.socket, load: Callable[[Any], tuple[Any, Any]]) -> _system.Fork:
        if child := self._group.fork():
            return child
        status = 1
        try:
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
        with selectors.DefaultSelector() as selector:
            selector.register(self._socket, selectors.EVENT_READ)
            while not selector.select(0.05):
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
        cause = _system.describe_exit((self._child and self._child.returncode) or 0)
        self._output_file.seek(max(os.fstat(self._output_file.fileno()).st_size - 300, 0))
        lines = self._output_file.read().decode(errors="replace").strip().splitlines()
        return f"{cause}. Its last output was: {lines[-1].strip()}" if lines else f"{cause}."

    def _has_ended(self) -> bool:
        return self._child is not None and self._child.poll() is not None

    def _kill(self) -> None:
        self._group.kill()
        if self._child is not None:
            self._child.kill()  # in case it has left the group
            self._child.wait()
