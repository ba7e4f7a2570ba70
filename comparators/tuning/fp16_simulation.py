"""Simulate true float16 arithmetic on a CPU.

On the CPU, ONNX Runtime runs most float16 nodes in float32 and does not round between them, which hides overflow and
most of the error. Explicit Casts around each node restore both. Accumulation within a node stays in float32, as on a
GPU.
"""

from __future__ import annotations

from onnx import TensorProto

from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.analysis import Analysis
from onnxchain.loaders.graph.ir import Node, Tensor, edits
from onnxchain.runners.onnxrt import OnnxrtBackend
from onnxchain.runners.side import ModelSide

_FLOAT16, _FLOAT32 = int(TensorProto.FLOAT16), int(TensorProto.FLOAT)
_OPS_WITHOUT_ROUNDING = {"BitCast", "Cast", "CastLike", "Constant", "ConstantOfShape", "Shape", "Size"}


def simulation(converted: Graph) -> ModelSide:
    """Return a side that computes what a float16 model would on float16 hardware. Tensors keep their names."""
    graph = converted.copy()
    analysis = Analysis(graph.index)
    fp16_tensors = {
        t for node in graph.nodes() for t in node.inputs + node.outputs if t and analysis[t].dtype == _FLOAT16
    }
    widened: dict[Tensor, Tensor] = {}
    for node in [node for node in graph.nodes() if _computes_in_fp16(node, fp16_tensors, analysis)]:
        for position, tensor in enumerate(node.inputs):
            if tensor in fp16_tensors:
                if tensor not in widened:
                    widened[tensor] = edits.new_tensor(tensor.scope, f"{tensor.name}_widened")
                    edits.add_node(tensor.scope, "Cast", [tensor], [widened[tensor]], {"to": _FLOAT32})
                edits.set_input(node, position, widened[tensor])
        for position, tensor in enumerate(node.outputs):
            if tensor in fp16_tensors:
                exact = edits.new_tensor(node.scope, f"{tensor.name}_unrounded")
                edits.set_output(node, position, exact)
                edits.add_node(node.scope, "Cast", [exact], [tensor], {"to": _FLOAT16})
    # The optimizer would fuse some of the Casts away.
    return ModelSide("the float16 model", graph, OnnxrtBackend(optimization_level="none"))


def _computes_in_fp16(node: Node, fp16_tensors: set[Tensor], analysis: Analysis) -> bool:
    is_custom = node.domain not in ("", "com.microsoft")
    if node.op in _OPS_WITHOUT_ROUNDING or is_custom or node.subgraphs or fp16_tensors.isdisjoint(node.inputs):
        return False
    states_type = any(attribute.name in ("dtype", "output_dtype") for attribute in node.proto.attribute)
    return not states_type and all(analysis[t].container is None for t in node.inputs + node.outputs if t)
