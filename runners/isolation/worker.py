"""The worker process of an isolated runner: it loads one model, and runs it on request.

This file is started as a script, possibly in an environment without onnxchain or onnx, so those are imported inside
functions.
"""

from __future__ import annotations

import contextlib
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
    """Answer the parent's requests until the parent ends this process.

    `load` handles the "load" request. It returns an active runner and the result to send to the parent.
    """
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


def _load(spec: dict[str, Any]) -> tuple[Any, tuple[str | None, list[str]]]:
    """Recreate the backend that `backend_spec` described, and load the model.

    Return the runner, and its library version and placement warnings.
    """
    if "session" in spec:
        runner: Any = _BareOnnxrt(spec)
        return runner, (runner.version, runner.placement)
    from onnxchain.loaders.graph.io import read_model

    sys.path += [entry for entry in spec["sys_path"] if entry not in sys.path]
    try:
        importlib.import_module(spec["package"])
    except ModuleNotFoundError:
        _import_file(spec["package"], spec["package_file"])
    backend_class: Any = importlib.import_module(spec["module"])
    for name in spec["class"].split("."):
        backend_class = getattr(backend_class, name)
    backend = backend_class(**spec["options"])
    graph = read_model(Path(spec["model"]), Path(spec["folder"]))
    if spec["build_only"]:
        return None, (backend.check_build(graph, spec["feeds"]), [])
    runner = backend.runner(graph, spec["feeds"])
    runner.activate()
    return runner, (runner.library_version(), runner.placement_warnings())


class _BareOnnxrt:
    """A minimal runner for any version of ONNX Runtime, in an environment that may have only numpy besides."""

    def __init__(self, spec: dict[str, Any]) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        import onnxruntime

        from onnxchain.errors import one_line
        from onnxchain.runners.onnxrt_session import open_session
        from onnxchain.runners.providers.placement import fallback_warnings

        options = spec["session"]
        model = Path(spec["model"]).read_bytes()
        previous_folder = os.getcwd()
        options["custom_op_libraries"] = list(map(os.path.abspath, options["custom_op_libraries"] or ()))
        os.chdir(spec["folder"])  # where older versions look for external data
        with contextlib.ExitStack() as stack:
            source: bytes | str = model
            if [int(part) for part in onnxruntime.__version__.split(".")[:2]] < [1, 17] and os.access(".", os.W_OK):
                # These versions optimize external data only for a model that is a file beside it.
                source = os.path.abspath(f".onnxchain-{os.urandom(8).hex()}.onnx")
                Path(source).write_bytes(model)
                stack.callback(os.remove, source)
            self._session = open_session(onnxruntime, source, spec["folder"], one_line, **options)
        os.chdir(previous_folder)
        self.version = f"onnxruntime {onnxruntime.__version__}"
        self.placement = fallback_warnings(self._session)
        self.inference_time = 0.0
        self._run: Callable[[Any, Any], dict[str, Any]] = _run_without_onnx
        if importlib.util.find_spec("onnx"):  # needed for the types that numpy lacks, such as bfloat16
            from onnxchain.loaders.graph import ort

            self._run = ort.run

    def infer(self, feed: dict[str, Any], check_inputs: bool) -> dict[str, Any]:
        started = time.perf_counter()
        outputs = self._run(self._session, feed)
        self.inference_time = time.perf_counter() - started
        return outputs

    def deactivate(self) -> None:
        self._session = None


def _run_without_onnx(session: Any, feed: dict[str, Any]) -> dict[str, Any]:
    return dict(zip((output.name for output in session.get_outputs()), session.run(None, feed), strict=True))


def _import_file(name: str, path: str) -> None:
    """Import one of the parent's modules or packages by path, without exposing the packages installed next to it."""
    module_spec: Any = importlib.util.spec_from_file_location(name, path)
    sys.modules[name] = importlib.util.module_from_spec(module_spec)
    module_spec.loader.exec_module(sys.modules[name])


if __name__ == "__main__":
    sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != Path(__file__).resolve().parent]
    _import_file("onnxchain", sys.argv[1])
    serve(importlib.import_module("onnxchain._system").worker_connection(sys.argv[2]), _load)
