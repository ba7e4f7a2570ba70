"""The lowest precision that each output of a model is computed in, which chooses its default tolerance."""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator, Mapping

from onnx import NodeProto

from onnxchain.loaders.graph import Graph, dtypes, protos
from onnxchain.loaders.graph.ir import Node, Port, Tensor, op_traits, stored_or_default_value

_FOUR_BIT_OPS = ("MatMulNBits", "MatMulBnb4", "GatherBlockQuantized")


class Precision(enum.StrEnum):
    """A number format that a model is computed in, from the highest to the lowest. Each names a tolerance preset."""

    FP32 = "fp32"
    FP16 = "fp16"
    BF16 = "bf16"
    INT8 = "int8"
    INT4 = "int4"

    @property
    def is_quantized(self) -> bool:
        return self in (Precision.INT8, Precision.INT4)

    @classmethod
    def of_type(cls, dtype: object) -> Precision:
        """Return the precision of an element type of ONNX, numpy or PyTorch."""
        name = dtypes.name_of(dtype) if isinstance(dtype, int) else str(dtype).removeprefix("torch.")
        return cls(_PRECISION_OF_TYPE.get(name, "fp32"))


_PRECISION_OF_TYPE = {"float16": "fp16", "bfloat16": "bf16", "int4": "int4", "uint4": "int4", "float4_e2m1fn": "int4"}
_RANK = {precision: rank for rank, precision in enumerate(Precision)}


def lowest(precisions: Iterable[str]) -> Precision:
    """Return the lowest of some precisions, or float32 if there are none."""
    return max(map(Precision, precisions), key=_RANK.__getitem__, default=Precision.FP32)


def output_precisions(graph: Graph, fed: Mapping[str, Precision]) -> dict[str, Precision]:
    """Return the lowest precision that each output depends on. `fed` has that in which some inputs were computed."""
    main = graph.index.main
    functions = {(f.domain, f.name): f for f in graph.header.functions}
    found = {port.tensor: lowest([_declared(port), fed.get(port.tensor.name, "fp32")]) for port in main.input_ports}

    def of_tensor(tensor: Tensor) -> Precision:
        stored = None if tensor in found else stored_or_default_value(tensor)
        return found.get(tensor, Precision.FP32) if stored is None else Precision.of_type(stored.data_type)

    def of_node(node: Node) -> Iterator[Precision]:
        pending, called = [node.to_proto() if node.subgraphs else node.proto], set()
        for proto in (inner for outer in pending for inner in protos.walk_nodes([outer])):
            yield from _own_precisions(proto)
            if (key := (proto.domain, proto.op_type)) in functions and key not in called:
                called.add(key)
                pending += functions[key].node

    for node in main.sorted_nodes():
        inherited = () if node.op in ("Shape", "Size") else map(of_tensor, node.dependencies())
        found |= dict.fromkeys(node.outputs, lowest([*of_node(node), *inherited]))
    return {port.tensor.name: lowest([of_tensor(port.tensor), _declared(port)]) for port in main.output_ports}


def _declared(port: Port) -> Precision:
    return Precision.of_type(port.info.type.tensor_type.elem_type)


def _own_precisions(node: NodeProto) -> Iterator[Precision]:
    numbers = {attribute.name: attribute.i for attribute in node.attribute}
    if op_traits.is_quantized(node.op_type):
        yield Precision.INT4 if node.op_type in _FOUR_BIT_OPS and numbers.get("bits", 4) <= 4 else Precision.INT8
    types = [attribute.t.data_type for attribute in node.attribute]
    types += (tensor.data_type for _, body in protos.subgraphs(node) for tensor in body.initializer)
    yield from map(Precision.of_type, filter(None, [*types, numbers.get("to") if node.op_type == "Cast" else 0]))
