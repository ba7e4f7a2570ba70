"""A PyTorch module that stands in for an ONNX model: it takes that model's inputs, and returns its outputs."""

from __future__ import annotations

import re
import sys
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxchain.errors import InputError, listed
from onnxchain.loaders.cache_names import CACHE_SWITCH, DECODER_TOKENS
from onnxchain.loaders.frameworks.torch_call import call, find_outputs
from onnxchain.loaders.frameworks.torch_module import TorchModule
from onnxchain.loaders.frameworks.torch_values import evaluating, to_array, to_tensor
from onnxchain.loaders.graph import Graph, dtypes
from onnxchain.loaders.tensor_metadata import TensorMetadata
from onnxchain.runners.base import BaseRunner, needs_no_copies
from onnxchain.runners.inputs.feeds import Feed
from onnxchain.runners.inputs.generated.reach import Reach
from onnxchain.runners.parts_runner import is_same
from onnxchain.runners.precision import Precision, lowest
from onnxchain.runners.side import Side

_CONTEXT_SETTINGS = ("sliding_window", "window_size", "original_max_position_embeddings", "max_position_embeddings")

_OF_DECODER = re.compile(f"decoder_|past|{CACHE_SWITCH}")
_WEIGHTS = re.compile(r"(encoder|decoder|cross)_attentions\.\d+")
_STATES = "encoder_last_hidden_state"


@dataclass
class _Encoded:
    source: Feed = field(default_factory=dict)
    states: Any = None


@dataclass(frozen=True)
class TorchSide(Side):
    """A side that is a `torch.nn.Module`. `graph` is the model on the other side."""

    module: Any
    example: tuple[Mapping[str, Any], Mapping[str, Any]] | None = None
    """The tensors and the other arguments that it was exported with. They stand in for what the model does not take."""
    _unused: dict[str, None] = field(default_factory=dict)

    @classmethod
    def open(cls, source: TorchModule, other: Graph | None, name: str | None = None) -> TorchSide:
        if other is None:
            raise InputError("a PyTorch module is compared with an ONNX model, whose inputs and outputs it takes on.")
        module = source()
        return cls(name or type(module).__name__, other, module)

    @property
    def outputs(self) -> list[str]:
        """Some publishers add the weights of attention, which a module that generates does not return."""
        is_pair = DECODER_TOKENS in self.graph.index.main.tensors
        return [name for name in super().outputs if not (is_pair and _WEIGHTS.fullmatch(name))]

    def precisions(self, state: Mapping[str, str]) -> dict[str, Precision]:
        return {"": lowest(Precision.of_type(parameter.dtype) for parameter in self.module.parameters())}

    def reach(self) -> Reach:
        """A module branches on lengths that an export has frozen: its window, and the end of its first context."""
        config = getattr(self.module, "config", None)
        scaling = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
        numbers = [getattr(config, name, scaling.get(name)) for name in _CONTEXT_SETTINGS]
        return Reach(tuple(sorted({number for number in numbers if isinstance(number, int) and number > 0})))

    def start(self, feeds: list[Feed], seed: int) -> BaseRunner:
        runner = _TorchRunner(self)
        runner.activate()
        return runner

    def run(self, feed: Feed, encoded: _Encoded | None = None) -> dict[str, Any]:
        """Call the module, and return its tensors by output name. The caller puts it in eval mode.

        `encoded` keeps the result of an encoder from one token to the next.
        """
        # A model that was converted to float16 has float16 inputs, while its module has not.
        weights = next((p for p in self.module.parameters() if p.is_floating_point()), None)
        arrays = {name: feed[name] for name in self.inputs if name in feed}
        for name, array in arrays.items():
            if weights is not None and dtypes.is_float(array.dtype) and array.itemsize == 2:
                arrays[name] = array.astype(str(weights.dtype).removeprefix("torch."))
        if not np.all(feed.get(CACHE_SWITCH, True)):  # the model then ignores its cache of cross-attention
            arrays |= {n: array[:, :, :0] for n, array in arrays.items() if n.startswith("past") and ".encoder." in n}
        example, constants = self.example or ({}, None)
        given = {name: to_tensor(array, self.module) for name, array in arrays.items()}
        tensors = {name: tensor.clone() for name, tensor in example.items()} | given
        source = {name: array for name, array in arrays.items() if not _OF_DECODER.match(name)}
        if encoded and encoded.states is not None and is_same(source, encoded.source):
            constants = {**(constants or {}), "encoder_outputs": (encoded.states,)}
        result = call(self.module, tensors, constants)
        if encoded and DECODER_TOKENS in arrays:
            encoded.source, encoded.states = source, getattr(result, _STATES, None)
        outputs, unused = find_outputs(result, self.outputs)
        expected = {*self.graph.origin.dropped_outputs, *([_STATES] if DECODER_TOKENS in arrays else [])}
        self._unused.update(dict.fromkeys(path for path in unused if path not in expected))
        return outputs

    def warnings(self) -> list[str]:
        text = f"not compared, since only the module returns them: {listed(self._unused, 4)}"
        return [text] if self._unused else []


class _TorchRunner(BaseRunner):
    def __init__(self, side: TorchSide) -> None:
        super().__init__(side.name)
        self._side, self._stack, self._encoded = side, ExitStack(), _Encoded()

    def activate_impl(self) -> None:
        self._stack.enter_context(evaluating(self._side.module))

    def deactivate_impl(self) -> None:
        self._stack.close()

    def get_input_metadata_impl(self) -> TensorMetadata:
        return self._side.inputs

    @needs_no_copies
    def infer_impl(self, feed_dict: dict[str, Any]) -> dict[str, Any]:
        return {name: to_array(tensor).copy() for name, tensor in self._side.run(feed_dict, self._encoded).items()}

    def library_version(self) -> str:
        return f"torch {sys.modules['torch'].__version__}"
