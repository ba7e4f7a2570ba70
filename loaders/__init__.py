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
    from onnxchain.loaders.bounding import SetUpperBound as SetUpperBound, set_upper_bound as set_upper_bound
    from onnxchain.loaders.checking import CheckModel as CheckModel, check_model as check_model
    from onnxchain.loaders.evaluation import Upstream as Upstream
    from onnxchain.loaders.extracting import ExtractSubgraph as ExtractSubgraph, extract_subgraph as extract_subgraph
    from onnxchain.loaders.folding import FoldConstants as FoldConstants, fold_constants as fold_constants
    from onnxchain.loaders.graphsurgeon import (
        GsFromOnnx as GsFromOnnx,
        OnnxFromGs as OnnxFromGs,
        gs_from_onnx as gs_from_onnx,
        onnx_from_gs as onnx_from_gs,
    )
    from onnxchain.loaders.half_precision import ConvertToFp16 as ConvertToFp16, convert_to_fp16 as convert_to_fp16
    from onnxchain.loaders.loading import OnnxFromPath as OnnxFromPath, onnx_from_path as onnx_from_path
    from onnxchain.loaders.metadata import TensorMetadata as TensorMetadata
    from onnxchain.loaders.naming import (
        RenameTensors as RenameTensors,
        SetMetadata as SetMetadata,
        rename_tensors as rename_tensors,
        set_metadata as set_metadata,
    )
    from onnxchain.loaders.opsets import ConvertOpset as ConvertOpset, convert_opset as convert_opset
    from onnxchain.loaders.outputs import (
        MARK_ALL as MARK_ALL,
        ModifyOutputs as ModifyOutputs,
        modify_outputs as modify_outputs,
    )
    from onnxchain.loaders.quantizing import QuantizeDynamic as QuantizeDynamic, quantize_dynamic as quantize_dynamic
    from onnxchain.loaders.saving import SaveOnnx as SaveOnnx, save_onnx as save_onnx
    from onnxchain.loaders.scripts import InvokeFromScript as InvokeFromScript, invoke_from_script as invoke_from_script
    from onnxchain.loaders.serialized import (
        BytesFromOnnx as BytesFromOnnx,
        BytesFromPath as BytesFromPath,
        OnnxFromBytes as OnnxFromBytes,
        SaveBytes as SaveBytes,
        bytes_from_onnx as bytes_from_onnx,
        bytes_from_path as bytes_from_path,
        onnx_from_bytes as onnx_from_bytes,
        save_bytes as save_bytes,
    )
    from onnxchain.loaders.shapes import (
        InferShapes as InferShapes,
        SetInputShapes as SetInputShapes,
        infer_shapes as infer_shapes,
        set_input_shapes as set_input_shapes,
    )
    from onnxchain.loaders.simplifying import Simplify as Simplify, simplify as simplify
    from onnxchain.loaders.surgery import *  # noqa: F403
else:
    __getattr__, __dir__ = _lazy.attach(__name__)
