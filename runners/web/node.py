"""The Node process in which onnxruntime-web runs."""

from __future__ import annotations

import json
import os
import shutil
import subprocess
import tempfile
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np

from onnxchain import _system
from onnxchain.errors import BackendError
from onnxchain.loaders.graph import ort
from onnxchain.loaders.graph.dtypes import Array

_SERVER = Path(__file__).with_name("server.cjs")
_idle: list[Node] = []
"""At most one process without a model. Starting one takes a second, and a search loads hundreds of small models."""


class Node:
    """A process that holds one model at a time. It ends when this object or this process does."""

    def __init__(self) -> None:
        if (program := shutil.which("node")) is None:
            raise BackendError("the runner web needs Node, and `node` is not on the PATH. Install it from nodejs.org.")
        self._setting, self._is_usable = _setting(), True
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._child = subprocess.Popen(
            [program, _SERVER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log
        )
        self.close = weakref.finalize(self, _end, self._child, self._log, os.getpid())
        self.version = str(self.ask("start", "does not start")[0]["version"])

    @classmethod
    def take(cls) -> Node:
        """Return the idle process, if it would still find the same package, or else a new one."""
        node = _idle.pop() if _idle else None
        return node if node and node._setting == _setting() and node._child.poll() is None else cls()  # noqa: SLF001

    def give_back(self) -> None:
        """Free the model, and keep the process for the next."""
        if self._is_usable and not _idle:
            self.ask("release", "cannot free the model")
            _idle.append(self)
        else:
            self.close()

    def ask(
        self, verb: str, failure: str, tensors: Mapping[str, Array] | None = None, **arguments: Any
    ) -> tuple[dict[str, Any], dict[str, Array]]:
        """Send a request, and return the reply with its tensors. `failure` says what an error means."""
        assert self._child.stdin
        assert self._child.stdout
        arrays = {name: np.asarray(value, order="C") for name, value in (tensors or {}).items()}
        described = [_describe(name, array) for name, array in arrays.items()]
        header = json.dumps({"verb": verb, "tensors": described, **arguments}).encode()
        self._is_usable = False  # until the whole reply has been read
        try:
            parts = (array.tobytes() for array, each in zip(arrays.values(), described, strict=True) if each["size"])
            self._child.stdin.writelines([len(header).to_bytes(4, "big"), header, *parts])
            self._child.stdin.flush()
            reply = json.loads(self._child.stdout.readline())
            values = {each["name"]: _read(each, self._child.stdout) for each in reply.get("tensors", ())}
        except (OSError, ValueError):
            raise BackendError(f"onnxruntime-web {failure}: Node crashed, {self._cause_of_death()}") from None
        self._is_usable = not reply.get("isFatal")
        if reply.get("code") == "MODULE_NOT_FOUND":
            raise BackendError(
                f"Node does not find onnxruntime-web from {os.getcwd()}. "
                "Run `npm install onnxruntime-web` there, or set NODE_PATH to the node_modules that has it."
            )
        if "error" in reply:
            cause = reply["error"].rpartition("ERROR_MESSAGE: ")[2]
            raise BackendError(f"onnxruntime-web {failure}: {ort.error_text(Exception(cause))}")
        return reply, values

    def _cause_of_death(self) -> str:
        self._child.kill()
        cause = _system.describe_exit(self._child.wait())
        self._log.seek(0)
        lines = [line for line in self._log.read().decode(errors="replace").splitlines() if "error" in line.lower()]
        return f"{cause}. It said: {lines[-1].strip()[-300:]}" if lines else f"{cause}."


def _setting() -> tuple[object, ...]:
    return os.getpid(), os.getcwd(), os.environ.get("PATH"), os.environ.get("NODE_PATH")


def _end(child: subprocess.Popen[bytes], log: IO[bytes], owner: int) -> None:
    if os.getpid() == owner:  # a fork must leave its parent's process alone
        child.kill()
        child.communicate()
        log.close()


def _describe(name: str, array: Array) -> dict[str, Any]:
    if array.dtype.kind in "OUS":
        return {"name": name, "type": "string", "shape": array.shape, "size": 0, "strings": [*map(str, array.flat)]}
    return {"name": name, "type": array.dtype.name, "shape": array.shape, "size": array.nbytes}


def _read(described: Mapping[str, Any], stream: IO[bytes]) -> Array:
    if described["type"] == "string":
        return np.array(described["strings"], object).reshape(described["shape"])
    return np.frombuffer(bytearray(stream.read(described["size"])), described["type"]).reshape(described["shape"])
