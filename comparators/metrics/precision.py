"""The lowest precision that each output of a model is computed in, which chooses its default tolerance."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from onnx import NodeProto, TensorProto

from onnxchain.comparators.metrics.tolerance import PRESETS
from onnxchain.loaders.graph import Graph, protos
from onnxchain.loaders.graph.ir import Node, Tensor, is_quantized_op, stored_or_default_value
from onnxchain.runners.pytorch.side import TorchSide
from onnxchain.runners.side import ModelSide, Side

_FOUR_BIT_OPS = ("MatMulNBits", "MatMulBnb4", "GatherBlockQuantized")
_PRESET_OF: dict[int, str] = {TensorProto.FLOAT16: "fp16", TensorProto.BFLOAT16: "bf16"}
_PRESET_OF |= dict.fromkeys([TensorProto.INT4, TensorProto.UINT4, TensorProto.FLOAT4E2M1], "int4")
_RANK = {name: rank for rank, name in enumerate(PRESETS)}


def lowest(presets: Iterable[str]) -> str:
    """Return the preset with the lowest precision, or `fp32` if there is none."""
    return max(presets, key=_RANK.__getitem__, default="fp32")


def presets_of(side: Side, state: Mapping[str, str] | None = None) -> dict[str, str]:
    """Return the preset for each output of a side, and under `""` the lowest of them all.

    Only what an output depends on counts for it, since anything else would loosen the check. With `state`, that
    includes what its fed-back inputs were computed from.
    """
    if not isinstance(side, ModelSide):
        return {"": lowest(side.presets if isinstance(side, TorchSide) else ())}
    presets = _output_presets(side.graph, {})
    if any(presets.get(source, "fp32") != "fp32" for source in (state or {}).values()):
        presets = _output_presets(
            side.graph, {name: presets.get(source, "fp32") for name, source in (state or {}).items()}
        )
    presets = {name: lowest([preset, side.backend.preset()]) for name, preset in presets.items()}
    return presets | {"": lowest([side.backend.preset(), *presets.values()])}


def _output_presets(graph: Graph, inputs: Mapping[str, str]) -> dict[str, str]:
    main = graph.index.main
    functions = {(f.domain, f.name): f for f in graph.header.functions}
    found: dict[Tensor, str] = {}
    for port in main.input_ports:
        own = _PRESET_OF.get(port.info.type.tensor_type.elem_type, "fp32")
        found[port.tensor] = lowest([own, inputs.get(port.tensor.name, "fp32")])

    def of_tensor(tensor: Tensor) -> str:
        stored = None if tensor in found else stored_or_default_value(tensor)
        return found.get(tensor, "fp32") if stored is None else _PRESET_OF.get(stored.data_type, "fp32")

    def of_node(node: Node) -> str:
        pending, called = [node.to_proto() if node.subgraphs else node.proto], set()
        presets = []
        for proto in (inner for outer in pending for inner in protos.walk_nodes([outer])):
            presets.append(_own_preset(proto))
            if (key := (proto.domain, proto.op_type)) in functions and key not in called:
                called.add(key)
                pending += functions[key].node
        return lowest(presets)

    for node in main.sorted_nodes():
        inherited = () if node.op in ("Shape", "Size") else map(of_tensor, node.dependencies())
        found |= dict.fromkeys(node.outputs, lowest([of_node(node), *inherited]))
    return {
        port.tensor.name: lowest([of_tensor(port.tensor), _PRESET_OF.get(port.info.type.tensor_type.elem_type, "fp32")])
        for port in main.output_ports
    }


def _own_preset(node: NodeProto) -> str:
    numbers = {attribute.name: attribute.i for attribute in node.attribute}
    if node.op_type in _FOUR_BIT_OPS and numbers.get("bits", 4) <= 4:
        return "int4"
    types = [attribute.t.data_type for attribute in node.attribute] + [numbers.get("to", 0)] * (node.op_type == "Cast")
    types += (tensor.data_type for _, body in protos.subgraphs(node) for tensor in body.initializer)
    return lowest(
        ["int8" if is_quantized_op(node.op_type) else "fp32", *(_PRESET_OF.get(dtype, "fp32") for dtype in types)]
    )
