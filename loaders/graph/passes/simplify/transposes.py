"""Moving Transposes through the ops that work in any layout, until they cancel.

The pass looks at whole regions, since a network with residual connections has no single place where a move pays. A
region is a connected set of such ops. It is switched to another layout if that leaves fewer Transposes at its border.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import TensorProto

from onnxchain.loaders.graph.analysis import Analysis, NotKnownError, normal_axis
from onnxchain.loaders.graph.ir import Node, Tensor, edits, op_traits, remove_dead_nodes
from onnxchain.loaders.graph.passes.node_builder import NodeBuilder

_DEFAULT_AXES = {"ArgMax": 0, "ArgMin": 0, "Concat": 1, "LogSoftmax": -1, "Softmax": -1, "Split": 0}
_MOVABLE = {*op_traits.ELEMENTWISE, *_DEFAULT_AXES, *op_traits.REDUCTIONS, "Pad", "Resize", "Slice"}
_Order = tuple[int, ...]


@dataclass
class _Move:
    """What changes in a node when its data comes in another layout."""

    data: list[int]
    """The positions of the inputs that change their layout."""
    attributes: dict[str, Any] = field(default_factory=dict)
    constants: dict[int, Any] = field(default_factory=dict)
    ends_layout: bool = False
    """Whether its result is the same in both layouts, since it removes the axes that moved."""


def cancel_transposes(analysis: Analysis) -> int:
    """Switch the regions where that saves Transposes, and return how many. The analysis is then out of date."""
    transposes = [node for node in analysis.index.nodes() if node.op == "Transpose"]
    if len(transposes) < 2 or analysis.index.opset("") < 7:
        return 0
    count = 0
    touched: set[Node] = set()
    tried: set[tuple[Node, _Order, bool]] = set()
    for transpose in transposes:
        if transpose in touched or (order := _order(analysis, transpose)) is None:
            continue
        starts = [(node, _inverse(order)) for node in transpose.outputs[0].readers]
        starts += [(node, order) for node in [transpose.inputs[0].producer] if node]
        for start, layout, is_wide in ((*start, is_wide) for is_wide in (True, False) for start in starts):
            if (start, layout, is_wide) in tried or start.op not in _MOVABLE or start.scope is not transpose.scope:
                continue
            region = _Region(analysis, start, layout, is_wide, touched)
            tried.update((node, layout, is_wide) for node in region.moves)
            if region.is_fresh and region.saving() > 0:
                touched |= region.switch()
                count += 1
                break
    # Only a real decrease counts, so that repeating the pass ends.
    return count if count and sum(node.op == "Transpose" for node in analysis.index.nodes()) < len(transposes) else 0


class _Region:
    """The ops around a node that can take their data as `Transpose(data, order)`."""

    def __init__(self, analysis: Analysis, start: Node, order: _Order, is_wide: bool, touched: set[Node]) -> None:
        """A wide region also takes in the other consumers of the Transposes that lead into it."""
        self._analysis, self._order, self._scope = analysis, order, start.scope
        self.moves: dict[Node, _Move] = {}
        self.is_fresh = True
        """Whether no earlier switch has changed a part of the region, or its border."""
        pending, seen = [start], {start}
        for node in pending:
            self.is_fresh &= node not in touched
            if not self.is_fresh or (move := self._move(node)) is None:
                continue
            self.moves[node] = move
            near: list[Node] = [] if move.ends_layout else [r for tensor in node.outputs for r in self._takers(tensor)]
            for tensor in (node.inputs[position] for position in move.data):
                if tensor.producer and not analysis[tensor].constant:
                    near += [tensor.producer, *(self._takers(tensor) if is_wide else ())]
            pending += (other for other in dict.fromkeys(near) if other not in seen)
            seen.update(near)
        self._inner = {t: None for node, move in self.moves.items() if not move.ends_layout for t in node.outputs}
        data = (node.inputs[position] for node, move in self.moves.items() for position in move.data)
        self._sources = dict.fromkeys(tensor for tensor in data if tensor not in self._inner)

    def saving(self) -> int:
        """Return how many fewer Transposes there would be."""
        saved = 0
        for tensor in (tensor for tensor in self._sources if not self._analysis[tensor].constant):
            before = self._merged(tensor.producer, after=True)
            stays = before is None or tensor.is_output or bool(self._others(tensor))
            saved += (not stays) - (before is None or not _is_identity(before))
        for tensor in self._inner:
            afters = [self._merged(reader, after=False) for reader in self._others(tensor)]
            saved += sum(_is_identity(order) for order in afters if order is not None)
            saved -= tensor.is_output or None in afters
        return saved

    def switch(self) -> set[Node]:
        """Change the layout, and return the nodes that have changed or are new."""
        count = len(self._scope.nodes)
        new = {tensor: self._switched(tensor) for tensor in self._sources}
        new |= {tensor: edits.new_tensor(self._scope, f"{tensor.name}_moved") for tensor in self._inner}
        others = {tensor: self._others(tensor) for tensor in self._inner}
        for node, move in self.moves.items():
            for position in move.data:
                edits.set_input(node, position, new[node.inputs[position]])
            builder = NodeBuilder(self._scope, node.outputs[0].name)
            inputs = dict(enumerate(node.inputs)) | {i: builder.constant(v, None) for i, v in move.constants.items()}
            edits.set_node_inputs(node, [inputs.get(position) for position in range(max(inputs) + 1)])
            node.attrs.update(move.attributes)
            for position, tensor in enumerate([] if move.ends_layout else node.outputs):
                edits.set_output(node, position, new[tensor])
        for tensor, readers in others.items():
            edits.add_node(self._scope, "Transpose", [new[tensor]], [tensor], {"perm": _inverse(self._order)})
            for reader in readers:
                if (order := self._merged(reader, after=False)) is not None:
                    edits.set_input(reader, 0, new[tensor])
                    edits.set_attribute(reader, "perm", None if _is_identity(order) else order)
                    reader.op_type = "Identity" if _is_identity(order) else "Transpose"
        changed = {*self.moves, *list(self._scope.nodes)[count:], *(node for each in others.values() for node in each)}
        border = [tensor.producer for tensor in (*self._inner, *self._sources) if tensor.producer]
        remove_dead_nodes(border)
        return changed.union(border)

    def _takers(self, tensor: Tensor) -> list[Node]:
        return [reader for reader in tensor.readers if reader.scope is self._scope]

    def _others(self, tensor: Tensor) -> list[Node]:
        """Return the consumers that need a tensor in its present layout."""

        def takes_it_switched(node: Node) -> bool:
            places = [position for position, read in enumerate(node.inputs) if read is tensor]
            return node in self.moves and set(places) <= set(self.moves[node].data)

        return [reader for reader in tensor.readers if not takes_it_switched(reader)]

    def _merged(self, node: Node | None, after: bool) -> _Order | None:
        """Return the order of a Transpose once the switch, `after` it or before it, is merged into it."""
        own = node and node.op == "Transpose" and _order(self._analysis, node)
        if not own or len(own) != len(self._order):
            return None
        return tuple(own[axis] for axis in self._order) if after else tuple(self._order.index(axis) for axis in own)

    def _switched(self, tensor: Tensor) -> Tensor:
        if self._analysis[tensor].constant:
            value = self._analysis.value(tensor)
            value = value.reshape((1,) * (len(self._order) - value.ndim) + value.shape).transpose(self._order)
            return edits.add_constant(self._scope, tensor.name, self._scope.index.weights.make_tensor(value))
        order, source = self._order, tensor
        if tensor.producer and (merged := self._merged(tensor.producer, after=True)):
            order, source = merged, tensor.producer.inputs[0]
        if _is_identity(order):
            return source
        result = edits.new_tensor(self._scope, f"{tensor.name}_moved")
        edits.add_node(self._scope, "Transpose", [source], [result], {"perm": order})
        return result

    def _move(self, node: Node) -> _Move | None:
        if node.op not in _MOVABLE or node.scope is not self._scope or not all(node.outputs):
            return None
        try:
            move = self._elementwise(node) if node.op in op_traits.ELEMENTWISE else self._along_axes(node)
        except (NotKnownError, IndexError, ValueError):
            return None
        data = [node.inputs[position] for position in move.data] if move else []
        has_all_axes = any(len(self._analysis[tensor].shape or ()) == len(self._order) for tensor in data)
        return move if has_all_axes and all(map(self._can_switch, data)) else None

    def _can_switch(self, tensor: Tensor) -> bool:
        info, rank = self._analysis[tensor], len(self._order)
        if info.shape is None:
            return False
        is_cheap = info.value is not None or (tensor.is_stored and len(tensor.readers) == 1)
        return is_cheap and len(info.shape) <= rank if info.constant else len(info.shape) == rank

    def _elementwise(self, node: Node) -> _Move:
        shapes = [self._analysis[tensor].shape if tensor else () for tensor in node.inputs]
        rank = len(self._order)
        return _Move([i for i, shape in enumerate(shapes) if shape is None or set(shape) - {1} or len(shape) >= rank])

    def _along_axes(self, node: Node) -> _Move | None:
        ctx, order = self._analysis.node_context(node), list(self._order)

        def moved(axes: Any) -> list[int]:
            return [order.index(normal_axis(axis, len(order))) for axis in axes]

        def listing(position: int, name: str, values: Any) -> _Move:
            as_attribute = node.schema is not None and name in node.schema.attributes
            return _Move([0], {name: values}) if as_attribute else _Move([0], constants={position: values})

        if node.op == "Pad":
            pads = np.reshape(ctx.ints(1, "pads"), (2, -1))
            if ctx.has(3):
                return listing(3, "axes", moved(ctx.ints(3)))
            return listing(1, "pads", pads[:, order].ravel()) if node.attribute("mode") != "wrap" else None
        if node.op == "Slice":
            axes = moved(ctx.ints(3, "axes") or range(len(ctx.dims(1, "starts"))))
            dtype = np.int32 if ctx.has(1) and ctx.inputs[1].dtype == TensorProto.INT32 else np.int64
            return listing(3, "axes", np.array(axes, dtype))
        if node.op == "Resize":
            return self._resize(node)
        if node.op in _DEFAULT_AXES:
            axes = moved([node.attribute("axis", _DEFAULT_AXES[node.op])])
            move = _Move(list(range(len(node.inputs) if node.op == "Concat" else 1)), {"axis": axes[0]})
            if "Softmax" in node.op and (ctx.opset < 13 or axes[0] != len(order) - 1):
                return None  # on any other axis, a backend transposes by itself
        else:
            if not (axes := moved(ctx.ints(1, "axes"))):
                return None
            move = listing(1, "axes", axes)
        left = [axis for position, axis in enumerate(order) if position not in axes]
        move.ends_layout = not node.attribute("keepdims", 1)
        return None if move.ends_layout and left != sorted(left) else move

    def _resize(self, node: Node) -> _Move | None:
        """Backends interpolate only the last two axes, so a Resize moves only towards that layout."""
        ctx, order = self._analysis.node_context(node), list(self._order)
        if node.attribute("axes") or node.attribute("coordinate_transformation_mode") == "tf_crop_and_resize":
            return None
        position = 1 if ctx.opset < 11 else 3 if ctx.has(3) and ctx.inputs[3].shape != (0,) else 2
        values = ctx.value(position)[order]
        unchanged = [ctx.shape(0)[axis] for axis in order] if position == 3 else [1] * len(order)
        if values[:-2].tolist() != unchanged[:-2] and node.attribute("mode", "nearest") != "nearest":
            return None
        return _Move([0], constants={position: values})


def _order(analysis: Analysis, transpose: Node) -> _Order | None:
    shape = analysis[transpose.inputs[0]].shape
    return tuple(transpose.attribute("perm") or range(len(shape or ()))[::-1]) or None


def _inverse(order: _Order) -> _Order:
    return tuple(np.argsort(order).tolist())


def _is_identity(order: _Order) -> bool:
    return list(order) == sorted(order)
