"""Lazy steps that read, change and write ONNX models."""

from typing import TYPE_CHECKING

from onnxchain import _lazy

if TYPE_CHECKING:
    from onnxchain.errors import (
        BackendError as BackendError,
        InputError as InputError,
        OnnxchainError as OnnxchainError,
        StepError as StepError,
    )
    from onnxchain.loaders.base import (
        FilePath as FilePath,
        Loader as Loader,
        ModelSource as ModelSource,
        Transform as Transform,
        immediate as immediate,
    )
    from onnxchain.loaders.bytes_from_onnx import BytesFromOnnx as BytesFromOnnx, bytes_from_onnx as bytes_from_onnx
    from onnxchain.loaders.bytes_from_path import BytesFromPath as BytesFromPath, bytes_from_path as bytes_from_path
    from onnxchain.loaders.check_model import CheckModel as CheckModel, check_model as check_model
    from onnxchain.loaders.compose import Compose as Compose, compose as compose
    from onnxchain.loaders.convert_opset import ConvertOpset as ConvertOpset, convert_opset as convert_opset
    from onnxchain.loaders.convert_to_fp16 import ConvertToFp16 as ConvertToFp16, convert_to_fp16 as convert_to_fp16
    from onnxchain.loaders.evaluation import Upstream as Upstream
    from onnxchain.loaders.extract_subgraph import (
        ExtractSubgraph as ExtractSubgraph,
        extract_subgraph as extract_subgraph,
    )
    from onnxchain.loaders.fold_constants import FoldConstants as FoldConstants, fold_constants as fold_constants
    from onnxchain.loaders.frameworks.onnx_from_torch import (
        OnnxFromTorch as OnnxFromTorch,
        onnx_from_torch as onnx_from_torch,
    )
    from onnxchain.loaders.frameworks.onnx_from_transformers import (
        OnnxFromTransformers as OnnxFromTransformers,
        onnx_from_transformers as onnx_from_transformers,
    )
    from onnxchain.loaders.frameworks.torch_module import TorchModule as TorchModule
    from onnxchain.loaders.freeze_defaults import FreezeDefaults as FreezeDefaults, freeze_defaults as freeze_defaults
    from onnxchain.loaders.fuse import Fuse as Fuse, fuse as fuse
    from onnxchain.loaders.graph.target import Target as Target
    from onnxchain.loaders.gs_from_onnx import GsFromOnnx as GsFromOnnx, gs_from_onnx as gs_from_onnx
    from onnxchain.loaders.infer_shapes import InferShapes as InferShapes, infer_shapes as infer_shapes
    from onnxchain.loaders.inline_functions import (
        InlineFunctions as InlineFunctions,
        inline_functions as inline_functions,
    )
    from onnxchain.loaders.invoke_from_script import (
        InvokeFromScript as InvokeFromScript,
        invoke_from_script as invoke_from_script,
    )
    from onnxchain.loaders.make_batch_dynamic import (
        MakeBatchDynamic as MakeBatchDynamic,
        make_batch_dynamic as make_batch_dynamic,
    )
    from onnxchain.loaders.modify_outputs import (
        MARK_ALL as MARK_ALL,
        ModifyOutputs as ModifyOutputs,
        modify_outputs as modify_outputs,
    )
    from onnxchain.loaders.onnx_from_bytes import OnnxFromBytes as OnnxFromBytes, onnx_from_bytes as onnx_from_bytes
    from onnxchain.loaders.onnx_from_gs import OnnxFromGs as OnnxFromGs, onnx_from_gs as onnx_from_gs
    from onnxchain.loaders.onnx_from_path import OnnxFromPath as OnnxFromPath, onnx_from_path as onnx_from_path
    from onnxchain.loaders.quantize_dynamic import (
        QuantizeDynamic as QuantizeDynamic,
        quantize_dynamic as quantize_dynamic,
    )
    from onnxchain.loaders.rename_tensors import RenameTensors as RenameTensors, rename_tensors as rename_tensors
    from onnxchain.loaders.save_bytes import SaveBytes as SaveBytes, save_bytes as save_bytes
    from onnxchain.loaders.save_onnx import SaveOnnx as SaveOnnx, save_onnx as save_onnx
    from onnxchain.loaders.set_input_shapes import (
        SetInputShapes as SetInputShapes,
        set_input_shapes as set_input_shapes,
    )
    from onnxchain.loaders.set_metadata import SetMetadata as SetMetadata, set_metadata as set_metadata
    from onnxchain.loaders.set_upper_bound import SetUpperBound as SetUpperBound, set_upper_bound as set_upper_bound
    from onnxchain.loaders.simplify import Simplify as Simplify, simplify as simplify
    from onnxchain.loaders.surgery import *  # noqa: F403
    from onnxchain.loaders.tensor_metadata import TensorMetadata as TensorMetadata
else:
    __getattr__, __dir__ = _lazy.attach(__name__)
