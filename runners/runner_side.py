"""A user's runner as one side of a comparison. It has no graph, so all that is known of it comes from running it."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, helper

from onnxchain.errors import InputError
from onnxchain.loaders.graph import Graph, dtypes
from onnxchain.loaders.tensor_metadata import TensorMetadata
from onnxchain.runners.base import BaseRunner, needs_no_copies
from onnxchain.runners.inputs.feeds import Feed, all_inputs
from onnxchain.runners.side import Side


@dataclass(frozen=True)
class RunnerSide(Side):
    """A side that is a `BaseRunner`. The runner is left active or inactive, as it was found."""

    runner: BaseRunner
    required: TensorMetadata
    optional: TensorMetadata

    @classmethod
    def describe(cls, runner: BaseRunner, other: Graph | None) -> RunnerSide:
        """Ask a runner for its inputs. If the model on the `other` side has them all, it serves to derive feeds."""
        required = TensorMetadata()
        with _Borrowed(runner, resets=False):
            with suppress(NotImplementedError):
                required = _with_numpy_types(runner.get_input_metadata())
            optional = _with_numpy_types(runner.get_optional_input_metadata())
        graph = other if other and set(required) <= set(all_inputs(other)) else _graph_of_inputs(required)
        return cls(runner.name, graph, runner, required, optional)

    @property
    def inputs(self) -> TensorMetadata:
        return self.required

    @property
    def optional_inputs(self) -> TensorMetadata:
        return self.optional

    @property
    def outputs(self) -> list[str]:
        return []

    @property
    def noise(self) -> list[str]:
        return [type(self.runner).__name__]

    def start(self, feeds: list[Feed], seed: int) -> BaseRunner:
        borrowed = _Borrowed(self.runner, resets=True)
        borrowed.activate()
        return borrowed


class _Borrowed(BaseRunner):
    """Runs another runner, and deactivates it afterwards only if it was inactive before."""

    def __init__(self, runner: BaseRunner, resets: bool) -> None:
        super().__init__(runner.name)
        self._runner, self._resets, self._was_active = runner, resets, runner.is_active

    def activate_impl(self) -> None:
        self._runner.activate()
        if self._resets and (self._was_active or type(self._runner).reset is not BaseRunner.reset):
            self._runner.reset()

    def deactivate_impl(self) -> None:
        if not self._was_active:
            self._runner.deactivate()

    @needs_no_copies
    def infer_impl(self, feed_dict: dict[str, Any]) -> dict[str, Any]:
        outputs = self._runner.infer(feed_dict, check_inputs=False)
        if not hasattr(outputs, "items"):
            raise InputError(f"{self.name} must return its outputs as a dict by name, not a {type(outputs).__name__}.")
        self.inference_time = self._runner.last_inference_time()
        return {name: np.array(value) if _is_foreign_tensor(value) else value for name, value in outputs.items()}

    def placement_warnings(self) -> list[str]:
        return self._runner.placement_warnings()

    def library_version(self) -> str | None:
        return self._runner.library_version()


def _is_foreign_tensor(value: object) -> bool:
    return not isinstance(value, np.ndarray) and (hasattr(value, "__array__") or isinstance(value, int | float))


def _with_numpy_types(metadata: TensorMetadata) -> TensorMetadata:
    converted = TensorMetadata()
    for name, (dtype, shape) in metadata.items():
        known = None if dtype is None else dtypes.to_numpy(dtype) if isinstance(dtype, int) else np.dtype(dtype)
        converted.add(name, known, shape)
    return converted


def _graph_of_inputs(inputs: TensorMetadata) -> Graph:
    model = ModelProto(ir_version=8, opset_import=[helper.make_opsetid("", 18)], graph=GraphProto())
    for name, (dtype, shape) in inputs.items():
        kind = None if dtype is None else helper.make_tensor_type_proto(dtypes.from_numpy(dtype), shape)
        model.graph.input.add(name=name, type=kind)
    return Graph.from_onnx(model)
