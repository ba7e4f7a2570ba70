"""Spelling out an op with simpler ones, for an opset that lacks it. Most ops are defined that way by their schema."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from onnx import AttributeProto, FunctionProto, TypeProto
from onnx.defs import OpSchema

from onnxchain.loaders.graph import dtypes, protos
from onnxchain.loaders.graph.ir import Tensor, splice_nodes
from onnxchain.loaders.graph.passes.node_builder import OPEN
from onnxchain.loaders.graph.passes.opsets.adapter import Conversion, RefusalError, refuse_if


def expand(c: Conversion, schema: OpSchema | None) -> None:
    """Replace a node with simpler ones of the same opset, or raise `RefusalError`."""
    if c.old.op in _SPELLINGS:
        _SPELLINGS[c.old.op](c)
    elif schema is None or (function := _definition(c, schema)) is None:
        raise RefusalError("does not exist there, and cannot be spelt out")
    else:
        _inline(c, schema, function)


def _definition(c: Conversion, schema: OpSchema) -> FunctionProto | None:
    plain = [version for version in schema.function_opset_versions if version <= c.opset]  # type: ignore[attr-defined]
    if versions := [v for v in schema.context_dependent_function_opset_versions if v <= c.opset]:  # type: ignore[attr-defined]
        types = [(c.analysis[t].to_type() if t else TypeProto()).SerializeToString() for t in c.inputs]
        body = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            max(versions), c.old.to_proto().SerializeToString(), types
        )
    else:
        body = schema.get_function_with_opset_version(max(plain)) if plain else b""  # type: ignore[attr-defined]
    return FunctionProto.FromString(body) if body else None


def _inline(c: Conversion, schema: OpSchema, function: FunctionProto) -> None:
    values = {name: formal.default_value for name, formal in schema.attributes.items() if formal.default_value.type}
    values |= {attribute.name: attribute for attribute in c.old.to_proto().attribute}
    for node in list(protos.walk_nodes(function.node)):
        resolved = [_resolved(attribute, values) for attribute in node.attribute]
        node.ClearField("attribute")
        node.attribute.extend(attribute for attribute in resolved if attribute is not None)
    bound = {name: c.input(position) or c.scope.index.omitted for position, name in enumerate(function.input)}
    tensors = splice_nodes(c.scope, function.node, bound, f"{c.old.outputs[0].name}/")
    c.added += (tensor.producer for name, tensor in tensors.items() if name not in bound and tensor.producer)
    c.become(*(tensors.get(name, c.scope.index.omitted) for name in function.output))


def _resolved(attribute: AttributeProto, values: dict[str, AttributeProto]) -> AttributeProto | None:
    source = values.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
    if source is None:
        return None
    result = protos.clone(source)
    result.name = attribute.name
    return result


def _normalization(c: Conversion) -> None:
    """Use the form that exporters give to a layer norm or an RMS norm, since backends recognize that one."""
    axis = c.old.attribute("axis", -1)
    axes = list(range(axis, 0 if axis < 0 else len(c.shape())))
    exact = np.promote_types(c.dtype(), np.float32) if c.dtype().kind == "f" else np.dtype(np.float32)
    x = c.x if exact == c.dtype() else c.cast(c.x, exact)
    mean = None
    if c.old.op == "LayerNormalization":
        x = c.op("Sub", x, mean := c.op("ReduceMean", x, axes=axes))
    variance = c.op("ReduceMean", c.op("Pow", x, c.constant(2, exact)), axes=axes)
    deviation = c.op("Sqrt", c.op("Add", variance, c.constant(c.old.attribute("epsilon", 1e-5), exact)))
    y = c.op("Div", x, deviation)
    y = c.op("Mul", y if exact == c.dtype(1) else c.cast(y, c.dtype(1)), c.inputs[1])
    statistics = [mean, c.op("Reciprocal", deviation)] if mean and any(c.old.outputs[1:]) else []
    stash = dtypes.to_numpy(c.old.attribute("stash_type", 1))
    c.become(c.op("Add", y, c.inputs[2]) if c.input(2) else y, *(c.cast(each, stash) for each in statistics))


def _group_normalization(c: Conversion) -> None:
    groups, rank = c.old.attribute("num_groups"), len(c.shape())
    grouped = c.op("Reshape", c.x, c.constant([0, groups, -1]))
    ones, zeros = c.like([1] * groups), c.like([0] * groups)
    epsilon = c.old.attribute("epsilon", 1e-5)
    if c.opset < 21:  # the scale and the bias are by group
        ones, zeros = c.inputs[1:]
    y = c.op("Reshape", c.op("InstanceNormalization", grouped, ones, zeros, epsilon=epsilon), c.op("Shape", c.x))
    if c.opset >= 21:
        scale, bias = (c.op("Reshape", tensor, c.constant([-1] + [1] * (rank - 2))) for tensor in c.inputs[1:])
        y = c.op("Add", c.op("Mul", y, scale), bias)
    c.become(y)


def _triangle(c: Conversion) -> None:
    rows, columns = c.op("Unsqueeze", c.count_up(c.size(c.x, -2)), axes=[1]), c.count_up(c.size(c.x, -1))
    diagonal = c.op("Add", rows, c.inputs[1]) if c.input(1) else rows
    outside = c.op("Less" if c.old.attribute("upper", 1) else "Greater", columns, diagonal)
    is_bool = c.dtype() == np.bool_
    c.become(c.op("And", c.x, c.op("Not", outside)) if is_bool else c.op("Where", outside, c.like(0), c.x))


def _cast_like(c: Conversion) -> None:
    c.become(c.cast(c.x, c.dtype(1)))


def _scatter(c: Conversion) -> None:
    c.set(axis=c.axis(c.old.attribute("axis", 0)))
    c.old.op_type = "Scatter"


def _gather_rows(c: Conversion) -> None:
    refuse_if(c.shape(1)[-1] != 1, "has indices for several axes")
    c.become(c.op("Gather", c.x, c.op("Squeeze", c.inputs[1], axes=[-1])))


def _rotary_embedding(c: Conversion) -> None:
    x, is_flat = c.x, len(c.shape()) == 3
    if is_flat:
        x = c.op("Reshape", x, c.constant([0, 0, c.old.attribute("num_heads"), -1]))
    tables = (c.op("Gather", table, c.inputs[3]) if c.input(3) else table for table in c.inputs[1:3])
    cos, sin = (c.op("Unsqueeze", table, axes=[2 if is_flat else 1]) for table in tables)
    half, width = c.size(cos, -1), c.op("Mul", c.size(cos, -1), c.constant([2]))
    is_interleaved = c.old.attribute("interleaved")

    def part(start: Tensor | int, end: Tensor | int, step: int = 1) -> Tensor:
        return c.op("Slice", x, c.joined(start), c.joined(end), axes=[3], steps=[step])

    a, b = (part(0, width, 2), part(1, width, 2)) if is_interleaved else (part(0, half), part(half, width))
    halves = [
        c.op("Sub", c.op("Mul", a, cos), c.op("Mul", b, sin)),
        c.op("Add", c.op("Mul", a, sin), c.op("Mul", b, cos)),
    ]
    y = c.op("Concat", *(c.op("Unsqueeze", each, axes=[4]) if is_interleaved else each for each in halves), axis=-1)
    y = c.op("Reshape", y, c.constant([0, 0, 0, -1])) if is_interleaved else y
    if c.old.attribute("rotary_embedding_dim"):
        y = c.op("Concat", y, part(width, OPEN), axis=3)
    c.become(c.op("Reshape", y, c.constant([0, 0, -1])) if is_flat else y)


_SPELLINGS: dict[str, Callable[[Conversion], None]] = {
    "CastLike": _cast_like,
    "GatherND": _gather_rows,
    "GroupNormalization": _group_normalization,
    "LayerNormalization": _normalization,
    "RMSNormalization": _normalization,
    "RotaryEmbedding": _rotary_embedding,
    "ScatterElements": _scatter,
    "Trilu": _triangle,
}
