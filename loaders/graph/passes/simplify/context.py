"""What rules ask and do. No edit changes the value of a tensor, so all that is known of it stays true."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np
from onnx import AttributeProto

from onnxchain.loaders.graph.analysis import (
    SMALL_CONSTANT_BYTES,
    Analysis,
    NodeContext,
    NotKnownError,
    Shape,
    TensorInfo,
)
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.graph.ir import Node, Scope, Tensor, edits
from onnxchain.loaders.graph.passes.size_budget import SizeBudget
from onnxchain.loaders.graph.rewriter import RewriteDriver


class RuleContext:
    """The graph around `node`, the root of the present match. A question without an answer raises `NotKnownError`."""

    node: Node

    def __init__(self, analysis: Analysis, budget: SizeBudget, driver: RewriteDriver) -> None:
        self.analysis = analysis
        self.opset = analysis.index.opset("")
        self._budget = budget
        self._driver = driver
        self._seen: dict[tuple[Scope, Hashable], Tensor] = {}

    @property
    def result(self) -> Tensor:
        return self.node.outputs[0]

    def info(self, tensor: Tensor) -> TensorInfo:
        return self.analysis[tensor]

    def call(self, node: Node | None = None) -> NodeContext:
        return self.analysis.call(node or self.node)

    def shape(self, tensor: Tensor) -> Shape:
        shape = self.analysis[tensor].shape
        if shape is None:
            raise NotKnownError
        return shape

    def value(self, tensor: Tensor) -> Array:
        """The value of a constant that is stored or small."""
        fact = self.analysis[tensor]
        if not fact.constant or (fact.value is None and not tensor.is_stored):
            raise NotKnownError
        return self.analysis.value(tensor)

    def scalar(self, tensor: Tensor) -> Any:
        """The value of a constant with one element."""
        fact = self.analysis[tensor]
        if not fact.constant or fact.value is None or fact.value.size != 1:
            raise NotKnownError
        return fact.value.item()

    def is_private(self, *tensors: Tensor) -> bool:
        """Whether one node alone reads each, so that it goes when that node does."""
        return all(len(tensor.readers) == 1 and not tensor.is_output for tensor in tensors)

    def may_replace(self, weight: Tensor) -> bool:
        """Whether the file has room for a changed copy of a weight."""
        return self.is_private(weight) or self.may_add(self.analysis[weight].nbytes or 0)

    def may_add(self, size: int) -> bool:
        """Whether it has room for a new tensor of so many bytes."""
        return size <= SMALL_CONSTANT_BYTES or self._budget.spend(size)

    def earlier(self, key: Hashable) -> Tensor | None:
        """A tensor that was remembered under a key, and that the root can read."""
        scope: Scope | None = self.node.scope
        while scope is not None:
            tensor = self._seen.get((scope, key))
            if tensor is not None and tensor.is_defined and self.comes_before_root(tensor):
                return tensor
            scope = scope.parent
        return None

    def comes_before_root(self, tensor: Tensor) -> bool:
        return self._driver.precedes(tensor, self.node)

    def remember(self, key: Hashable, tensor: Tensor) -> None:
        if self.earlier(key) is None:
            self._seen[tensor.scope, key] = tensor

    def constant(self, value: Any, dtype: Any = np.int64, like: Tensor | None = None) -> Tensor:
        """A stored tensor with this value. Small ones are shared."""
        array = np.asarray(value, dtype)
        key = constant_key(array) if array.nbytes <= SMALL_CONSTANT_BYTES else None
        if key and (known := self._seen.get((self.node.scope, key))):
            return known
        stem = like.name if like else f"{self.result.name}_c"
        tensor = edits.add_constant(self.node.scope, stem, self.analysis.index.weights.make_tensor(array))
        if key:
            self._seen[tensor.scope, key] = tensor
        return tensor

    def share(self, tensor: Tensor) -> Tensor:
        """The first small stored tensor of this one's scope that has its value."""
        return self._seen.setdefault((tensor.scope, constant_key(self.value(tensor))), tensor)

    def emit(self, op_type: str, *inputs: Tensor, **attributes: Any) -> Tensor:
        """The result of a new node, for the root's replacement to read."""
        result = edits.new_tensor(self.node.scope, f"{self.result.name}_{op_type}")
        node = edits.add_node(self.node.scope, op_type, inputs, [result], attributes)
        self.analysis.visit(node)
        self._driver.place([node], self._driver.ranks[self.node])
        return result

    def become(
        self,
        op_type: str,
        *inputs: Tensor,
        like: Node | None = None,
        outputs: Sequence[Tensor] = (),
        **attributes: Any,
    ) -> bool:
        """Put another node in the root's place, with the attributes of `like` and then the given ones."""
        old, outputs = self.node, outputs or self.node.outputs[:1]
        formers = list(dict.fromkeys([old, *(tensor.producer for tensor in outputs if tensor.producer)]))
        needs = [tensor for former in formers for tensor in former.inputs]
        for former in formers:
            edits.remove_node(former)
        node = edits.add_node(old.scope, op_type, inputs, outputs)
        node.proto.attribute.extend(_attributes(like))
        for name, value in attributes.items():
            edits.set_attribute(node, name, value)
        self._driver.place([node], min(self._driver.ranks[former] for former in formers))
        self._driver.release(needs)
        # A Conv that swallows what follows it is still that Conv.
        namesake = like if like is not None and like not in like.scope.nodes else old
        node.name = namesake.name
        if namesake.proto.doc_string:
            node.proto.doc_string = namesake.proto.doc_string
        node.proto.metadata_props.extend(namesake.proto.metadata_props)
        self._driver.revisit(reader for tensor in outputs for reader in tensor.readers)
        return True

    def with_axes(self, op_type: str, data: Tensor, axes: Iterable[int]) -> bool:
        """Become a Squeeze or an Unsqueeze."""
        if self.opset >= 13:
            return self.become(op_type, data, self.constant(list(axes)))
        return self.become(op_type, data, axes=list(axes))

    def forward(self, *sources: Tensor) -> bool:
        """Drop the root, whose outputs equal these tensors, unless only an Identity could keep an output's name."""
        node = self.node
        pairs = [(old, new) for old, new in zip(node.outputs, sources, strict=False) if old.is_used]
        if any(tensor.is_used for tensor in node.outputs[len(sources) :]):
            return False
        if any(old.is_output and not edits.can_take_over(old, new) for old, new in pairs):
            return False
        self._driver.revisit(reader for old, _ in pairs for reader in old.readers)
        needs = list(node.inputs)
        edits.remove_node(node)
        for old, new in pairs:
            edits.alias(old, new)
        self._driver.release(needs)
        return True

    def store(self) -> bool:
        """Replace a root whose outputs are small constants by their values."""
        node, needs = self.node, list(self.node.inputs)
        values = {tensor: self.analysis.message(tensor) for tensor in node.outputs if tensor.is_used}
        edits.remove_node(node)
        for tensor, value in values.items():
            edits.set_initializer(tensor, value)
            self._driver.revisit(tensor.readers)
            if (known := self.share(tensor)) is not tensor:
                edits.redirect(tensor, known)
        self._driver.release(needs)
        return True


def constant_key(value: Array) -> Hashable:
    return value.dtype, value.shape, tuple(value.flat) if value.dtype == object else value.tobytes()


def _attributes(node: Node | None) -> Iterable[AttributeProto]:
    return () if node is None else node.proto.attribute
