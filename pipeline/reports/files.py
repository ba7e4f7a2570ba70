"""Writing a report to a file or a stream."""

from __future__ import annotations

import sys
from pathlib import Path

from onnxchain.loaders.base import FilePath
from onnxchain.loaders.graph.weights import write_file


def write_text(path: FilePath, text: str) -> None:
    """Write text to a file atomically, or append it to a device or pipe."""
    file, data = Path(path).expanduser(), text.encode(errors="backslashreplace")
    if file == Path("/dev/stdout"):  # which is no file on Windows
        sys.stdout.flush()
        with open(1, "wb", closefd=False) as stream:
            stream.write(data)
    elif file.is_char_device() or file.is_fifo() or file.parent in (Path("/dev"), Path("/dev/fd")):
        with open(file, "ab") as stream:  # such as /dev/stderr, which must not be replaced
            stream.write(data)
    else:
        write_file(file, [data])
