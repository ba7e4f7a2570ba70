"""The methods with which users edit a graph. Names and argument order are tf2onnx's."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TypeAlias

from onnx import TensorProto, helper
from onnx.defs import OpSchema

from onnxchain.arguments import as_list
from onnxchain.errors import InputError, one_line
from onnxchain.loaders.graph import dtypes
from onnxchain.loaders.graph.edit_session import EditSession, innermost, is_within
from onnxchain.loaders.graph.ir import Index, Node, Tensor, attributes, edits, stored_value

TensorLike: TypeAlias = Tensor | str


class EditMethods:
    """The editing methods of `Graph`. Every method that takes a tensor or a node also accepts its name."""

    @property
    def index(self) -> Index:
        raise NotImplementedError

    @property
    def _session(self) -> EditSession:
        return EditSession.of(self.index)

    @property
    def inputs(self) -> list[Tensor]:
        """The tensors that a caller can feed, those with a default included. Changing the list has no effect."""
        return [tensor for tensor in self.index.main.inputs if tensor.is_fed]

    @property
    def outputs(self) -> list[Tensor]:
        """The tensors that the model returns. Changing the list has no effect."""
        return self.index.main.outputs

    def get_shape(self, name: TensorLike) -> list[int | str | None] | None:
        """Return a tensor's inferred shape, given the edits made so far, or None if even the rank is unknown.

        A dynamic dimension is a name or an expression such as `2*batch`, or None if it has neither.
        """
        return self._session.analysis.shape(self._session.tensor(name))

    def get_dtype(self, name: TensorLike) -> int | None:
        """Return a tensor's inferred element type, such as `TensorProto.FLOAT`. None if unknown, or for a sequence."""
        return self._session.analysis[self._session.tensor(name)].dtype or None

    def get_nodes(self, subgraphs: bool = False) -> list[Node]:
        """Return the nodes of the main graph, followed by those of all subgraphs if `subgraphs` is true."""
        main = self._session.index.main
        return [node for scope in (main.walk() if subgraphs else [main]) for node in scope.nodes]

    def get_node_by_name(self, name: str) -> Node | None:
        """Return the node with this name, or None. The main graph is searched before the subgraphs."""
        return self._session.named(name)

    def get_tensor_value(self, output: TensorLike, as_list: bool = True) -> Any:
        """Return the value of a constant as a Python scalar or nested lists, or as an array if `as_list=False`."""
        return self._session.tensor(output).get_tensor_value(as_list)

    def set_tensor_value(self, output: TensorLike, new_val: Any) -> None:
        """Replace the value of a constant, for all of its consumers. The shape may change.

        A numpy value keeps its own dtype. Python numbers and lists are converted to the constant's current type.
        """
        tensor = self._session.tensor(output)
        if (old := stored_value(tensor)) is None:
            raise InputError(f"tensor {tensor.name!r} is not a dense constant, so its value cannot be set.")
        try:
            value = self.index.weights.make_tensor(attributes.as_array(new_val, dtypes.to_numpy(old.data_type)))
        except (ArithmeticError, TypeError, ValueError, NotImplementedError) as error:
            raise InputError(f"cannot set the value of {tensor.name!r}: {one_line(error)}.") from error
        if old.doc_string:
            value.doc_string = old.doc_string
        value.metadata_props.extend(old.metadata_props)
        self._session.set_constant(tensor, value)

    def make_node(
        self,
        op_type: str,
        inputs: Sequence[TensorLike],
        attr: Mapping[str, Any] | None = None,
        output_count: int = 1,
        outputs: Sequence[TensorLike] | None = None,
        *,
        name: str | None = None,
        shapes: Sequence[Sequence[int | str | None] | None] | None = None,
        dtypes: Sequence[int] | None = None,
        domain: str | None = None,
    ) -> Node:
        """Add a node to the innermost graph or subgraph that its inputs come from.

        `outputs` are new names, or tensors whose producer was removed. `dtypes` and `shapes` declare the outputs' types
        and shapes.
        """
        session = self._session
        input_tensors = [session.tensor(item) for item in as_list(inputs)]
        name = session.node_name(name, op_type)
        if outputs is None:
            outputs = [session.index.fresh_name(f"{name}:{position}") for position in range(output_count)]
        names = [item.name if isinstance(item, Tensor) else item for item in as_list(outputs)]
        scope = session.home(input_tensors, as_list(outputs))
        if (shapes and not dtypes) or any(given and len(given) != len(names) for given in (shapes, dtypes)):
            raise InputError(f"{name!r} has {len(names)} outputs. Give as many dtypes, and as many shapes or none.")
        node = edits.add_node(scope, op_type, input_tensors, names, attr, name=name, domain=domain or "")
        for tensor, dtype, shape in zip(node.outputs, dtypes or (), shapes or [None] * len(names), strict=False):
            dims = None if shape is None else [None if dim == -1 else dim for dim in shape]
            edits.set_value_info(tensor, helper.make_tensor_value_info(tensor.name, dtype, dims))
        return node

    def make_const(self, name: str, np_val: Any) -> Node:
        """Add a Constant node. Both the node and its output get `name`. Strings and bytes make a string tensor."""
        try:
            value: TensorProto = self.index.weights.make_tensor(attributes.as_array(np_val))
        except (TypeError, ValueError, NotImplementedError) as error:
            raise InputError(f"cannot make the constant {name!r}: {one_line(error)}") from error
        return self.make_node("Constant", [], {"value": value}, outputs=[name], name=name)

    def insert_new_node_on_input(
        self,
        node: Node | str,
        op_type: str,
        input_name: TensorLike | Sequence[TensorLike],
        name: str | None = None,
        domain: str | None = None,
        input_index: int | None = None,
        **kwargs: Any,
    ) -> Node:
        """Insert a new node before one input of `node`. `kwargs` are the new node's attributes.

        If `input_name` is a list, it holds all inputs of the new node. The new output replaces the first of them among
        the inputs of `node`, or the input at `input_index` if that is given.
        """
        node = self._session.node(node)
        input_tensors = [self._session.tensor(item, node.scope) for item in as_list(input_name)]
        replaced = input_tensors[0] if input_index is None and input_tensors else None
        position = _input_position(node, replaced, input_index)
        name = self._session.node_name(name, op_type)
        output = self.index.fresh_name(f"{name}:0")
        new = edits.add_node(node.scope, op_type, input_tensors, [output], kwargs, name=name, domain=domain or "")
        edits.set_input(node, position, new.outputs[0])
        return new

    def insert_new_node_on_output(
        self,
        op_type: str,
        output_name: TensorLike,
        name: str | None = None,
        inputs: Sequence[TensorLike] | None = None,
        domain: str | None = None,
        **kwargs: Any,
    ) -> Node:
        """Insert a new node between a tensor and all of its consumers. `kwargs` are the new node's attributes."""
        tensor = self._session.tensor(output_name)
        input_tensors = [self._session.tensor(item, tensor.scope) for item in inputs or [tensor]]
        new = self.make_node(op_type, input_tensors, kwargs, name=name, domain=domain)
        self.replace_all_inputs(tensor, new.outputs[0])
        return new

    def remove_input(self, node: Node | str, to_be_removed: TensorLike, input_index: int | None = None) -> None:
        """Remove an input from a node. Later inputs shift left, except that an optional input leaves an empty name."""
        node = self._session.node(node)
        tensor = self._session.tensor(to_be_removed, node.scope)
        if input_index is None and node.inputs.count(tensor) > 1:
            raise InputError(f"{node} reads {tensor.name!r} more than once. Choose one with input_index.")
        position = _input_position(node, tensor, input_index)
        schema = node.schema
        formal = schema.inputs[position : position + 1] if schema else []
        is_optional = any(item.option == OpSchema.FormalParameterOption.Optional for item in formal)
        if is_optional and any(node.inputs[position + 1 :]):
            edits.set_input(node, position, self.index.omitted)
        else:
            edits.remove_input(node, position)

    def replace_all_inputs(
        self, old_input: TensorLike, new_input: TensorLike, ops: Iterable[Node] | None = None
    ) -> None:
        """Make all consumers of `old_input`, or only `ops` and their subgraphs, read `new_input` instead.

        Without `ops`, a graph output takes the new value too, and keeps its name. The producer of `new_input` is not
        changed, so it may itself read `old_input`.
        """
        old = self._session.tensor(old_input)
        new = self._session.tensor(new_input, old.scope)
        if old is new:
            return
        chosen = None if ops is None else set(ops)
        readers = [node for node in old.readers if chosen is None or is_within(node, chosen)]
        readers = [node for node in readers if not is_within(node, {new.producer})]
        moves_output = chosen is None and old.is_output
        for scope in [node.scope for node in readers] + ([old.scope] if moves_output else []):
            if innermost([scope, new.scope]) is not scope:
                raise InputError(
                    f"{new.name!r} is defined inside a subgraph, so some consumers of {old.name!r} cannot see it."
                )
        if moves_output:
            self._session.move_output(old, new)
        edits.redirect(old, new, readers)

    def remove_node(self, node_name: Node | str) -> None:
        """Remove a node. Before the graph is used, rewire the consumers of its outputs or add a new producer."""
        edits.remove_node(self._session.node(node_name))

    def rename(self, old: TensorLike, new: str) -> None:
        """Rename a tensor wherever it is defined or read. Tensors of the same name in subgraphs are renamed too."""
        self.rename_tensors({old.name if isinstance(old, Tensor) else old: new})

    def rename_tensors(self, names: Mapping[str, str]) -> None:
        """Rename several tensors at once, so that names can be swapped. If one name is refused, none changes."""
        edits.rename_all(self.index, names)

    def topological_sort(self, ops: Iterable[Node] | None = None) -> None:
        """Sort the nodes topologically. An edited graph is always written in that order, even without this call.

        `ops` has no effect: all nodes are sorted, and none is dropped.
        """
        edits.sort_nodes(self._session.index)


def _input_position(node: Node, tensor: Tensor | None, wanted: int | None) -> int:
    """Return the position at which a node reads a tensor. None for `tensor` or `wanted` matches any."""
    count = len(node.inputs)
    for position, present in enumerate(node.inputs):
        if tensor in (None, present) and wanted in (None, position, position - count):
            return position
    what = "" if tensor is None else f" {tensor.name!r}"
    where = "" if wanted is None else f" at position {wanted}"
    raise InputError(f"{node} has no input{what}{where}. It reads {[present.name for present in node.inputs]}.")
