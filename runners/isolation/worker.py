"""The other process: it loads one model, and runs it on request.

It is started as a script, perhaps in an environment without onnxchain or onnx, so it imports what it needs late.
"""

from __future__ import annotations

import importlib
import importlib.util
import os
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any


def serve(connection: socket.socket, load: Callable[[Any], tuple[Any, Any]]) -> None:
    """Answer requests until told to stop. `load` gives an active runner, and what the parent is to know of it."""
    from onnxchain.errors import OnnxchainError, one_line
    from onnxchain.runners.isolation.channel import Channel

    channel, runner = Channel(connection), None
    channel.send({"result": None})
    while True:
        verb, argument = channel.receive()
        try:
            if verb == "load":
                runner, result = load(argument)
            elif runner is not None and verb == "infer":
                result = runner.infer(argument, check_inputs=False), runner.inference_time
            else:
                result = runner and runner.deactivate()
            channel.send({"result": result})
        except OnnxchainError as error:
            channel.send({"error": Exception.__str__(error), "exit_code": error.exit_code})
        except ModuleNotFoundError as error:
            advice = "Install the backend there and, unless that is ONNX Runtime, onnx."
            channel.send({"error": f"{sys.executable} cannot import {error.name}. {advice}", "exit_code": 3})
        except Exception as error:
            channel.send({"error": f"{type(error).__name__}: {one_line(error)}", "exit_code": 3})


def _load(order: dict[str, Any]) -> tuple[Any, str | None]:
    if order["bare"]:
        runner: Any = _BareOnnxrt(order)
        return runner, runner.version
    from onnxchain.loaders.graph.io import read_model

    sys.path += [entry for entry in order["sys_path"] if entry not in sys.path]
    try:
        importlib.import_module(order["package"])
    except ModuleNotFoundError:
        _import_file(order["package"], order["package_file"])
    kind: Any = importlib.import_module(order["module"])
    for name in order["class"].split("."):
        kind = getattr(kind, name)
    backend, graph = kind(**order["options"]), read_model(Path(order["model"]), Path(order["folder"]))
    if order["build_only"]:
        return None, backend.check_build(graph, order["feeds"])
    runner = backend.runner(graph, order["feeds"])
    runner.activate()
    return runner, runner.library_version()


class _BareOnnxrt:
    """ONNX Runtime of any version, with only numpy beside it."""

    def __init__(self, order: dict[str, Any]) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        from onnxchain.errors import one_line
        from onnxchain.runners.onnxrt_session import open_session

        options, model, home = order["options"], Path(order["model"]).read_bytes(), os.getcwd()
        options["custom_op_libraries"] = list(map(os.path.abspath, options["custom_op_libraries"] or ()))
        os.chdir(order["folder"])  # where older versions look for external data
        self._session = open_session(onnxruntime, model, order["folder"], one_line, **options)
        os.chdir(home)
        self.version = f"onnxruntime {onnxruntime.__version__}"
        self.inference_time = 0.0
        self._run: Callable[[Any, Any], dict[str, Any]] = _run_plainly
        if importlib.util.find_spec("onnx"):  # which the types that numpy lacks need
            from onnxchain.loaders.graph import ort

            self._run = ort.run

    def infer(self, feed: dict[str, Any], check_inputs: bool) -> dict[str, Any]:
        started = time.perf_counter()
        outputs = self._run(self._session, feed)
        self.inference_time = time.perf_counter() - started
        return outputs

    def deactivate(self) -> None:
        self._session = None


def _run_plainly(session: Any, feed: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feed), strict=True))


def _import_file(name: str, path: str) -> None:
    """Import one module or package of the parent's, and nothing else that is installed beside it."""
    spec: Any = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[name])


if __name__ == "__main__":
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path(__file__).resolve().parent]
    _import_file("onnxchain", sys.argv[2])
    serve(socket.socket(fileno=int(sys.argv[1])), _load)
