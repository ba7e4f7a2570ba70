"""The protocol between an isolated runner and its worker process: a JSON header, then the bytes of the arrays."""

from __future__ import annotations

import json
import socket
import time
from typing import Any

import numpy as np

from onnxchain import _system
from onnxchain.runners.array_json import pack, unpack


class Channel:
    """One end of a connection to or from a worker process.

    Sending and receiving raise `TimeoutError` after `deadline`, a `time.monotonic` value. Receiving raises `EOFError`
    once the other end is closed.
    """

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self.deadline: float | None = None

    def send(self, message: Any) -> None:
        arrays: dict[str, Any] = {}
        packed = pack(message, arrays)
        header = json.dumps([packed, {key: [array.dtype.str, array.shape] for key, array in arrays.items()}]).encode()
        for part in (memoryview(len(header).to_bytes(8, "big") + header), *map(_bytes_of, arrays.values())):
            for start in range(0, part.nbytes, _system.MAX_IO_BYTES):
                self._apply_deadline()
                self._connection.sendall(part[start : start + _system.MAX_IO_BYTES])

    def receive(self) -> Any:
        length = int.from_bytes(self._read((8,), "u1").tobytes(), "big")
        packed, layouts = json.loads(self._read((length,), "u1").tobytes())
        return unpack(packed, {key: self._read(shape, dtype) for key, (dtype, shape) in layouts.items()})

    def close(self) -> None:
        self._connection.close()

    def _read(self, shape: tuple[int, ...], dtype: str) -> Any:
        array = np.empty(shape, dtype)
        rest = _bytes_of(array)
        while rest.nbytes:
            self._apply_deadline()
            if not (count := self._connection.recv_into(rest[: _system.MAX_IO_BYTES])):
                raise EOFError
            rest = rest[count:]
        return array

    def _apply_deadline(self) -> None:
        remaining = None if self.deadline is None else self.deadline - time.monotonic()
        if remaining is not None and remaining <= 0:
            raise TimeoutError
        self._connection.settimeout(remaining and min(remaining, 1e6))  # a socket's timeout is limited to weeks


def _bytes_of(array: Any) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
