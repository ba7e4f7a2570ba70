"""Adding nodes in the form that the model's opset wants."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from onnxchain.loaders.graph.ir import Node, Scope, Tensor, edits, find_schema

OPEN = 2**63 - 1
"""The end of a Slice that goes to the end of its axis."""


class NodeBuilder:
    """Adds nodes and constants to a scope, with names that start with a stem."""

    def __init__(self, scope: Scope, stem: str) -> None:
        self.scope, self._stem = scope, stem
        self.opset = scope.index.opset("")
        self.added: list[Node] = []

    def constant(self, value: Any, dtype: Any = np.int64) -> Tensor:
        stored = self.scope.index.weights.make_tensor(np.asarray(value, dtype))
        return edits.add_constant(self.scope, f"{self._stem}_c", stored)

    def op(self, op_type: str, *inputs: Tensor | None, domain: str = "", **arguments: Any) -> Tensor:
        """Add a node with one output, as `node` does, and return that output."""
        result = edits.new_tensor(self.scope, f"{self._stem}_{op_type}")
        return self.node(op_type, inputs, [result], domain, **arguments).outputs[0]

    def node(
        self,
        op_type: str,
        inputs: Sequence[Tensor | None],
        outputs: Sequence[Tensor],
        domain: str = "",
        **arguments: Any,
    ) -> Node:
        """Add a node. An argument such as `axes` becomes an attribute or an input, whichever this opset has."""
        listed, attributes = self.arrange(op_type, inputs, domain, arguments, self.constant)
        self.added.append(edits.add_node(self.scope, op_type, listed, outputs, attributes, domain=domain))
        return self.added[-1]

    def arrange(
        self,
        op_type: str,
        inputs: Sequence[Tensor | None],
        domain: str,
        arguments: Mapping[str, Any],
        store: Callable[[Any], Tensor],
    ) -> tuple[list[Tensor], dict[str, Any]]:
        """Return the inputs and the attributes of a node at this opset. `store` makes a constant of an argument."""
        schema = find_schema(op_type, self.opset, domain)
        given, attributes = dict(enumerate(inputs)), dict(arguments)
        for position, formal in enumerate(schema.inputs if schema else ()):
            if (value := attributes.pop(formal.name, None)) is not None:
                given[position] = value if isinstance(value, Tensor) else store(value)
        count = max((position + 1 for position, tensor in given.items() if tensor), default=0)
        return [given.get(position) or self.scope.index.omitted for position in range(count)], attributes

    def size(self, tensor: Tensor, axis: int) -> Tensor:
        """Return the size of an axis, as a list of one. A negative axis needs opset 11."""
        return self.op("Gather", self.op("Shape", tensor), self.constant([axis]))

    def joined(self, *sizes: Tensor | int) -> Tensor:
        """Return a shape from numbers and from lists of sizes."""
        if all(isinstance(size, int) for size in sizes):
            return self.constant(sizes)
        return self.op("Concat", *(s if isinstance(s, Tensor) else self.constant([s]) for s in sizes), axis=0)

    def count_up(self, size: Tensor, start: Tensor | None = None) -> Tensor:
        """Return the numbers below a size, which is a list of one, as is `start`."""
        first = self.constant(0) if start is None else self.op("Squeeze", start, axes=[0])
        return self.op("Range", first, self.op("Squeeze", size, axes=[0]), self.constant(1))

    def replace(self, node: Node, *results: Tensor) -> None:
        """Remove a node, and give its outputs the values of `results`. The outputs keep their names."""
        edits.remove_node(node)
        for old, new in zip(node.outputs, results, strict=False):
            if old and new:
                edits.alias(old, new, keep_name=new.producer in self.added)
        if self.added and node.outputs[0].producer in self.added:
            self.added[self.added.index(node.outputs[0].producer)].name = node.name
            node.outputs[0].producer.proto.metadata_props.extend(node.proto.metadata_props)
