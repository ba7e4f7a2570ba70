"""`OnnxFromKeras`: convert a Keras model. It needs the extra `tf`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from onnx import ModelProto

from onnxchain.errors import InputError, import_extra, one_line
from onnxchain.loaders.base import FilePath, Loader, immediate
from onnxchain.loaders.evaluation import Upstream
from onnxchain.loaders.frameworks.tf2onnx_conversion import check_opset, convert_function, tensorflow
from onnxchain.loaders.graph.io import require_file


@dataclass(frozen=True)
class OnnxFromKeras(Loader[ModelProto]):
    """Convert a Keras model to ONNX, in inference mode. The step fails on an op that tf2onnx does not support."""

    uses_framework: ClassVar[bool] = True

    path: FilePath | Callable[..., Any]
    """A `.keras` or `.h5` file. In Python it may also be a Keras model, or a callable that returns one."""
    opset: int | None = None
    """The ONNX opset version to write, from 7 to 18. The default is 17."""
    optimize: bool | None = None
    """If False, skip tf2onnx's optimizer."""
    input_signature: Any = field(default=None, metadata={"python_only": True})
    """A `tf.TensorSpec` for each argument of the model. It is required for a subclassed model."""

    def load(self, upstream: Upstream) -> ModelProto:
        check_opset(self.opset)
        tf, model = tensorflow(), self._model()
        signature = self.input_signature or _signature(model)
        specs = signature if isinstance(signature, list | tuple) else [signature]
        # A functional model takes all its inputs as one argument.
        arguments = [list(specs)] if len(specs) > 1 and getattr(model, "inputs", None) else specs
        function = tf.function(lambda *inputs: model(*inputs, training=False)).get_concrete_function(*arguments)
        layers = getattr(model, "output_names", None) or ()
        return convert_function(function, self.opset, self.optimize is not False, layers)

    def _model(self) -> Any:
        keras = import_extra("keras", "tf")
        if isinstance(self.path, str | os.PathLike):
            path = Path(self.path).expanduser()
            if (path / "saved_model.pb").is_file():
                raise InputError(f"{path} is a SavedModel. Use OnnxFromSavedModel.")
            require_file(path)
            try:
                return keras.models.load_model(path, compile=False)
            except (OSError, TypeError, ValueError) as error:
                raise InputError(f"Keras cannot load {path}: {one_line(error)}") from error
        model = self.path() if callable(self.path) and not _is_model(self.path) else self.path
        if not _is_model(model):
            raise InputError(f"expected a Keras model or its path, not {type(model).__name__}.")
        return model


onnx_from_keras = immediate(OnnxFromKeras)


def _is_model(value: object) -> bool:
    return hasattr(value, "layers") and hasattr(value, "weights")


def _signature(model: Any) -> list[Any]:
    tf = tensorflow()
    if not getattr(model, "inputs", None):
        raise InputError("the model does not state its inputs. Give input_signature, or start it with keras.Input.")
    structure = getattr(model, "_inputs_struct", None)
    if isinstance(structure, Mapping):
        return [{key: tf.TensorSpec(tensor.shape, tensor.dtype, key) for key, tensor in structure.items()}]
    return [tf.TensorSpec(tensor.shape, tensor.dtype, tensor.name) for tensor in model.inputs]
