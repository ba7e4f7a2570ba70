"""The queries and edits available to a Simplify rule. No edit changes a tensor's value, so its info stays valid."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from onnxchain.loaders.graph.analysis import SMALL_CONSTANT_BYTES, Analysis, NodeContext, NotKnownError, TensorInfo
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.graph.ir import Node, Scope, Tensor, edits
from onnxchain.loaders.graph.passes.node_builder import NodeBuilder
from onnxchain.loaders.graph.passes.size_budget import SizeBudget
from onnxchain.loaders.graph.rewriter import RewriteDriver


class RuleContext:
    """A rule's access to the graph around `node`, the root of the current match.

    A query raises `NotKnownError` if the answer is not known. The methods that replace the root return whether they
    did, so that a rule can return their result.
    """

    node: Node

    def __init__(self, analysis: Analysis, budget: SizeBudget, driver: RewriteDriver) -> None:
        self.analysis = analysis
        self.shape = analysis.shape
        self.opset = analysis.index.opset("")
        self._budget = budget
        self._driver = driver
        self._seen: dict[tuple[Scope, Hashable], Tensor] = {}

    @property
    def result(self) -> Tensor:
        """The root's first output."""
        return self.node.outputs[0]

    def info(self, tensor: Tensor) -> TensorInfo:
        return self.analysis[tensor]

    def node_context(self, node: Node | None = None) -> NodeContext:
        """Return a node, by default the root, together with the tensor info of its inputs."""
        return self.analysis.node_context(node or self.node)

    def value(self, tensor: Tensor) -> Array:
        """The value of a constant that is stored or small."""
        info = self.analysis[tensor]
        if not info.constant or (info.value is None and not tensor.is_stored):
            raise NotKnownError
        return self.analysis.value(tensor)

    def scalar(self, tensor: Tensor) -> Any:
        """The value of a constant with one element."""
        if (value := self.analysis[tensor].scalar) is None:
            raise NotKnownError
        return value

    def is_single_use(self, *tensors: Tensor) -> bool:
        """Whether each tensor has exactly one consumer and is not a graph output."""
        return all(len(tensor.readers) == 1 and not tensor.is_output for tensor in tensors)

    def may_replace(self, weight: Tensor) -> bool:
        """Whether the size budget allows a modified copy of a weight. If so, any growth is charged to the budget."""
        return self.is_single_use(weight) or self.may_add(self.analysis[weight].nbytes or 0)

    def may_add(self, size: int) -> bool:
        """Whether the size budget allows a new tensor of `size` bytes. If so, a large one is charged to the budget."""
        return size <= SMALL_CONSTANT_BYTES or self._budget.spend(size)

    def earlier(self, key: Hashable) -> Tensor | None:
        """Return the tensor that `remember` recorded under a key, if the root can use it as an input."""
        scope: Scope | None = self.node.scope
        while scope is not None:
            tensor = self._seen.get((scope, key))
            if tensor is not None and tensor.is_defined and self.comes_before_root(tensor):
                return tensor
            scope = scope.parent
        return None

    def comes_before_root(self, tensor: Tensor) -> bool:
        """Whether a tensor is certain not to depend on the root."""
        return self._driver.precedes(tensor, self.node)

    def remember(self, key: Hashable, tensor: Tensor) -> None:
        """Record a tensor under a key, unless `earlier` already finds one."""
        if self.earlier(key) is None:
            self._seen[tensor.scope, key] = tensor

    def constant(self, value: Any, dtype: Any = np.int64, like: Tensor | None = None) -> Tensor:
        """Return an initializer with this value, named after `like` if given. Equal small ones are shared."""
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
        """Return the first small initializer seen in this tensor's scope that has the same value."""
        return self._seen.setdefault((tensor.scope, constant_key(self.value(tensor))), tensor)

    def emit(self, op_type: str, *inputs: Tensor | None, **arguments: Any) -> Tensor:
        """Add a node before the root, and return its output for use as an input of the root's replacement."""
        new = self.builder()
        result = new.op(op_type, *inputs, **arguments)
        self.adopt(new)
        return result

    def builder(self) -> NodeBuilder:
        """Return a builder for several nodes before the root. Pass it to `adopt` before the root is replaced."""
        return NodeBuilder(self.node.scope, self.result.name)

    def adopt(self, new: NodeBuilder) -> None:
        """Take the nodes of a builder into the analysis and the pass."""
        for node in new.added:
            self.analysis.visit(node)
        self._driver.place(new.added, self._driver.ranks[self.node])
        new.added = []

    def replace_with(
        self, op_type: str, *inputs: Tensor, like: Node | None = None, outputs: Sequence[Tensor] = (), **attributes: Any
    ) -> bool:
        """Replace the root with a new node, which has the attributes of `like`, overridden by `attributes`.

        An argument such as `axes` becomes an input if the opset wants that.
        If `outputs` is given, the new node produces those tensors, and their old producers are removed too.
        """
        old, outputs = self.node, outputs or self.node.outputs[:1]
        replaced = list(dict.fromkeys([old, *(tensor.producer for tensor in outputs if tensor.producer)]))
        old_inputs = [tensor for old_node in replaced for tensor in old_node.inputs]
        for old_node in replaced:
            edits.remove_node(old_node)
        domain, _, op_type = op_type.rpartition("::")
        new = NodeBuilder(old.scope, self.result.name)
        given, attributes = new.arrange(op_type, inputs, domain, attributes, self.constant)
        node = edits.add_node(old.scope, op_type, given, outputs, domain=domain)
        node.proto.attribute.extend(like.proto.attribute if like else ())
        for name, value in attributes.items():
            edits.set_attribute(node, name, value)
        self._driver.place([node], min(self._driver.ranks[old_node] for old_node in replaced))
        self._driver.release(old_inputs)
        # A node that absorbs its consumer, such as a Conv with a BatchNormalization, keeps its name and metadata.
        original = like if like is not None and like not in like.scope.nodes else old
        node.name = original.name
        if original.proto.doc_string:
            node.proto.doc_string = original.proto.doc_string
        node.proto.metadata_props.extend(original.proto.metadata_props)
        self._driver.revisit(reader for tensor in outputs for reader in tensor.readers)
        return True

    def forward(self, *sources: Tensor) -> bool:
        """Remove the root, and connect the consumers of its outputs to `sources`, which have the same values.

        Does nothing and returns False if a used output has no source, or a graph output would need an Identity to keep
        its name.
        """
        node = self.node
        pairs = [(old, new) for old, new in zip(node.outputs, sources, strict=False) if old.is_used]
        if any(tensor.is_used for tensor in node.outputs[len(sources) :]):
            return False
        if any(old.is_output and not edits.can_take_over(old, new) for old, new in pairs):
            return False
        self._driver.revisit(reader for old, _ in pairs for reader in old.readers)
        old_inputs = list(node.inputs)
        edits.remove_node(node)
        for old, new in pairs:
            edits.alias(old, new)
        self._driver.release(old_inputs)
        return True

    def store(self) -> bool:
        """Replace a root whose outputs are small constants with initializers."""
        node, old_inputs = self.node, list(self.node.inputs)
        values = {tensor: self.analysis.message(tensor) for tensor in node.outputs if tensor.is_used}
        edits.remove_node(node)
        for tensor, value in values.items():
            edits.set_initializer(tensor, value)
            self._driver.revisit(tensor.readers)
            if (known := self.share(tensor)) is not tensor:
                edits.redirect(tensor, known)
        self._driver.release(old_inputs)
        return True


def constant_key(value: Array) -> Hashable:
    """Return a key that is equal for arrays of the same type, shape and elements."""
    return value.dtype, value.shape, tuple(value.flat) if value.dtype == object else value.tobytes()
