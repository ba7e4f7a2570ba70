"""Replacements that are written in ONNX's text syntax."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator

from onnx import AttributeProto, NodeProto, defs

from onnxchain.errors import InputError, did_you_mean
from onnxchain.loaders.graph.edit_session import EditSession
from onnxchain.loaders.graph.ir import Index, Tensor, attributes, edits, find_schema, stored_value
from onnxchain.loaders.graph.rewriter.matcher import Match
from onnxchain.loaders.graph.rewriter.pattern import Template
from onnxchain.loaders.graph.rewriter.text_pattern import Captured
from onnxchain.loaders.graph.rewriter.text_syntax import OTHER_ATTRIBUTES, Snippet


class _UnfitTensorError(InputError):
    """A tensor of one match cannot become an attribute. Any other failure to build is a fault of the rule."""


class TextReplacement:
    """A snippet of ONNX text, compiled as the replacement for a pattern.

    Its tensors correspond to those of the pattern by name or, if the snippet has a header, by position.
    """

    def __init__(
        self,
        snippet: Snippet,
        template: Template,
        index: Index,
        references: Collection[str] = (),
        captured: Callable[[Match], Captured] = lambda match: {},
    ) -> None:
        self._nodes = snippet.nodes
        self._has_attributes = any(proto.attribute for proto in snippet.nodes)
        self._checked: set[tuple[object, ...]] = set()
        """The positions of nodes, each with a set of attribute names that fits its schema."""
        self._constants: dict[tuple[object, ...], AttributeProto] = {}
        """The attributes made from constants. Each is needed to accept a match, and again to replace it."""
        self._index = index
        self._captured = captured
        self._references = references
        self._slots = {slot.label: number for number, slot in reversed(list(enumerate(template.slots))) if slot.label}
        self._outputs = snippet.outputs or [template.slots[slot].label for slot in template.outputs]
        if snippet.inputs is not None:
            self._bind_header([info.name for info in snippet.inputs], template)
        for name in snippet.free:
            if name not in self._slots:
                hint = did_you_mean(name, self._slots)
                raise InputError(f"the replacement reads {name!r}, which the pattern lacks.{hint}")
        for name in self._outputs if snippet.outputs is None else ():
            if not name:
                raise InputError("the pattern's outputs have no names. Give the replacement a header: (x) => (y) {...}")
            if name not in snippet.made:
                raise InputError(f"the replacement does not define {name!r}, an output of the pattern.")
        self._schemas = [self._schema(proto) for proto in snippet.nodes]
        self._required = {
            name: proto.op_type
            for proto, schema in zip(snippet.nodes, self._schemas, strict=True)
            for name in _required_inputs(proto, schema)
            if name in snippet.free
        }

    def objection(self, match: Match) -> str | None:
        """Return why the replacement cannot be built for a match, or None if it can.

        The match may omit an input that the replacement needs, or lack a constant that becomes an attribute.
        """
        for name, op in self._required.items():
            if not match.tensors.get(self._slots[name], True):
                return f"the input {name!r} is left out, and the replacement's {op} needs it"
        try:
            self._attributes(match)
        except _UnfitTensorError as error:
            return str(error).removesuffix(".")
        return None

    def build(self, match: Match, stem: str) -> list[Tensor]:
        """Add the replacement's nodes to the scope of the match, and return a tensor for each output of the pattern."""
        index, scope = self._index, match.nodes[match.template.root].scope
        tensors = {name: match.tensors[slot] for name, slot in self._slots.items() if slot in match.tensors}
        tensors[""] = index.omitted
        session, resolved = EditSession.of(index), self._attributes(match)
        for position, (proto, schema, values) in enumerate(zip(self._nodes, self._schemas, resolved, strict=True)):
            if (position, *values) not in self._checked:
                _check_against_schema(proto, schema, values)
                self._checked.add((position, *values))
            inputs = [tensors[name] for name in proto.input]
            if schema is not None and proto.op_type == "Identity":
                tensors[proto.output[0]] = inputs[0]
                continue
            outputs = [name and index.fresh_name(f"{stem}/{name}") for name in proto.output]
            name = session.node_name(None, f"{stem}/{proto.name or proto.op_type}")
            node = edits.add_node(scope, proto.op_type, inputs, outputs, values, name=name, domain=proto.domain)
            tensors |= zip(proto.output, node.outputs, strict=True)
        return [tensors[name] for name in self._outputs]

    def _bind_header(self, inputs: list[str], template: Template) -> None:
        counts, pattern_counts = (len(inputs), len(self._outputs)), (len(template.inputs), len(template.outputs))
        if counts != pattern_counts:
            raise InputError(
                f"the replacement has {counts[0]} inputs and {counts[1]} outputs, "
                f"and the pattern has {pattern_counts[0]} and {pattern_counts[1]}."
            )
        self._slots |= zip(inputs, template.inputs, strict=True)

    def _schema(self, proto: NodeProto) -> defs.OpSchema | None:
        """Return the schema of a replacement node. Raise for an unknown `@name` or an unavailable standard op."""
        known = [*self._references, *self._slots]
        for attribute in proto.attribute:
            name = attribute.ref_attr_name
            if (name or attribute.name == OTHER_ATTRIBUTES) and name not in known:
                raise InputError(f"the replacement uses @{name}, which the pattern lacks.{did_you_mean(name, known)}")
        op, version = proto.op_type, self._index.opset(proto.domain)
        schema = find_schema(op, version or 1, proto.domain)
        if schema is not None or proto.domain:
            return schema
        if versions := [s.since_version for s in defs.get_all_schemas_with_history() if s.name == op and not s.domain]:
            raise InputError(f"{op} needs opset {min(versions)}, and the model has {version}. Run ConvertOpset first.")
        raise InputError(f"{op} is not a standard op. Give a custom one its domain, as in my.plugins.{op}.")

    def _attributes(self, match: Match) -> list[dict[str, AttributeProto]]:
        if not self._has_attributes:
            return [{}] * len(self._nodes)
        captured = self._captured(match)
        nodes = zip(self._nodes, self._schemas, strict=True)
        return [dict(self._resolve(proto, schema, match, captured)) for proto, schema in nodes]

    def _resolve(
        self, proto: NodeProto, schema: defs.OpSchema | None, match: Match, captured: Captured
    ) -> Iterator[tuple[str, AttributeProto]]:
        """Yield the attributes of a replacement node, with each `@name` resolved to its value in the match."""
        weights = self._index.weights
        for attribute in sorted(proto.attribute, key=lambda attribute: attribute.name != OTHER_ATTRIBUTES):
            name, reference = attribute.name, attribute.ref_attr_name
            kind = attributes.declared_type(schema, name) or attribute.type or None
            if name == OTHER_ATTRIBUTES:
                yield from ((found.name, found) for found in captured.get(reference, ()))
            elif not reference or reference in captured:
                for found in captured[reference] if reference else [attribute]:
                    value = found if kind in (None, found.type) else attributes.decode(found, weights)
                    yield name, attributes.encode(name, value, weights, kind)
            else:
                tensor = match.tensors[self._slots[reference]]
                if (key := (name, kind, tensor, tensor.producer)) not in self._constants:
                    try:
                        self._constants[key] = self._from_constant(name, tensor, kind)
                    except InputError as error:
                        raise _UnfitTensorError(str(error)) from error
                yield name, self._constants[key]

    def _from_constant(self, name: str, tensor: Tensor, kind: int | None) -> AttributeProto:
        stored = stored_value(tensor)
        if stored is None:
            raise InputError(f"{tensor.name!r} is not a constant, so it cannot become the attribute {name!r}")
        is_tensor = kind == AttributeProto.TENSOR or (kind is None and len(stored.dims) > 1)
        return attributes.encode(name, stored if is_tensor else tensor.get_tensor_value(), self._index.weights, kind)


def _required_inputs(proto: NodeProto, schema: defs.OpSchema | None) -> Iterator[str]:
    formals = list(schema.inputs) if schema is not None else []
    for position, name in enumerate(proto.input if formals else ()):
        if formals[min(position, len(formals) - 1)].option != defs.OpSchema.FormalParameterOption.Optional:
            yield name


def _check_against_schema(proto: NodeProto, schema: defs.OpSchema | None, values: Collection[str]) -> None:
    if schema is None:
        return
    op = f"the replacement's {proto.op_type}"
    for name in values:
        if name not in schema.attributes:
            raise InputError(f"{op} has no attribute {name!r} at this opset.{did_you_mean(name, schema.attributes)}")
    for name, formal in schema.attributes.items():
        if formal.required and name not in values:
            raise InputError(f"{op} needs the attribute {name!r}.")
    if not schema.min_input <= len(proto.input) <= schema.max_input:
        raise InputError(f"{op} cannot take {len(proto.input)} inputs at this opset.")
    if not schema.min_output <= len(proto.output) <= schema.max_output:
        raise InputError(f"{op} cannot give {len(proto.output)} outputs at this opset.")
