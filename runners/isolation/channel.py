"""Messages between a runner and its process: JSON, then the bytes of the arrays."""

from __future__ import annotations

import json
import socket
import time
from typing import Any

import numpy as np

from onnxchain.runners.array_json import pack, unpack


class Channel:
    """One end of a connection. It raises `TimeoutError` past the deadline, and `EOFError` once the other is gone."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self.deadline: float | None = None

    def send(self, message: Any) -> None:
        arrays: dict[str, Any] = {}
        packed = pack(message, arrays)
        head = json.dumps([packed, {key: [array.dtype.str, array.shape] for key, array in arrays.items()}]).encode()
        for part in (memoryview(len(head).to_bytes(8, "big") + head), *map(_bytes_of, arrays.values())):
            self._limit_wait()
            self._connection.sendall(part)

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
            self._limit_wait()
            if not (count := self._connection.recv_into(rest)):
                raise EOFError
            rest = rest[count:]
        return array

    def _limit_wait(self) -> None:
        left = None if self.deadline is None else self.deadline - time.monotonic()
        if left is not None and left <= 0:
            raise TimeoutError
        self._connection.settimeout(left and min(left, 1e6))  # the most that a socket takes is some weeks


def _bytes_of(array: Any) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
