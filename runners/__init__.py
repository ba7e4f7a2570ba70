"""Backends that run a model, and the inputs to run it on."""

from typing import TYPE_CHECKING

from onnxchain import _lazy

if TYPE_CHECKING:
    from onnxchain.runners.base import Backend as Backend, BaseRunner as BaseRunner
    from onnxchain.runners.generation import generate_feeds as generate_feeds
    from onnxchain.runners.inputs import Inputs as Inputs
    from onnxchain.runners.onnxrt import (
        OnnxrtBackend as OnnxrtBackend,
        OnnxrtRunner as OnnxrtRunner,
        SessionFromOnnx as SessionFromOnnx,
        session_from_onnx as session_from_onnx,
    )
    from onnxchain.runners.shape_specs import split_nodename_and_shape as split_nodename_and_shape
else:
    __getattr__, __dir__ = _lazy.attach(__name__)
