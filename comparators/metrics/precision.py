"""Choose a tolerance preset from the lowest precision that a model computes in."""

from __future__ import annotations

from collections.abc import Iterable

from onnx import ModelProto, TensorProto

from onnxchain.comparators.metrics.tolerance import PRESETS
from onnxchain.loaders.graph import Graph, protos
from onnxchain.loaders.graph.ir import QUANTIZING_OPS, edits
from onnxchain.loaders.graph.passes import eliminate_dead_code
from onnxchain.runners.side import Side

_QUANTIZED_HINTS = ("QLinear", "Integer", "Quantize", "QAttention", "QGemm", "QMoE", "NBits", "Bnb4")
_PRESET_OF = {TensorProto.FLOAT16: "fp16", TensorProto.BFLOAT16: "bf16"}


def lowest(presets: Iterable[str]) -> str:
    """Return the preset with the lowest precision."""
    return max(presets, key=list(PRESETS).index)


def preset_of(side: Side) -> str:
    """Return the tolerance preset for the lowest precision that a side's model or backend computes in."""
    return lowest([_model_preset(side.graph), side.backend.preset()])


def _model_preset(graph: Graph) -> str:
    """Return a model's preset, ignoring dead code: an unused low-precision tensor must not loosen the check."""
    if _preset_of(graph.snapshot()) == "fp32":
        return "fp32"
    live = graph.copy()
    main = live.index.main
    eliminate_dead_code(main)
    edits.set_inputs(main, [port for port in main.input_ports if port.tensor.is_used])
    eliminate_dead_code(main)
    return _preset_of(live.skeleton())


def _preset_of(model: ModelProto) -> str:
    types = {info.type.tensor_type.elem_type for info in (*model.graph.input, *model.graph.output)}
    types |= {tensor.data_type for tensor, _ in protos.all_tensors(model)}
    for node in protos.all_nodes(model):
        if node.op_type in QUANTIZING_OPS or any(hint in node.op_type for hint in _QUANTIZED_HINTS):
            return "int8"
        if node.op_type == "Cast":
            types |= {attribute.i for attribute in node.attribute if attribute.name == "to"}
    return lowest(["fp32", *(name for dtype, name in _PRESET_OF.items() if dtype in types)])
