"""Summarize how a model was quantized, in place of the many changes that this makes."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from onnxchain.comparators.diff.changes import Change, node_name
from onnxchain.comparators.diff.quantizers import before_quantizers
from onnxchain.errors import listed
from onnxchain.loaders.graph import Graph, dtypes
from onnxchain.loaders.graph.ir import Node, Tensor, op_traits, stored_or_default_value
from onnxchain.loaders.graph.passes.quantize import find_layers


def is_quantized_form(old: Graph, new: Graph) -> bool:
    """Return whether only the new model has quantized nodes."""
    was_quantized, is_quantized = (any(op_traits.is_quantized(n.op_type) for n in g.nodes()) for g in (old, new))
    return is_quantized and not was_quantized


def summarize(old: Graph, new: Graph, changes: Iterable[Change]) -> Iterator[Change]:
    """Yield the changes that quantizing does not explain, and a few lines for the rest."""
    quantized = {node_name(node) for node in new.nodes() if op_traits.is_quantized(node.op_type)}
    stored = {name: stored_or_default_value(t) for scope in new.index.main.walk() for name, t in scope.tensors.items()}
    adjusted = []
    for change in changes:
        is_rewired = change.kind == "output" and ", was '" in change.detail
        if change.kind in ("model", "input", "output", "attribute") and not (is_rewired or change.name in quantized):
            yield change
        elif (change.kind, change.action) == ("weight", "changed") and (value := stored.get(change.name)):
            adjusted += [change.name] if dtypes.is_float(dtypes.to_numpy(value.data_type)) else []
    forms = Counter(filter(None, map(_describe, new.nodes())))
    lines = [f"{form}: {count:,}" for form, count in forms.items()]
    if left := [node_name(layer.node) for layer in find_layers(new).values()]:
        lines.append(f"layers with weights in floats: {len(left):,}, which are {listed(left)}")
    if adjusted:
        names = listed(adjusted)
        lines.append(f"{len(adjusted):,} float weights differ, as after rescaling or bias correction: {names}")
    ignored = (*op_traits.QUANTIZERS, "Constant")
    before, after = (Counter(_float_op(node) for node in graph.nodes()) for graph in (old, new))
    for word, counts in (("gone", before - after), ("new", after - before)):
        if ops := [f"{count:,} {op}" for op, count in counts.most_common() if op not in ignored]:
            lines.append(f"other nodes that are {word}: {', '.join(ops)}")
    yield from (Change("quantization", "changed", "", line) for line in lines)


def _float_op(node: Node) -> str:
    """Return the op that a quantized op stands for, and for any other its own."""
    layer = op_traits.plain_layer(node.op_type) if op_traits.is_quantized(node.op_type) else None
    return layer or node.op_type.removeprefix("QLinear")


def _describe(node: Node) -> str | None:
    """Describe what a node quantizes, in words that are the same for all nodes that do it in the same way."""
    if node.op_type == "QuantizeLinear" and stored_or_default_value(node.inputs[0]) is None:
        return f"activations in {_type(node.inputs[2]) if len(node.inputs) > 2 else 'uint8'}, with a stored scale"
    if node.op_type == "DynamicQuantizeLinear":
        return "activations in uint8, scaled at run time"
    if node.op_type in op_traits.QUANTIZERS:
        return None
    if node.op_type in ("MatMulNBits", "GatherBlockQuantized"):
        bits, block = node.attribute("bits", 4), node.attribute("block_size", 128)
        return f"{_float_op(node)} with {bits}-bit weights in blocks of {block}, as {node.op_type}"
    if op_traits.is_quantized(node.op_type):
        return f"{_float_op(node)} in integers, as {node.op_type}"
    for tensor in node.inputs[:2]:
        weight = before_quantizers(tensor)
        if tensor.producer and weight is not tensor and stored_or_default_value(weight) is not None:
            scale = stored_or_default_value(tensor.producer.inputs[1])
            block = tensor.producer.attribute("block_size")
            per = "channel" if scale is not None and any(size > 1 for size in scale.dims) else "tensor"
            per = f"block of {block}" if block else per
            return f"{node.op_type} with {_type(weight)} weights and a scale for each {per}"
        if node.op == "Gather" and tensor is node.inputs[0] and _type(tensor) in ("int8", "uint8"):
            return f"Gather from an {_type(tensor)} table"
    return None


def _type(tensor: Tensor) -> str:
    value = stored_or_default_value(tensor)
    return "integers" if value is None else dtypes.name_of(value.data_type)
