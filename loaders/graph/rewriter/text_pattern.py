"""Patterns that are written in ONNX's text syntax."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, TypeAlias

import numpy as np
from onnx import AttributeProto, NodeProto, ValueInfoProto

from onnxchain.errors import InputError
from onnxchain.loaders.graph import dtypes, protos
from onnxchain.loaders.graph.analysis import Analysis, Assumptions
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.ir import Node, Tensor, attributes, stored_value
from onnxchain.loaders.graph.rewriter.dag_pattern import Layout
from onnxchain.loaders.graph.rewriter.matcher import Match, Matcher
from onnxchain.loaders.graph.rewriter.pattern import NodeSpec, OpSet, Template, require_constant
from onnxchain.loaders.graph.rewriter.text_syntax import OTHER_ATTRIBUTES, Snippet
from onnxchain.loaders.graph.weights import WeightStore

Captured: TypeAlias = dict[str, list[AttributeProto]]
"""The attributes that each `@name` captured: one, none if the attribute is absent, or any number for `_`."""


class TextPattern:
    """A snippet of ONNX text, compiled as a pattern.

    A header declares the pattern's outputs. Without one, they are the tensors named in `outputs`, or else the tensors
    that no node of the pattern reads.
    """

    def __init__(self, snippet: Snippet, graph: Graph, outputs: Iterable[str] = ()) -> None:
        self.template = template = Template(sealed=True)
        self._graph = graph
        self._protos: list[NodeProto] = []
        inputs = snippet.free if snippet.inputs is None else [info.name for info in snippet.inputs]
        if unread := [name for name in inputs if name not in snippet.free]:
            raise InputError(f"no node of the pattern reads its input {unread[0]!r}.")
        self._slots = {name: template.add_slot(name) for name in (*inputs, *snippet.made)}
        self._typed_inputs = [info for info in snippet.inputs or () if info.type.HasField("tensor_type")]
        self.layout = Layout([self._slots[name] for name in inputs], [], {})
        for proto in snippet.nodes:
            self._add(proto)
        read = snippet.read
        if unread := [name for name in self.layout.constants if name not in read]:
            raise InputError(f"no node of the pattern reads its constant {unread[0]!r}.")
        computed = [name for name in snippet.made if name not in self.layout.constants]
        chosen = snippet.outputs or [n for n in computed if n in outputs] or [n for n in computed if n not in read]
        if stray := [name for name in chosen if name not in computed]:
            raise InputError(f"the pattern's output {stray[0]!r} must come from a node other than Constant.")
        self.layout.outputs = [self._slots[name] for name in chosen]
        template.inputs, template.outputs = self.layout.inputs, self.layout.outputs
        template.root = template.last_sink()
        self.references = {a.ref_attr_name for proto in self._protos for a in proto.attribute if a.ref_attr_name}
        can_object = self.references or self._typed_inputs
        self.matcher = Matcher(template, (lambda match: next(self._objections(match), None)) if can_object else None)
        # Run shape inference up front, because the graph is being rewritten by the time a type is checked.
        self._analysis = Analysis(graph.index, Assumptions(names_are_sizes=True)) if self._typed_inputs else None

    def captured(self, match: Match) -> Captured:
        """Return the attributes that the pattern's `@name` references captured in a match."""
        return dict(self._captures(match)) if self.references else {}

    def _add(self, proto: NodeProto) -> None:
        template = self.template
        label = proto.name or next(filter(None, proto.output), proto.op_type)
        if proto.op_type == "Constant" and not proto.domain and len(proto.output) == 1 and proto.output[0]:
            name = proto.output[0]
            if any(attribute.ref_attr_name for attribute in proto.attribute):
                raise InputError(f"write `{label} = Constant()` in the pattern, and `@{name}` for its value.")
            slot = self.layout.constants[name] = self._slots[name]
            wanted = [np.asarray(_literal_value(attribute)) for attribute in proto.attribute]
            template.slots[slot].check = partial(_constant_mismatch, wanted[0]) if wanted else require_constant
            return
        inputs = [self._slots[name] if name else template.add_slot("", _require_omitted) for name in proto.input]
        outputs = [self._slots[name] if name else template.add_slot() for name in proto.output]
        ops = OpSet(f"{proto.domain}::{proto.op_type}" if proto.domain else proto.op_type)
        check = partial(_attribute_mismatch, proto)
        self.layout.parts[label] = len(template.specs)
        template.specs.append(NodeSpec(label, ops, inputs, outputs, reorder="commutative", check=check))
        self._protos.append(proto)

    def _captures(self, match: Match) -> Iterator[tuple[str, list[AttributeProto]]]:
        for number, proto in enumerate(self._protos):
            node, listed = match.nodes[number], {attribute.name for attribute in proto.attribute}
            for attribute in proto.attribute:
                if attribute.ref_attr_name and attribute.name == OTHER_ATTRIBUTES:
                    yield attribute.ref_attr_name, [a for a in node.to_proto().attribute if a.name not in listed]
                elif attribute.ref_attr_name:
                    found = _attribute_or_default(node, attribute.name)
                    yield attribute.ref_attr_name, [] if found is None else [found]

    def _objections(self, match: Match) -> Iterator[str]:
        seen: Captured = {}
        for name, found in self._captures(match):
            first = seen.setdefault(name, found)
            if first is not found and (len(first) != len(found) or not all(map(self._same_value, first, found))):
                yield f"@{name} has two different values"
        sizes: dict[str, object] = {}
        for info in self._typed_inputs:
            tensor = match.tensors[self._slots[info.name]]
            if not self._has_type(tensor, info, sizes):
                yield f"{tensor.name!r} is not known to have the type that the pattern gives {info.name!r}"

    def _same_value(self, first: AttributeProto, second: AttributeProto) -> bool:
        return _equal(*(attributes.decode(attribute, self._graph.weights) for attribute in (first, second)))

    def _has_type(self, tensor: Tensor, info: ValueInfoProto, sizes: dict[str, object]) -> bool:
        assert self._analysis is not None
        inferred, shape = self._analysis[tensor], protos.declared_shape(info)
        if inferred.dtype != info.type.tensor_type.elem_type:
            return False
        if shape is None or inferred.shape is None or len(shape) != len(inferred.shape):
            return shape is None
        return all(
            wanted is None or found == (sizes.setdefault(wanted, found) if isinstance(wanted, str) else wanted)
            for wanted, found in zip(shape, inferred.shape, strict=True)
        )


def _attribute_mismatch(wanted: NodeProto, node: Node) -> str | None:
    """Return why a node's attributes do not match those of a pattern node, or None if they do.

    An attribute that the pattern does not mention must have its default value, or a rewrite would lose it.
    """
    if not (wanted.attribute or node.proto.attribute):
        return None
    weights, listed = node.scope.index.weights, {attribute.name for attribute in wanted.attribute}
    for attribute in wanted.attribute:
        if not attribute.ref_attr_name:
            found = _attribute_or_default(node, attribute.name)
            value = None if found is None else attributes.decode(found, weights)
            if value is None or not _equal(_literal_value(attribute), value):
                actual = "absent" if value is None else repr(value)
                return f"{attribute.name} is {actual}, not {_literal_value(attribute)!r}"
    for attribute in () if OTHER_ATTRIBUTES in listed else node.proto.attribute:
        if (name := attribute.name) not in listed:
            default = _default(node, name)
            if default is None or not _equal(_literal_value(default), attributes.decode(attribute, weights)):
                advice = f"Write {name}=@{name}, or {OTHER_ATTRIBUTES}=@others for all"
                return f"the pattern does not mention {name}. {advice}"
    return None


def _attribute_or_default(node: Node, name: str) -> AttributeProto | None:
    return next((a for a in node.to_proto().attribute if a.name == name), None) or _default(node, name)


def _default(node: Node, name: str) -> AttributeProto | None:
    schema = node.schema
    default = schema.attributes[name].default_value if schema is not None and name in schema.attributes else None
    return default if default is not None and default.type else None


def _constant_mismatch(wanted: dtypes.Array, tensor: Tensor) -> str | None:
    """Return why a tensor is not a constant with the wanted value, or None if it is."""
    stored = stored_value(tensor)
    if stored is None:
        return f"{tensor.name!r} is not a dense constant"
    if tuple(stored.dims) != wanted.shape:
        return f"{tensor.name!r} has the shape {list(stored.dims)}, not {list(wanted.shape)}"
    value = tensor.scope.index.weights.read(stored)
    return None if _equal(wanted, value) else f"{tensor.name!r} is {value.tolist()}, not {wanted.tolist()}"


def _equal(wanted: Any, found: Any) -> bool:
    """Whether a pattern's value equals the model's.

    Floats are compared at the lower of the two precisions, since the text holds them as float32.
    """
    expected, actual = np.asarray(wanted), np.asarray(found)
    if expected.shape != actual.shape:
        return False
    if dtypes.is_float(actual.dtype) and (dtypes.is_float(expected.dtype) or dtypes.is_integer(expected.dtype)):
        coarse = actual.dtype if actual.dtype.itemsize < 4 else np.float32
        with np.errstate(over="ignore"):
            return np.array_equal(expected.astype(coarse), actual.astype(coarse), equal_nan=True)
    return bool(expected.tolist() == actual.tolist())


def _literal_value(attribute: AttributeProto) -> Any:
    return attributes.decode(attribute, WeightStore())


def _require_omitted(tensor: Tensor) -> str | None:
    return f"it reads {tensor.name!r} where the pattern leaves an input out" if tensor else None
