"""A PyTorch module that stands in for an ONNX model: it takes that model's inputs, and returns its outputs."""

from __future__ import annotations

import sys
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from onnxchain.errors import InputError
from onnxchain.loaders.frameworks.torch_call import call, find_outputs
from onnxchain.loaders.frameworks.torch_module import TorchModule
from onnxchain.loaders.frameworks.torch_values import evaluating, to_array, to_tensor
from onnxchain.loaders.graph import Graph, dtypes
from onnxchain.loaders.tensor_metadata import TensorMetadata
from onnxchain.runners.base import BaseRunner, needs_no_copies
from onnxchain.runners.inputs.feeds import Feed, model_inputs

_PRESETS = {"torch.float16": "fp16", "torch.bfloat16": "bf16"}


@dataclass(frozen=True)
class TorchSide:
    """A side that is a `torch.nn.Module`. `template` is the model on the other side."""

    name: str
    module: Any
    template: Graph

    @classmethod
    def open(cls, source: TorchModule, other: Graph | None, name: str | None = None) -> TorchSide:
        if other is None:
            raise InputError("a PyTorch module is compared with an ONNX model, whose inputs and outputs it takes on.")
        module = source()
        return cls(name or type(module).__name__, module, other)

    @property
    def inputs(self) -> TensorMetadata:
        return model_inputs(self.template)

    @property
    def optional_inputs(self) -> TensorMetadata:
        return TensorMetadata()

    @property
    def outputs(self) -> list[str]:
        return [tensor.name for tensor in self.template.index.main.outputs]

    @property
    def noise(self) -> list[str]:
        return ["torch"]

    @property
    def builds_for_feeds(self) -> bool:
        return False

    @property
    def presets(self) -> set[str]:
        """The tolerance presets for the types of the module's parameters."""
        return {_PRESETS.get(str(parameter.dtype), "fp32") for parameter in self.module.parameters()}

    def start(self, feeds: list[Feed], seed: int) -> BaseRunner:
        runner = _TorchRunner(self)
        runner.activate()
        return runner

    def run(self, feed: Feed) -> dict[str, Any]:
        """Call the module, and return its tensors by output name. The caller puts it in eval mode."""
        # A model that was converted to float16 has float16 inputs, while its module has not.
        floats = next(
            (str(p.dtype).removeprefix("torch.") for p in self.module.parameters() if p.is_floating_point()), None
        )
        arrays = {name: feed[name] for name in self.inputs if name in feed}
        arrays |= {
            n: a.astype(floats) for n, a in arrays.items() if floats and dtypes.is_float(a.dtype) and a.itemsize == 2
        }
        return find_outputs(call(self.module, {n: to_tensor(a, self.module) for n, a in arrays.items()}), self.outputs)


class _TorchRunner(BaseRunner):
    def __init__(self, side: TorchSide) -> None:
        super().__init__(side.name)
        self._side, self._stack = side, ExitStack()

    def activate_impl(self) -> None:
        self._stack.enter_context(evaluating(self._side.module))

    def deactivate_impl(self) -> None:
        self._stack.close()

    def get_input_metadata_impl(self) -> TensorMetadata:
        return self._side.inputs

    @needs_no_copies
    def infer_impl(self, feed_dict: dict[str, Any]) -> dict[str, Any]:
        return {name: to_array(tensor).copy() for name, tensor in self._side.run(feed_dict).items()}

    def library_version(self) -> str:
        return f"torch {sys.modules['torch'].__version__}"
