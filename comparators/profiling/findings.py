"""Name the usual reasons for a slow model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from onnxchain.comparators.profiling.results import NodeTime
from onnxchain.errors import listed
from onnxchain.loaders.graph.ir import Node, op_traits

_MIN_SHARE = 0.05
_OVERHEADS = {
    "convert between types": (("Cast", "Convert"), "A backend adds these itself around ops that it lacks in a type"),
    "only move data": (("Transpose", "Reorder", "ReorderInput", "ReorderOutput"), "Simplify removes those that cancel"),
    "quantize or dequantize": (
        (*op_traits.QUANTIZERS, "FakeQuantize"),
        "Each float node between two quantized ones needs a pair",
    ),
}


def find_reasons(times: Sequence[NodeTime], nodes: Mapping[str, Node]) -> Iterator[str]:
    """Yield a sentence for each reason. `nodes` has the model's nodes by name."""
    total = sum(time.seconds for time in times) or 1e-9

    def describe(found: Sequence[NodeTime], what: str) -> str:
        share = sum(time.seconds for time in found) / total
        names = listed(dict.fromkeys(time.node for time in found), 3)
        return f"{share:.0%} of the time goes to {what}: {names}."

    in_float = [t for t in times if t.multiply_adds and not t.is_quantized and _has_quantized_weight(nodes[t.node])]
    if in_float:
        count = f"{len(in_float)} quantized node{'s that run' if len(in_float) > 1 else ' that runs'} in float"
        yield f"{describe(in_float, count)} This form has no integer kernel here. Set `target` when you quantize."
    on_cpu = [time for time in times if time.device == "CPU"]
    if on_cpu and len(on_cpu) < len(times):
        yield describe(on_cpu, f"nodes that fell back to the CPU ({len(on_cpu)} of {len(times)})")
    copies = [time for time in times if time.op_type in ("MemcpyToHost", "MemcpyFromHost")]
    if sum(time.seconds for time in copies) >= _MIN_SHARE * total:
        yield (
            f"{describe(copies, f'copies between devices ({len(copies)})')} Each node on the CPU needs them. A copy "
            "also waits for the work that is queued, so the other nodes may show only the time to queue them."
        )
    for what, (ops, advice) in _OVERHEADS.items():
        found = [time for time in times if time.op_type in ops]
        if sum(time.seconds for time in found) >= _MIN_SHARE * total:
            kinds = " and ".join(dict.fromkeys(time.op_type for time in found))
            yield f"{describe(found, f'{kinds} nodes ({len(found)}), which {what}')} {advice}."


def _has_quantized_weight(node: Node) -> bool:
    for tensor in node.inputs[:2]:
        while tensor.producer and tensor.producer.op in ("Cast", "Identity", "Reshape", "Transpose"):
            tensor = tensor.producer.inputs[0]
        if tensor.producer and tensor.producer.proto.op_type == "DequantizeLinear":
            return True
    return False
