"""`OnnxFromTorch`: export a PyTorch module. It needs the extra `torch`."""

from __future__ import annotations

import contextlib
import inspect
import io
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import onnx

from onnxchain import _system
from onnxchain.errors import InputError, OnnxchainError, StepError, did_you_mean, import_extra, one_line
from onnxchain.loaders.base import FilePath, Loader, immediate
from onnxchain.loaders.evaluation import Upstream
from onnxchain.loaders.frameworks.torch_call import call
from onnxchain.loaders.frameworks.torch_module import TorchModule
from onnxchain.loaders.frameworks.torch_values import evaluating, is_tensor, leaves, to_tensor
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.io import require_file


@dataclass(frozen=True)
class OnnxFromTorch(Loader[onnx.ModelProto]):
    """Export a PyTorch module, in eval mode. A `Verify` later in the chain takes the module as its reference.

    Inputs are named after the arguments of `forward`, and outputs after their keys or fields. Outputs without those are
    called `output`, or `output_0` and so on. A decoder's cache is returned as `present.0.key` and so on.
    """

    cacheable: ClassVar[bool] = False  # what a module computes may depend on any object or global
    source_keyword: ClassVar[str] = "module"

    module: TorchModule | Any
    """The module. In a config it is `{script, name}`, or the step follows a `TorchModule`."""
    example: FilePath | Mapping[str, Any] | Any
    """The arguments to trace with: a tensor, a tuple or a dict of them, an `.npz` file, or a dict of the shapes of
    float32 tensors."""
    dynamic_axes: Mapping[str, Mapping[int, str] | Sequence[int]] | None = None
    """For each input, the axes that may have any size, with their names: `{x: {0: batch}}`."""
    opset: int | None = None
    """The opset version to write. The default is the exporter's."""
    dynamo: bool = True
    """Whether to use the exporter that is built on `torch.export`. If False, TorchScript traces the module."""

    def __post_init__(self) -> None:
        if not isinstance(self.module, TorchModule):
            object.__setattr__(self, "module", TorchModule(self.module))

    def sources(self) -> tuple[Any, ...]:
        return (self.module,)

    def load(self, upstream: Upstream) -> Graph:
        torch = import_extra("torch", "torch")
        module = upstream.value(self.module)
        feed, constants = self.arguments(module)

        def run(inner: Any, tensors: Sequence[Any]) -> dict[str, Any]:
            return dict(leaves(call(inner, dict(zip(feed, tensors, strict=True)), constants)))

        class Flat(torch.nn.Module):  # type: ignore[name-defined, misc]
            def forward(self, *tensors: Any) -> tuple[Any, ...]:
                return tuple(run(self.model, tensors).values())

        flat = Flat()
        flat.model = module
        with evaluating(flat), _system.temporary_folder() as folder, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                paths = list(run(module, [tensor.clone() for tensor in feed.values()]))
                outputs = [_output_name(path, len(paths), feed) for path in paths]
                with contextlib.redirect_stdout(io.StringIO()):
                    torch.onnx.export(
                        flat,
                        tuple(tensor.clone() for tensor in feed.values()),
                        path := os.path.join(folder, "model.onnx"),
                        input_names=list(feed),
                        output_names=outputs,
                        opset_version=self.opset,
                        dynamo=self.dynamo,
                        **self._dynamic_options(feed, outputs),
                    )
            except OnnxchainError:
                raise
            except Exception as error:
                cause = error.__cause__ or error
                reason = f"{type(cause).__name__}: {one_line(cause)}"
                raise StepError(f"PyTorch cannot export the module: {reason}") from error
            model = onnx.load(path)
        written = next((entry.version for entry in model.opset_import if not entry.domain), self.opset)
        if self.opset not in (None, written):
            raise StepError(f"the exporter wrote opset {written} for {self.opset}. Leave opset to ConvertOpset.")
        return Graph.from_onnx(model)

    def arguments(self, module: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the example's tensors by input name, and its other values by argument name."""
        example = self.example
        if isinstance(example, str | os.PathLike):
            require_file(path := Path(example).expanduser())
            try:
                example = dict(np.load(path))
            except (TypeError, ValueError) as error:
                raise InputError(f"{path} is not an .npz file of arrays.") from error
        if not isinstance(example, Mapping):
            values = example if isinstance(example, tuple | list) else (example,)
            parameters = inspect.signature(module.forward).parameters.values()
            names = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
            example = {names[i] if i < len(names) else f"input_{i}": value for i, value in enumerate(values)}
        feed, constants = dict[str, Any](), dict[str, Any]()
        generator = np.random.default_rng(0)
        are_shapes = not any(leaves(example))
        for name, value in example.items():
            if are_shapes and isinstance(value, list | tuple):
                value = generator.standard_normal([int(size) for size in value], np.float32)
            found = dict(leaves(value, name, cache=name))
            feed |= {path: item if is_tensor(item) else to_tensor(item, module) for path, item in found.items()}
            constants |= {} if found else {name: value}
        if not feed:
            raise InputError("the example has no tensor.")
        return feed, constants

    def _dynamic_options(self, feed: Mapping[str, Any], outputs: Sequence[str]) -> dict[str, Any]:
        axes: dict[str, dict[int, str]] = {}
        for name, given in (self.dynamic_axes or {}).items():
            if name not in (*feed, *outputs):
                raise InputError(f"dynamic_axes names no input {name!r}.{did_you_mean(name, feed)}")
            axes[name] = dict(given) if isinstance(given, Mapping) else {axis: f"{name}_{axis}" for axis in given}
        if not (self.dynamo and axes):
            return {"dynamic_axes": axes or None}
        return {"dynamic_shapes": (tuple(axes.get(name) for name in feed),)}


onnx_from_torch = immediate(OnnxFromTorch)


def _output_name(path: str, count: int, inputs: Mapping[str, Any]) -> str:
    if path[:1].isalpha():
        return f"{path}_out" if path in inputs else path
    return "output" if count == 1 else f"output_{path}"
