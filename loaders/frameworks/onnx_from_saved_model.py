"""`OnnxFromSavedModel`: convert a TensorFlow SavedModel. It needs the extra `tf`."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

from onnx import ModelProto

from onnxchain.errors import InputError, did_you_mean, one_line
from onnxchain.loaders.base import FilePath, Loader, immediate
from onnxchain.loaders.evaluation import Upstream
from onnxchain.loaders.frameworks.tf2onnx_conversion import check_opset, convert_function, tensorflow


@dataclass(frozen=True)
class OnnxFromSavedModel(Loader[ModelProto]):
    """Convert one signature of a TensorFlow SavedModel. The step fails on an op that tf2onnx does not support."""

    uses_framework: ClassVar[bool] = True

    path: FilePath
    """The folder that holds `saved_model.pb`."""
    opset: int | None = None
    """The ONNX opset version to write, from 7 to 18. The default is 17."""
    optimize: bool | None = None
    """If False, skip tf2onnx's optimizer."""
    signature: str | None = None
    """The name of the signature to convert. The default is the model's only signature, or else `serving_default`."""

    def load(self, upstream: Upstream) -> ModelProto:
        check_opset(self.opset)
        tf, path = tensorflow(), Path(self.path).expanduser()
        folder = path.parent if path.name == "saved_model.pb" else path
        if not tf.saved_model.contains_saved_model(str(folder)):
            raise InputError(f"{folder} is not a SavedModel: expected a folder that contains saved_model.pb.")
        try:
            loaded = tf.saved_model.load(str(folder))  # it owns the variables, so it must outlive the conversion
        except (OSError, RuntimeError, ValueError, tf.errors.OpError) as error:
            raise InputError(f"TensorFlow cannot load {folder}: {one_line(error)}") from error
        known = list(loaded.signatures)
        name = self.signature or (known[0] if len(known) == 1 else "serving_default")
        if name not in known:
            raise InputError(f"{folder} has no signature {name!r}.{did_you_mean(name, known) or ' Save it with one.'}")
        return convert_function(loaded.signatures[name], self.opset, self.optimize is not False)


onnx_from_saved_model = immediate(OnnxFromSavedModel)
