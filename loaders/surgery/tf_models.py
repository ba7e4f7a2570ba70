"""Steps that import Keras models and SavedModels. They need the extra `tf`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar

from onnx import ModelProto

from onnxchain.errors import InputError, import_extra, nearest, one_line
from onnxchain.loaders.base import FilePath, Loader, immediate
from onnxchain.loaders.evaluation import Upstream
from onnxchain.loaders.graph.io.reader import require_file
from onnxchain.loaders.surgery.tf_conversion import check_opset, convert_function, tensorflow

_OPSET = 17


@dataclass(frozen=True)
class OnnxFromKeras(Loader[ModelProto]):
    """Convert a Keras model, in inference mode. An op that tf2onnx does not support is an error."""

    uses_framework: ClassVar[bool] = True

    path: FilePath | Callable[..., Any]
    """A `.keras` or `.h5` file. From Python also the model, or a callable that returns it."""
    opset: int | None = None
    """From 7 to 18. The default is 17."""
    optimize: bool | None = None
    """False skips tf2onnx's optimizer."""
    input_signature: Any = field(default=None, metadata={"python_only": True})
    """A `tf.TensorSpec` for each argument. A subclassed model needs it."""

    def load(self, upstream: Upstream) -> ModelProto:
        check_opset(self.opset)
        tf, model = tensorflow(), self._model()
        signature = self.input_signature or _signature(model)
        specs = signature if isinstance(signature, list | tuple) else [signature]
        # A functional model takes all its inputs as one argument.
        arguments = [list(specs)] if len(specs) > 1 and getattr(model, "inputs", None) else specs
        function = tf.function(lambda *inputs: model(*inputs, training=False)).get_concrete_function(*arguments)
        names = _output_names(function.structured_outputs, getattr(model, "output_names", None) or ())
        return convert_function(function, names, self.opset or _OPSET, self.optimize is not False)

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


@dataclass(frozen=True)
class OnnxFromSavedModel(Loader[ModelProto]):
    """Convert one signature of a TensorFlow SavedModel. An op that tf2onnx does not support is an error."""

    uses_framework: ClassVar[bool] = True

    path: FilePath
    """The folder that holds `saved_model.pb`."""
    opset: int | None = None
    """From 7 to 18. The default is 17."""
    optimize: bool | None = None
    """False skips tf2onnx's optimizer."""
    signature: str | None = None
    """The default is `serving_default`, or the only one."""

    def load(self, upstream: Upstream) -> ModelProto:
        check_opset(self.opset)
        tf, path = tensorflow(), Path(self.path).expanduser()
        folder = path.parent if path.name == "saved_model.pb" else path
        if not tf.saved_model.contains_saved_model(str(folder)):
            raise InputError(f"{folder} is not a SavedModel: it is no folder with a saved_model.pb in it.")
        try:
            loaded = tf.saved_model.load(str(folder))  # it owns the variables, so it must outlive the conversion
        except (OSError, RuntimeError, ValueError, tf.errors.OpError) as error:
            raise InputError(f"TensorFlow cannot load {folder}: {one_line(error)}") from error
        known = list(loaded.signatures)
        name = self.signature or (known[0] if len(known) == 1 else "serving_default")
        if name not in known:
            raise InputError(f"{folder} has no signature {name!r}.{nearest(name, known) or ' Save it with one.'}")
        function = loaded.signatures[name]
        names = _output_names(function.structured_outputs, ())
        return convert_function(function, names, self.opset or _OPSET, self.optimize is not False)


onnx_from_keras = immediate(OnnxFromKeras)
onnx_from_saved_model = immediate(OnnxFromSavedModel)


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


def _output_names(outputs: Any, layers: list[str] | tuple[()]) -> list[str]:
    """The keys of a dict, or else the names of the last layers, or else `output_0` and so on."""
    count = sum(item is not None for item in tensorflow().nest.flatten(outputs))
    names = sorted(map(str, outputs)) if isinstance(outputs, Mapping) else list(layers)
    return names if len(names) == len(set(names)) == count else [f"output_{position}" for position in range(count)]
