"""Simulate true float16 arithmetic on a CPU.

On the CPU, ONNX Runtime runs most float16 nodes in float32 and does not round between them, which hides overflow and
most of the error. Explicit Casts around each node restore both. Accumulation within a node stays in float32, as on a
GPU.
"""

from __future__ import annotations

import itertools
import re
from dataclasses import dataclass, replace
from typing import Self

from onnx import TensorProto

from onnxchain.loaders.graph import Graph, protos
from onnxchain.loaders.graph.analysis import Analysis
from onnxchain.loaders.graph.ir import Node, Tensor, edits, remove_unused_initializers, stored_value
from onnxchain.loaders.graph.passes import converted, inline_functions
from onnxchain.runners.base import Backend
from onnxchain.runners.onnxrt import OnnxrtBackend
from onnxchain.runners.precision import Precision
from onnxchain.runners.side import ModelSide

_FLOAT16, _FLOAT32 = int(TensorProto.FLOAT16), int(TensorProto.FLOAT)
_OPS_WITHOUT_ROUNDING = {"BitCast", "Cast", "CastLike", "Constant", "ConstantOfShape", "Shape", "Size"}


@dataclass(frozen=True)
class Simulation(ModelSide):
    """A side that computes what a float16 model would on float16 hardware. Tensors keep their names."""

    original: Graph

    def exposing(self, names: list[str]) -> Self:
        original = ModelSide(self.name, self.original, self.backend)
        known = [name for name in names if original.computes(name)]
        return replace(super().exposing(names), original=original.exposing(known).graph)


def is_simulating(tensor: Tensor) -> bool:
    """Return whether a tensor of a simulation lies between a node and the Casts that round for it."""
    return tensor.producer is not None and re.search(r"_(widened|unrounded)(_\d+)?$", tensor.name) is not None


def hides_float16(side: ModelSide) -> bool:
    """Return whether a side's model has nodes in float16 that its backend would compute in float32."""
    if (
        not side.backend.target().widens_float16
        or side.backend.preset() != Precision.FP32
        or isinstance(side, Simulation)
    ):
        return False
    stored = (tensor.data_type for tensor, _ in protos.all_tensors(side.graph.snapshot()))
    ports = (port.info.type.tensor_type.elem_type for port in side.graph.index.main.input_ports)
    casts = (node.attribute("to") for node in side.graph.nodes() if node.op == "Cast")
    return _FLOAT16 in itertools.chain(ports, casts, stored)


def _as_simulator(backend: Backend) -> Backend:
    """The simulation needs ONNX Runtime without its optimizer, which would fuse some of the Casts away."""
    return (backend if isinstance(backend, OnnxrtBackend) else OnnxrtBackend()).optimizing("none")


def has_more_float16(reference: Graph, candidate: Graph) -> bool:
    """Return whether the candidate computes a tensor in float16 that the reference has in float32."""
    return not _computed_as(reference, _FLOAT32).isdisjoint(_computed_as(candidate, _FLOAT16))


def _computed_as(graph: Graph, dtype: int) -> set[str]:
    analysis = Analysis(graph.index)
    nodes = (node for node in graph.nodes() if node.op not in _OPS_WITHOUT_ROUNDING)
    return {tensor.name for node in nodes for tensor in node.outputs if tensor and analysis[tensor].dtype == dtype}


def simulation(side: ModelSide) -> Simulation:
    graph = side.graph.copy()
    inline_functions(graph)
    analysis = Analysis(graph.index)
    fp16_tensors = {
        t for node in graph.nodes() for t in node.inputs + node.outputs if t and analysis[t].dtype == _FLOAT16
    }
    widened: dict[Tensor, Tensor] = {}
    for node in [node for node in graph.nodes() if _computes_in_fp16(node, fp16_tensors, analysis)]:
        for position, tensor in enumerate(node.inputs):
            if tensor in fp16_tensors:
                if tensor not in widened and (stored := stored_value(tensor)) is not None:
                    wide = converted(graph.weights, stored, _FLOAT32)
                    widened[tensor] = edits.add_constant(tensor.scope, f"{tensor.name}_widened", wide)
                elif tensor not in widened:
                    widened[tensor] = edits.new_tensor(tensor.scope, f"{tensor.name}_widened")
                    edits.add_node(tensor.scope, "Cast", [tensor], [widened[tensor]], {"to": _FLOAT32})
                edits.set_input(node, position, widened[tensor])
        for position, tensor in enumerate(node.outputs):
            if tensor in fp16_tensors:
                exact = edits.new_tensor(node.scope, f"{tensor.name}_unrounded")
                edits.set_output(node, position, exact)
                edits.add_node(node.scope, "Cast", [exact], [tensor], {"to": _FLOAT16})
    remove_unused_initializers(list(widened))
    for narrow, wide_copy in widened.items():
        if not narrow.is_defined:
            edits.rename(wide_copy, narrow.name)
    return Simulation(side.name, graph, _as_simulator(side.backend), side.graph)


def _computes_in_fp16(node: Node, fp16_tensors: set[Tensor], analysis: Analysis) -> bool:
    is_custom = node.domain not in ("", "com.microsoft")
    if node.op in _OPS_WITHOUT_ROUNDING or is_custom or node.subgraphs or fp16_tensors.isdisjoint(node.inputs):
        return False
    states_type = any(attribute.name in ("dtype", "output_dtype") for attribute in node.proto.attribute)
    return not states_type and all(analysis[t].container is None for t in node.inputs + node.outputs if t)
