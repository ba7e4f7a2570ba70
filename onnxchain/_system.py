"""Everything that differs between Windows, macOS and Linux. Only the standard library is used here."""

from __future__ import annotations

import atexit
import errno
import gc
import hashlib
import io
import mmap
import os
import shlex
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

if TYPE_CHECKING:
    import socket
    import subprocess

WINDOWS = sys.platform == "win32"
cpu_clock = time.perf_counter if WINDOWS else time.process_time
"""The seconds that this process has computed for. Windows counts those too coarsely for one run of a model."""
CAN_FORK = not WINDOWS
CAN_REPLACE_OPEN_FILES = not WINDOWS
MAX_IO_BYTES = 1 << 30
"""The most to read or write in one call. On macOS, a call for more than 2 GiB fails."""
BROKEN_PIPE_EXIT_CODE = 141
"""What a shell reports for a program that SIGPIPE has ended."""
INTERPRETERS = ("Scripts/python.exe", "python.exe") if WINDOWS else ("bin/python",)
"""Where the folder of a virtual or conda environment has its interpreter."""

_SEPARATORS = (os.sep, "/")
_REPLACE_ATTEMPTS = 20 if WINDOWS else 1
_WINDOWS_CRASHES = {
    0xC0000005: "an access violation",
    0xC000001D: "an illegal instruction",
    0xC0000094: "a division by zero",
    0xC00000FD: "a stack overflow",
    0xC0000374: "a corrupted heap",
    0xC0000409: "an abort",
}
_WINDOWS_INTERRUPT = 0xC000013A
_PARENT_VARIABLE = "_ONNXCHAIN_PARENT"
_not_yet_removed: set[Path] = set()

if sys.platform == "win32":
    _seek_lock = threading.Lock()

    def read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
        with _seek_lock, io.FileIO(descriptor, "r", closefd=False) as file:
            file.seek(offset)
            return file.readinto(buffer[:MAX_IO_BYTES]) or 0

    def write_at(descriptor: int, data: memoryview, offset: int) -> int:
        with _seek_lock:
            os.lseek(descriptor, offset, os.SEEK_SET)
            return os.write(descriptor, data[:MAX_IO_BYTES])

else:

    def read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
        """Read into the start of a buffer, and return the number of bytes. Threads may share the descriptor."""
        return os.preadv(descriptor, [buffer[:MAX_IO_BYTES]], offset)

    def write_at(descriptor: int, data: memoryview, offset: int) -> int:
        """Write the start of the data, and return the number of bytes. Threads may share the descriptor."""
        return os.pwrite(descriptor, data[:MAX_IO_BYTES], offset)


def open_for_locking(path: Path) -> int:
    """Return a descriptor whose lock stands for a folder or a file. A missing file is created."""
    if path.is_dir():
        if not WINDOWS:  # this leaves no lock file among the user's models, and needs no write permission
            return os.open(path, os.O_RDONLY)
        name = hashlib.sha256(os.fsencode(os.path.normcase(path.resolve()))).hexdigest()
        path = Path(tempfile.gettempdir(), "onnxchain-locks", name)
        path.parent.mkdir(exist_ok=True)
    return os.open(path, os.O_RDWR | os.O_CREAT, 0o666)


def replace(source: Path, target: Path) -> None:
    """Rename a file over another. On Windows, wait a moment for a reader of either, such as a virus scanner."""
    for _ in range(_REPLACE_ATTEMPTS - 1):
        with suppress(PermissionError):
            return os.replace(source, target)
        gc.collect()  # a backend's session that nothing uses any more may still map the file
        time.sleep(0.05)
    try:
        return os.replace(source, target)
    except PermissionError as error:
        if WINDOWS:
            raise PermissionError(error.errno, "it is read-only, or a program has it open", str(target)) from error
        raise


def remove_when_unused(*paths: Path) -> None:
    """Remove temporary files and folders. What Windows keeps because it is open is tried again later, and at exit."""
    import shutil

    for path in {*paths, *_not_yet_removed}:
        with suppress(OSError):
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink()
        (_not_yet_removed.add if path.exists() else _not_yet_removed.discard)(path)


@atexit.register
def _remove_at_exit() -> None:
    if _not_yet_removed:
        gc.unfreeze()
        gc.collect()
        remove_when_unused()


@contextmanager
def temporary_folder(parent: Path | None = None) -> Iterator[Path]:
    """Yield a new folder, which is removed after the block or as soon as no backend has a file in it open."""
    folder = Path(tempfile.mkdtemp(prefix="onnxchain-", dir=parent))
    try:
        yield folder
    finally:
        remove_when_unused(folder)


def has_separator(text: str) -> bool:
    """Return whether text has a folder part, and so is a path and not a bare name."""
    return any(separator in text for separator in _SEPARATORS)


def ends_with_separator(text: str) -> bool:
    return text.endswith(_SEPARATORS)


def last_change(path: Path) -> float:
    """Return when a file last changed. A writer can set the mtime back, and Windows' ctime is the time of creation."""
    stat = path.stat()
    return max(stat.st_ctime, stat.st_mtime) if WINDOWS else stat.st_ctime


def join_command(words: Sequence[str]) -> str:
    """Return a command as the user would type it. On Windows that is in PowerShell, and for most words in cmd too."""
    if not WINDOWS:
        return shlex.join(words)

    def quoted(word: str) -> str:
        if word and all(char.isalnum() or char in "_-.:/\\=" for char in word):
            return word
        if not any(char in '$`"\u201c\u201d\u201e' for char in word):
            return f'"{word}"'
        return "'" + "".join(char * 2 if char in "'\u2018\u2019\u201a\u201b" else char for char in word) + "'"

    return " ".join(map(quoted, words))


def prepare_standard_streams() -> None:
    """Make sure that any name can be printed. Windows would write to a pipe or a file in a local code page."""
    encoding = "utf-8" if WINDOWS and "PYTHONIOENCODING" not in os.environ else None
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=encoding, errors="backslashreplace")


def is_broken_pipe(error: BaseException) -> bool:
    """Return whether an error means that the reader of the output has gone, as `head` does."""
    is_invalid = isinstance(error, OSError) and error.errno == errno.EINVAL and error.filename is None
    return isinstance(error, BrokenPipeError) or (WINDOWS and is_invalid)


def describe_exit(status: int) -> str:
    """Say what ended a process, given its exit code, which is negative for a signal."""
    if status < 0:
        names = {member.value: member.name for member in signal.Signals}
        return f"signal {names.get(-status, -status)}"
    return _WINDOWS_CRASHES.get(status) or f"exit code {status}"


def signal_from_outside(status: int) -> int | None:
    """Return the signal with which a user or a shell has ended a process, if one has."""
    if sys.platform == "win32":
        return signal.SIGINT if status == _WINDOWS_INTERRUPT else None
    from_outside = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGPIPE, signal.SIGQUIT)
    return -status if -status in from_outside else None


def was_killed(status: int) -> bool:
    """Return whether the system has killed a process, as it does for lack of memory."""
    return not WINDOWS and status == -signal.SIGKILL


def socket_pair() -> tuple[socket.socket, socket.socket]:
    """Return two connected sockets. On Windows they use TCP, which would hold back small messages."""
    import socket

    pair = socket.socketpair()
    for end in pair if WINDOWS else ():
        end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return pair


class Interrupt:
    """A signal handler that unwinds the stack, which removes temporary files."""

    def __init__(self) -> None:
        self._ignores_until = 0.0

    def __call__(self, number: int, frame: object) -> None:
        # A terminal signals both processes, and the parent forwards its signal too.
        if time.monotonic() >= self._ignores_until:
            self._ignores_until = time.monotonic() + 0.5
            raise KeyboardInterrupt(number)


if sys.platform == "win32":

    class ProcessGroup:
        """A job object, whose processes Windows ends when its last handle closes."""

        def __init__(self, scratch: Path | None = None) -> None:
            import ctypes

            self._kernel = ctypes.WinDLL("kernel32", use_last_error=True)
            self._kernel.CreateJobObjectW.restype = ctypes.c_void_p
            self._job = ctypes.c_void_p(self._kernel.CreateJobObjectW(None, None))
            limits = (ctypes.c_uint32 * 36)()  # JOBOBJECT_EXTENDED_LIMIT_INFORMATION
            limits[4] = 0x2400  # its LimitFlags: KILL_ON_JOB_CLOSE and DIE_ON_UNHANDLED_EXCEPTION
            if not self._kernel.SetInformationJobObject(self._job, 9, limits, ctypes.sizeof(limits)):
                raise ctypes.WinError(ctypes.get_last_error())

        def start(self, command: Sequence[str], **options: Any) -> subprocess.Popen[bytes]:
            import ctypes
            import subprocess

            child = subprocess.Popen(command, **options)
            self._kernel.AssignProcessToJobObject(self._job, ctypes.c_void_p(child._handle))  # noqa: SLF001
            return child

        def start_worker(
            self, command: Sequence[str], connection: socket.socket, **options: Any
        ) -> subprocess.Popen[bytes]:
            import msvcrt
            import subprocess

            # A socket is not inherited but shared with a process. The worker tells its id through a pipe, since the
            # child may be only the launcher of a virtual environment.
            reading, writing = os.pipe()
            with open(reading, "rb") as answers:
                with open(writing, "wb"):
                    os.set_handle_inheritable(handle := msvcrt.get_osfhandle(writing), True)
                    options["startupinfo"] = subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]})
                    options["creationflags"] = subprocess.CREATE_NEW_PROCESS_GROUP  # out of the reach of Ctrl-C
                    child = self.start([*command, str(handle)], stdin=subprocess.PIPE, **options)
                with suppress(OSError), child.stdin:
                    if line := answers.readline():
                        child.stdin.write(connection.share(int(line)))
                answers.readline()  # the worker has its socket, or has ended
            return child

        def kill(self) -> None:
            self._kernel.TerminateJobObject(self._job, 1)

        def close(self) -> None:
            self._kernel.CloseHandle(self._job)

    def worker_connection(argument: str) -> socket.socket:
        import msvcrt
        import socket

        with open(msvcrt.open_osfhandle(int(argument), 0), "wb", buffering=0) as answers:
            answers.write(b"%d\n" % os.getpid())
            connection = socket.fromshare(sys.stdin.buffer.read())
            answers.write(b"\n")
        return connection

    class Supervisor:
        """Starts this program again, since Windows cannot fork. The child finds what they share by name."""

        def __init__(self, memory_bytes: int) -> None:
            self._name = os.environ.pop(_PARENT_VARIABLE, "")
            self._is_child = bool(self._name)
            self._name = self._name or os.path.join(tempfile.gettempdir(), f"onnxchain-{os.urandom(8).hex()}")
            self.file: IO[bytes] = open(  # noqa: SIM115
                self._name, "a+b", buffering=0, opener=lambda path, flags: os.open(path, flags | os.O_TEMPORARY)
            )
            self.memory = mmap.mmap(-1, memory_bytes, os.path.basename(self._name))

        def run_child(self) -> int | None:
            if self._is_child:
                signal.signal(signal.SIGINT, Interrupt())
                return None
            signal.signal(signal.SIGINT, lambda *_: None)  # the console signals the child too
            environment = {**os.environ, _PARENT_VARIABLE: self._name}
            streams = {"stdin": sys.stdin, "stdout": sys.stdout, "stderr": sys.stderr}
            group = ProcessGroup()
            try:
                return group.start([sys.executable, *sys.orig_argv[1:]], env=environment, **streams).wait()
            finally:
                group.close()

else:

    class ProcessGroup:
        """Processes that end together with all that they start, at the latest when this process ends."""

        def __init__(self, scratch: Path) -> None:
            import subprocess

            # A watchdog leads the group. If this process is killed, the watchdog's stdin closes, and it removes the
            # scratch folder and kills the group.
            command = ["/bin/sh", "-c", 'read line; rm -rf -- "$0"; kill -s KILL 0', str(scratch)]
            self._guard = subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0)

        def start_worker(
            self, command: Sequence[str], connection: socket.socket, **options: Any
        ) -> subprocess.Popen[bytes]:
            """Start a program with a further argument, which `worker_connection` turns into its copy of a socket.

            The options are those of `subprocess.Popen`.
            """
            import subprocess

            options |= {"stdin": subprocess.DEVNULL, "process_group": self._guard.pid}
            return subprocess.Popen([*command, str(connection.fileno())], pass_fds=[connection.fileno()], **options)

        def fork(self) -> Fork | None:
            """Copy this process. Return None in the copy."""
            import warnings

            # Python warns about forking a process that has threads, and numpy starts some.
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
                pid = os.fork()
            with suppress(OSError):  # parent and child both set the group, since either may run first
                os.setpgid(pid, self._guard.pid)
            if not pid and self._guard.stdin:
                self._guard.stdin.close()
            return Fork(pid) if pid else None

        def kill(self) -> None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._guard.pid, signal.SIGKILL)

        def close(self) -> None:
            self._guard.communicate()

    def worker_connection(argument: str) -> socket.socket:
        """In a worker, return the socket that its last argument stands for."""
        import socket

        return socket.socket(fileno=int(argument))

    class Fork:
        """A forked child, with the methods of `subprocess.Popen` that end one."""

        def __init__(self, pid: int) -> None:
            self._pid = pid
            self.returncode: int | None = None

        def poll(self, flags: int = os.WNOHANG) -> int | None:
            if self.returncode is None:
                pid, status = os.waitpid(self._pid, flags)
                self.returncode = os.waitstatus_to_exitcode(status) if pid else None
            return self.returncode

        def wait(self) -> int | None:
            return self.poll(0)

        def kill(self, number: int = signal.SIGKILL) -> None:
            if self.returncode is None:
                with suppress(ProcessLookupError):
                    os.kill(self._pid, number)

    class Supervisor:
        """Runs the rest of this program in a child, as often as asked. Parent and children share memory and a file."""

        def __init__(self, memory_bytes: int) -> None:
            self.file: IO[bytes] = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
            self.memory = mmap.mmap(-1, memory_bytes)

        def run_child(self) -> int | None:
            """Return the exit code of a new child, which is negative for a signal. In the child itself, return None.

            The child gets Ctrl-C and SIGTERM as a `KeyboardInterrupt`, and does not outlive its parent.
            """
            forwarded = (signal.SIGINT, signal.SIGTERM)
            lifeline, held = os.pipe()
            handled = [number for number in forwarded if signal.getsignal(number) is not signal.SIG_IGN]
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, forwarded)
            pid = os.fork()
            os.close(lifeline if pid else held)
            if not pid:
                threading.Thread(target=_end_with_parent, args=[lifeline], daemon=True).start()
            child, interrupt = Fork(pid), Interrupt()
            for number in handled:
                signal.signal(number, (lambda number, _: child.kill(number)) if pid else interrupt)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)
            if not pid:
                return None
            status = child.wait()
            os.close(held)
            return status

    def _end_with_parent(lifeline: int) -> None:
        os.read(lifeline, 1)
        os.kill(os.getpid(), signal.SIGKILL)
