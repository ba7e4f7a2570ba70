"""Read and write the JSON files in which Polygraphy saves inputs and outputs."""

from __future__ import annotations

import base64
import io
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnxchain.errors import InputError, one_line
from onnxchain.loaders.graph.weights import write_file

_CLASS = "polygraphy_class"


class Iteration(NamedTuple):
    """The outputs of one inference, and the seconds that it took."""

    outputs: Mapping[str, Any]
    runtime: float | None


def read_inputs(path: Path) -> list[dict[str, Any]]:
    """Read the feeds in a file written by Polygraphy's `--save-inputs`."""
    content = _read(path)
    feeds = content if isinstance(content, list) else [content]
    if not feeds or not all(isinstance(f, dict) and all(isinstance(v, np.ndarray) for v in f.values()) for f in feeds):
        raise InputError(f"{path} holds no feeds in the format of Polygraphy's --save-inputs.")
    return feeds


def read_outputs(path: Path) -> list[tuple[str, list[Iteration]]]:
    """Read each runner's name and iterations from a file written by Polygraphy's `--save-outputs`."""
    content = _read(path)
    try:
        return [(name, [Iteration(dict(r["outputs"]), r["runtime"]) for r in runs]) for name, runs in content["lst"]]
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise InputError(f"{path} holds no results in the format of Polygraphy's --save-outputs.") from error


def write_inputs(path: Path, feeds: Iterable[Mapping[str, Any]]) -> None:
    """Write feeds in the format of Polygraphy's `--save-inputs`."""
    _write(path, [{name: _encode(name, value) for name, value in feed.items()} for feed in feeds])


def write_outputs(path: Path, runs: Iterable[tuple[str, Iterable[Iteration]]]) -> None:
    """Write each runner's name and iterations in the format of Polygraphy's `--save-outputs`."""

    def encode(runner: str, iteration: Iteration) -> dict[str, Any]:
        outputs = {n: {"values": _encode(n, v), _CLASS: "LazyArray"} for n, v in iteration.outputs.items()}
        return {"outputs": outputs, "runtime": iteration.runtime, "runner_name": runner, _CLASS: "IterationResult"}

    results = [[name, [encode(name, iteration) for iteration in iterations]] for name, iterations in runs]
    _write(path, {"lst": results, _CLASS: "RunResults"})


def _read(path: Path) -> Any:
    try:
        return json.loads(path.expanduser().read_bytes(), object_hook=_decode)
    except (OSError, ValueError, EOFError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"cannot read {path} as a Polygraphy JSON file: {one_line(error)}") from error


def _decode(entry: dict[str, Any]) -> Any:
    kind = entry.get(_CLASS)
    if kind == "Tensor":
        raise ValueError("it holds torch tensors, which are pickled and could run code. Save numpy arrays.")
    if kind == "ndarray":
        return np.lib.format.read_array(io.BytesIO(base64.b64decode(entry["array"], validate=True)), allow_pickle=False)
    return entry["values"] if kind in ("LazyArray", "LazyNumpyArray") else entry


def _encode(name: str, value: Any) -> dict[str, str]:
    if not isinstance(value, np.ndarray | np.generic) or value.dtype.isbuiltin == 2:
        raise InputError(f"Polygraphy's JSON holds only arrays of numpy's own types, and {name!r} is not one.")
    buffer = io.BytesIO()
    np.save(buffer, value.astype(str) if value.dtype.kind == "O" else value, allow_pickle=False)
    return {"array": base64.b64encode(buffer.getvalue()).decode(), _CLASS: "ndarray"}


def _write(path: Path, content: object) -> None:
    write_file(path.expanduser(), [json.dumps(content, indent=1).encode()])
