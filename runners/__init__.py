"""Backends that run a model, and the inputs to run it on."""

from typing import TYPE_CHECKING

from onnxchain import _lazy

if TYPE_CHECKING:
    from onnxchain.runners.base import Backend as Backend, BaseRunner as BaseRunner
    from onnxchain.runners.genai import GenaiBackend as GenaiBackend
    from onnxchain.runners.inputs.generated.generator import generate_feeds as generate_feeds
    from onnxchain.runners.inputs.real.audio import Audio as Audio
    from onnxchain.runners.inputs.real.images import Images as Images
    from onnxchain.runners.inputs.real.text import Text as Text
    from onnxchain.runners.inputs.shape_syntax import split_nodename_and_shape as split_nodename_and_shape
    from onnxchain.runners.inputs.spec import Inputs as Inputs
    from onnxchain.runners.isolation.isolated import Isolated as Isolated
    from onnxchain.runners.onnx_backend import OnnxBackend as OnnxBackend
    from onnxchain.runners.onnxrt import (
        OnnxrtBackend as OnnxrtBackend,
        OnnxrtRunner as OnnxrtRunner,
        SessionFromOnnx as SessionFromOnnx,
        session_from_onnx as session_from_onnx,
    )
    from onnxchain.runners.openvino import OpenVinoBackend as OpenVinoBackend, OpenVinoRunner as OpenVinoRunner
    from onnxchain.runners.reference import ReferenceBackend as ReferenceBackend, ReferenceRunner as ReferenceRunner
    from onnxchain.runners.roles.role import Role as Role
    from onnxchain.runners.run_node import run_node as run_node
    from onnxchain.runners.trt.backend import TrtBackend as TrtBackend
    from onnxchain.runners.trt.config import CreateConfig as CreateConfig, create_config as create_config
    from onnxchain.runners.trt.engines import (
        BytesFromEngine as BytesFromEngine,
        EngineBytesFromNetwork as EngineBytesFromNetwork,
        EngineFromBytes as EngineFromBytes,
        EngineFromNetwork as EngineFromNetwork,
        EngineFromPath as EngineFromPath,
        SaveEngine as SaveEngine,
        bytes_from_engine as bytes_from_engine,
        engine_bytes_from_network as engine_bytes_from_network,
        engine_from_bytes as engine_from_bytes,
        engine_from_network as engine_from_network,
        engine_from_path as engine_from_path,
        save_engine as save_engine,
    )
    from onnxchain.runners.trt.network import (
        LoadPlugins as LoadPlugins,
        NetworkFromOnnxBytes as NetworkFromOnnxBytes,
        NetworkFromOnnxPath as NetworkFromOnnxPath,
        load_plugins as load_plugins,
        network_from_onnx_bytes as network_from_onnx_bytes,
        network_from_onnx_path as network_from_onnx_path,
    )
    from onnxchain.runners.trt.profiles import Profile as Profile
    from onnxchain.runners.trt.runner import TrtRunner as TrtRunner
    from onnxchain.runners.web.backend import WebBackend as WebBackend
else:
    __getattr__, __dir__ = _lazy.attach(__name__)
