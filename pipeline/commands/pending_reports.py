"""The report files of a command that has not finished, so that CI never reads the pass of an earlier run."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextlib import suppress

from onnxchain.errors import OnnxchainError


class PendingReports:
    """Puts an error report in the place of each earlier report, until the command writes its own."""

    def __init__(self, command: str, paths: Mapping[str, str | None]) -> None:
        """`paths` has the file for each format, such as `junit`. Streams hold no earlier report and are left out."""
        self._command = command
        self._paths = {
            kind: os.path.expanduser(path)
            for kind, path in paths.items()
            if path and not path.startswith(("/dev/", "-")) and (os.path.isfile(path) or not os.path.exists(path))
        }
        self._versions = {path: _version(path) for path in self._paths.values()}

    def start(self) -> None:
        """Replace the reports that exist. If the command is killed, these are what remains."""
        self._write("the command did not finish.", OnnxchainError.exit_code, creates=False)

    def stop(self, message: str, exit_code: int) -> None:
        """Put the error that ended the command into the reports that the command has not written."""
        self._write(message, exit_code, creates=exit_code == OnnxchainError.exit_code)

    def _write(self, message: str, exit_code: int, creates: bool) -> None:
        for kind, path in self._paths.items():
            version = _version(path)
            if version != self._versions[path] or (version is None and not creates):
                continue
            try:
                from onnxchain.pipeline.reports.report import stopped_report

                getattr(stopped_report(f"onnxchain {self._command}", message, exit_code), f"save_{kind}")(path)
            except Exception:  # whatever stops the command may stop this too
                with suppress(OSError):
                    os.remove(path)
            self._versions[path] = _version(path)


def _version(path: str) -> tuple[int, int] | None:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns
