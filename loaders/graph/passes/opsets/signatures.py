"""Fitting a node to another version's schema, where the op means the same in both."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnx import TensorProto, helper
from onnx.defs import OpSchema

from onnxchain.loaders.graph import dtypes, protos
from onnxchain.loaders.graph.analysis import TensorInfo
from onnxchain.loaders.graph.ir import Tensor, edits
from onnxchain.loaders.graph.passes.opsets.adapter import Conversion, RefusalError, refuse_if

_T = TensorProto
_WIDER: dict[int, tuple[int, ...]] = {
    **dict.fromkeys([_T.BOOL, _T.INT8, _T.UINT8, _T.INT16, _T.UINT16], (_T.INT32, _T.FLOAT)),
    **dict.fromkeys([_T.INT32, _T.UINT32], (_T.INT64, _T.DOUBLE)),
    **dict.fromkeys([_T.FLOAT16, _T.BFLOAT16], (_T.FLOAT,)),
}
"""The types that hold every value of a type."""
_NOT_WIDENED = {"BitCast", "BitShift", "Cast", "CastLike", "Constant", "DequantizeLinear", "QuantizeLinear"}


def new_feature(c: Conversion, old: OpSchema, new: OpSchema) -> str | None:
    """Describe what a node uses that the schema `new` lacks. An attribute at its default value is no use."""
    for attribute in c.old.proto.attribute:
        formal = old.attributes.get(attribute.name)
        if formal is not None and attribute.name not in (*new.attributes, "consumed_inputs"):
            value = helper.get_attribute_value(attribute)
            is_default = formal.default_value.type and value == helper.get_attribute_value(formal.default_value)
            if not (is_default or (attribute.name == "dilations" and set(value) <= {1})):
                return f"sets {attribute.name} to {c.old.attribute(attribute.name)}"
    for tensors, most in (c.old.inputs, new.max_input), (c.old.outputs, new.max_output):
        for tensor in filter(None, tensors[most:]):
            return f"has no place there for {tensor.name!r}"
    return None


def fit_attributes(c: Conversion, old: OpSchema, new: OpSchema) -> None:
    """Drop the attributes that `new` lacks, and spell out those whose default has changed."""
    if reason := new_feature(c, old, new):
        raise RefusalError(reason)
    c.set(**{name: None for name in c.old.attrs if name in old.attributes and name not in new.attributes})
    if len(c.old.inputs) > new.max_input:
        c.set_inputs(*c.old.inputs)
    refuse_if(len(c.old.inputs) < new.min_input, "needs more inputs there")
    for name, formal in old.attributes.items():
        other = new.attributes.get(name)
        is_changed = other and formal.default_value.type and formal.default_value != other.default_value
        if is_changed and name not in c.old.attrs and name != "direction":  # the first default of that is misspelt
            c.set(**{name: formal.default_value})


def loses_types(old: OpSchema, new: OpSchema) -> bool:
    """Whether some input or output takes fewer types in the schema `new`."""
    pairs = [*zip(old.inputs, new.inputs, strict=False), *zip(old.outputs, new.outputs, strict=False)]
    return any(set(before.types) - set(after.types) for before, after in pairs)


def fit_types(c: Conversion, schema: OpSchema, outputs: Sequence[Tensor]) -> None:
    """Cast to a wider type around a node whose type the schema lacks. `outputs` are those that the analysis knows."""
    wider: dict[str, int] = {}
    inputs = list(_with_formals(c.old.inputs, schema.inputs))
    results = list(_with_formals(outputs, schema.outputs))
    for _, tensor, formal in (*inputs, *results):
        info = c.analysis[tensor]
        if info.is_typed and _type_string(info) not in formal.types and formal.type_str not in wider:
            fitting = [t for t in _WIDER.get(info.dtype, ()) if _type_string(TensorInfo(t)) in formal.types]
            if not fitting or c.old.op in _NOT_WIDENED or c.old.subgraphs or (tensor in outputs):
                raise RefusalError(f"does not take the type {protos.type_name(info.to_type())} there")
            wider[formal.type_str] = fitting[0]
    for position, tensor, formal in inputs:
        if formal.type_str in wider:
            edits.set_input(c.old, position, c.op("Cast", tensor, to=wider[formal.type_str]))
    for position, tensor, formal in results:
        if formal.type_str in wider:
            dtype = dtypes.to_numpy(c.analysis[tensor].dtype)
            c.then(lambda result, dtype=dtype: c.cast(result, dtype), position)  # type: ignore[misc]


def _with_formals(
    tensors: Sequence[Tensor], formals: Sequence[OpSchema.FormalParameter]
) -> Iterator[tuple[int, Tensor, OpSchema.FormalParameter]]:
    return ((i, tensor, formals[min(i, len(formals) - 1)]) for i, tensor in enumerate(tensors) if tensor)


def _type_string(info: TensorInfo) -> str:
    """Return a type as schemas write it, such as `seq(tensor(float))`."""
    kind = info.to_type()
    wrappers = []
    while (field := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        wrappers.append("seq(" if field == "sequence_type" else "optional(")
        kind = getattr(kind, field).elem_type
    element = TensorProto.DataType.Name(kind.tensor_type.elem_type).lower()
    return f"{''.join(wrappers)}tensor({element}){')' * len(wrappers)}"
