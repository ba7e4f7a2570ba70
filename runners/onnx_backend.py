"""An adapter that gives any runner the `onnx.backend` interface."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto
from onnx.backend import base

from onnxchain.errors import InputError, listed
from onnxchain.runner_types import DEFAULT
from onnxchain.runners.base import BaseRunner, as_backend
from onnxchain.runners.run_node import RunnerLike, as_value, run_node, runner_for


class OnnxBackend(base.Backend):
    """Wraps a runner in the `onnx.backend` interface, as used by `onnx.backend.test.BackendTest` and others.

    Despite its name it is no `Backend`, so it is no target and no `runner` of a check. The runner's options choose the
    hardware, so the only device name accepted is `CPU`.
    """

    def __init__(self, runner: RunnerLike = DEFAULT) -> None:
        self._runner = runner if callable(runner) else as_backend(runner)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device == "CPU"

    def prepare(self, model: ModelProto, device: str = "CPU", **kwargs: Any) -> base.BackendRep:  # type: ignore[override]
        self._require_device(device)
        return _Prepared(self._runner, model)

    def run_model(self, model: ModelProto, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:  # type: ignore[override]
        return self.prepare(model, device).run(inputs)

    def run_node(  # type: ignore[override]
        self, node: NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        self._require_device(device)
        return tuple(run_node(node, inputs, self._runner, kwargs.get("opset_version")))

    def _require_device(self, device: str) -> None:
        if not self.supports_device(device):
            raise InputError(f"the device must be 'CPU', not {device!r}. The runner's options choose the hardware.")


class _Prepared(base.BackendRep):
    """A model that is ready to run. A backend that builds for specific shapes gets a new runner for each `run`."""

    def __init__(self, runner: RunnerLike, model: ModelProto) -> None:
        self._runner, self._model = runner, model
        stored = {tensor.name for tensor in model.graph.initializer}
        self._inputs = [info.name for info in model.graph.input if info.name not in stored]
        self._active: BaseRunner | None = None
        if not getattr(runner, "builds_for_feeds", False):
            self._active = runner_for(runner, model, [])
            self._active.activate()

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        if not isinstance(inputs, Mapping):
            values = [inputs] if isinstance(inputs, np.ndarray) else list(inputs)
            if len(values) != len(self._inputs):
                raise InputError(f"the model takes {listed(self._inputs)}, but {len(values)} inputs are given.")
            inputs = dict(zip(self._inputs, values, strict=True))
        feed = {name: as_value(value) for name, value in inputs.items()}
        if self._active is not None:
            outputs = self._active.infer(feed)
        else:
            with runner_for(self._runner, self._model, [feed]) as runner:
                outputs = runner.infer(feed, check_inputs=False)
        names = [info.name for info in self._model.graph.output]
        return tuple.__new__(base.namedtupledict("Outputs", names), (outputs[name] for name in names))
