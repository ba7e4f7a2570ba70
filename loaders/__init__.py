"""Lazy steps that read, change and write ONNX models."""

from typing import TYPE_CHECKING

from onnxchain import _lazy

if TYPE_CHECKING:
    from onnxchain.loaders.base import (
        FilePath as FilePath,
        Loader as Loader,
        ModelSource as ModelSource,
        Transform as Transform,
        immediate as immediate,
    )
    from onnxchain.loaders.evaluation import Upstream as Upstream
    from onnxchain.loaders.folding import FoldConstants as FoldConstants, fold_constants as fold_constants
    from onnxchain.loaders.graph.errors import (
        BackendError as BackendError,
        InputError as InputError,
        OnnxchainError as OnnxchainError,
        StepError as StepError,
    )
    from onnxchain.loaders.loading import OnnxFromPath as OnnxFromPath, onnx_from_path as onnx_from_path
    from onnxchain.loaders.metadata import TensorMetadata as TensorMetadata
    from onnxchain.loaders.outputs import (
        MARK_ALL as MARK_ALL,
        ModifyOutputs as ModifyOutputs,
        modify_outputs as modify_outputs,
    )
    from onnxchain.loaders.saving import SaveOnnx as SaveOnnx, save_onnx as save_onnx
else:
    __getattr__, __dir__ = _lazy.attach(__name__)
