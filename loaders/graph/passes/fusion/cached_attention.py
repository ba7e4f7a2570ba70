"""Replacing a decoder's MultiHeadAttention, with its cache and its rotary embedding, by GroupQueryAttention."""

from __future__ import annotations

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import TensorProto

from onnxchain.errors import listed
from onnxchain.loaders.graph import dtypes, protos
from onnxchain.loaders.graph.analysis import Analysis, Assumptions
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.ir import Node, Tensor, edits, eliminate_dead_code
from onnxchain.loaders.graph.passes.fusion.attention import HEADS_SECOND
from onnxchain.loaders.graph.passes.fusion.attention_matching import NearMissError, ungrouped
from onnxchain.loaders.graph.passes.fusion.decoder_trials import DecoderTrials
from onnxchain.loaders.graph.passes.node_builder import OPEN, NodeBuilder

GROUPED_ATTENTION = "com.microsoft::GroupQueryAttention"
_ROTARY = "com.microsoft::RotaryEmbedding"
_GUARD = "takes no left padding, no skipped positions and at most {} tokens. Use Fuse with left_padding or max_length"
"""The name of the node that fails on such a feed. ONNX Runtime's message quotes it."""


@dataclass(frozen=True)
class _Layer:
    attention: Node
    query: Tensor
    """It has the shape [batch, heads, length, width]."""
    appends: tuple[Node, Node]
    """The Concats of the past and the new keys, and of the values."""


def fuse_cached_attention(graph: Graph, longest: int) -> bool:
    """Fuse the layers that are seen to be causal for up to `longest` tokens. Return whether there are any."""
    main = graph.index.main
    if not (attentions := [node for node in main.sorted_nodes() if node.op == "com.microsoft::MultiHeadAttention"]):
        return False
    analysis = Analysis(graph.index, Assumptions(names_are_sizes=True))
    layers = [layer for node in attentions if (layer := _layer(analysis, node))]
    rows = [t for t in main.inputs if t.is_fed and len(analysis[t].shape or ()) == 2]
    masks, positions = ([t for t in rows if word in t.name.lower()] for word in ("mask", "position"))
    if (
        not layers
        or len(masks) != 1
        or len(positions) > 1
        or not any(r.op != "onnxchain::Link" for r in masks[0].readers)
    ):
        return False
    cache = {node.inputs[0] for layer in layers for node in layer.appends}
    trials = DecoderTrials(analysis, masks[0], next(iter(positions), None), cache, longest)
    writer, misses = _Writer(analysis, trials), dict[str, list[str]]()
    for layer in layers:
        try:
            writer.plan(layer)
        except NearMissError as error:
            misses.setdefault(str(error), []).append(layer.attention.name)
    for reason, names in misses.items():
        graph.notes.append(f"left the cache outside the attention at {listed(names, 2)}: {reason}")
    if not writer.plans:
        return False
    writer.write(masks[0], positions)
    eliminate_dead_code(main)
    protos.update_metadata(graph.header, {protos.MAX_LENGTH: longest})
    graph.warn(
        f"the model now takes at most {longest:,} tokens and no left padding, and a batch takes one token at a time "
        "after its prompt. Other feeds fail. To keep them, set left_padding or max_length"
    )
    return True


def drop_reshapes_after_attention(graph: Graph) -> None:
    """Exporters take the sizes to join the heads by from any input. The op has checked that those agree."""
    analysis = Analysis(graph.index, Assumptions(names_are_sizes=True))
    for node in graph.nodes():
        if node.op == "Reshape" and node.inputs[0].made_by(GROUPED_ATTENTION):
            before, after = analysis[node.inputs[0]].shape, analysis[node.outputs[0]].shape
            if before and before == after and not node.outputs[0].is_output:
                edits.redirect(node.outputs[0], node.inputs[0])
    eliminate_dead_code(graph.index.main)


def _layer(analysis: Analysis, node: Node) -> _Layer | None:
    """Match an attention whose keys and values are an input of the model with more appended, and an output too."""
    appends = []
    for tensor in node.inputs[1:3]:
        tensor = ungrouped(analysis, tensor)
        while (spread := tensor.made_by("Expand")) and (analysis[spread.inputs[0]].shape or (0, 0))[1] == 1:
            tensor = spread.inputs[0]
        append = tensor.made_by("Concat")
        if not (append and len(append.inputs) == 2 and append.attribute("axis") in (2, -2) and tensor.is_output):
            return None
        appends.append(append)
    rows = node.inputs[0].made_by("Reshape")
    turn = rows and rows.inputs[0].made_by("Transpose")
    shapes = {(analysis[tensor].shape or ())[1::2] for append in appends for tensor in append.inputs}
    is_plain = len(shapes) == 1 and all(
        a.inputs[0].is_fed and len(analysis[a.inputs[0]].shape or ()) == 4 for a in appends
    )
    if (
        not is_plain
        or appends[0] is appends[1]
        or len(node.inputs) != 6
        or not all(isinstance(n, int) for n in shapes.pop())
    ):
        return None
    query = turn.inputs[0] if turn and turn.attribute("perm") == HEADS_SECOND else node.inputs[0]
    return _Layer(node, query, (appends[0], appends[1]))


class _Writer:
    """Decides on all layers before it edits any, since the trials run parts of the graph."""

    def __init__(self, analysis: Analysis, trials: DecoderTrials) -> None:
        self._analysis, self._trials = analysis, trials
        self.plans: list[tuple[_Layer, int | None, list[tuple[Tensor, Tensor]]]] = []
        """Each layer with its window, and with the tables and rows of its cosines and sines if it rotates."""

    def plan(self, layer: _Layer) -> None:
        key, width = layer.appends[0].inputs[1], int(self._analysis.shape(layer.appends[0].inputs[0])[3])  # type: ignore[arg-type]
        if width % 8:
            raise NearMissError(f"the width of its heads, {width}, is no multiple of 8")
        if any(layer.appends[0] in other.appends for other, _, _ in self.plans):
            raise NearMissError("it shares its keys with another layer")
        window = self._trials.window(layer.attention.inputs[5])
        turns, tables = [tensor.made_by(_ROTARY) for tensor in (layer.query, key)], []
        if turns[0] and turns[1] and width % 16 == 0 and not any(turn and turn.proto.attribute for turn in turns):
            both = [[(table, turn.inputs[1]) for table in turn.inputs[2:]] for turn in turns if turn]
            if all(np.array_equal(self._trials.table(*a), self._trials.table(*b)) for a, b in zip(*both, strict=True)):
                tables = both[0]
        self.plans.append((layer, window, tables))

    def write(self, mask: Tensor, positions: list[Tensor]) -> None:
        new = NodeBuilder(mask.scope, "cache")
        first = self.plans[0][0].appends[0].inputs[1]
        length = self._analysis.shape(first)[2]
        given = (t for t in (*mask.scope.inputs, first) if t is not mask and length in (self._analysis[t].shape or ()))
        source = next(given)
        count = new.size(source, self._analysis.shape(source).index(length))
        rotates = any(tables for _, _, tables in self.plans)
        lengths = _lengths(new, mask, count, positions if rotates else [], self._trials.longest)

        @functools.cache
        def stored(table: Tensor, rows: Tensor) -> Tensor:
            values = self._trials.table(table, rows)
            return new.constant(values, values.dtype)

        for layer, window, tables in self.plans:
            node, (keys, values) = layer.attention, layer.appends
            operands = [layer.query, keys.inputs[1]]
            operands = [t.producer.inputs[0] if tables and t.producer else t for t in operands] + [values.inputs[1]]
            operands = [self._rows(new, tensor) for tensor in operands]
            packed = self._packed(new, operands)
            inputs = [*([packed, None, None] if packed else operands), keys.inputs[0], values.inputs[0], *lengths]
            options = {name: node.attribute(name) for name in ("num_heads", "scale")}
            options |= {"kv_num_heads": self._analysis.shape(keys.inputs[0])[1], "local_window_size": window}
            outputs = [each.outputs[0] for each in (node, keys, values)]
            for each in (node, keys, values):
                edits.remove_node(each)
            inputs += (stored(*each) for each in tables)
            domain, _, op_type = GROUPED_ATTENTION.partition("::")
            new.node(op_type, inputs, outputs, domain, do_rotary=1 if tables else None, **options).name = node.name

    def _rows(self, new: NodeBuilder, tensor: Tensor) -> Tensor:
        """Return a tensor as [batch, length, heads * width], if possible from before it was split into heads."""
        if len(shape := self._analysis.shape(tensor)) == 3:
            return tensor
        turn = tensor.made_by("Transpose")
        split = turn.inputs[0].made_by("Reshape") if turn and turn.attribute("perm") == HEADS_SECOND else None
        width = shape[1] * shape[3]
        if split and self._analysis[split.inputs[0]].shape == (shape[0], shape[2], width):
            return split.inputs[0]
        return new.op("Reshape", new.op("Transpose", tensor, perm=HEADS_SECOND), new.constant([0, 0, width]))

    def _packed(self, new: NodeBuilder, operands: list[Tensor]) -> Tensor | None:
        """Return the query, the key and the value side by side, if one MatMul can make them."""
        analysis, split = self._analysis, operands[0].made_by("Split")
        if split and split.outputs == operands and split.attribute("axis") in (-1, 2):
            return split.inputs[0]
        products, biases = [], []
        for tensor in operands:
            add = tensor.made_by("Add")
            bias, product = sorted(add.inputs, key=lambda t: not t.is_stored) if add else (None, tensor)
            node = product.made_by("MatMul")
            if not (node and analysis[node.inputs[1]].constant and len(analysis.shape(node.inputs[1])) == 2):
                return None
            width, dtype = analysis.shape(node.inputs[1])[1], dtypes.to_numpy(analysis[product].dtype)
            if bias and not (analysis[bias].constant and analysis[bias].shape == (width,)):
                return None
            products.append(node)
            biases.append(analysis.value(bias) if bias else np.zeros(int(width), dtype))  # type: ignore[arg-type]
        if len({node.inputs[0] for node in products}) > 1 or not all(node.inputs[1].is_stored for node in products):
            return None
        joined = analysis.index.weights.join_columns([analysis.message(node.inputs[1]) for node in products])
        weight, offset = edits.add_constant(new.scope, products[0].inputs[1].name, joined), np.concatenate(biases)
        result = new.op("MatMul", products[0].inputs[0], weight)
        return new.op("Add", result, new.constant(offset, offset.dtype)) if offset.any() else result


def _lengths(new: NodeBuilder, mask: Tensor, count: Tensor, positions: list[Tensor], longest: int) -> list[Tensor]:
    """Return the last position in each row, and the number of tokens. `count` is the number of new ones.

    The op reads no mask, and takes each row's tokens to follow each other. If they do not, a node fails.
    """

    def whole(tensor: Tensor) -> Tensor:
        return new.op("Cast", tensor, to=TensorProto.INT64)

    total, mask, one = new.size(mask, 1), whole(mask), new.constant([1])
    latest: dict[str, Any] = {"starts": new.op("Neg", count), "ends": [OPEN], "axes": [1]}
    lengths = new.op("ReduceSum", mask, axes=[1])
    taken = new.op("Add", new.op("Max", new.op("Sub", lengths, count), new.constant([0])), new.count_up(count))
    counted = new.op("Sub", new.op("Slice", new.op("CumSum", mask, new.constant(1)), **latest), one)
    gaps = [new.op("Abs", new.op("Sub", each, taken)) for each in (counted, *map(whole, positions))]
    wrong = new.op("Mul", new.op("Max", *gaps), new.op("Slice", mask, **latest))
    unused_start = new.op("Sub", one, new.op("Slice", mask, starts=[0], ends=[1], axes=[1]))
    faults = new.op(
        "ReduceMax", new.op("Max", wrong, unused_start, new.op("Sub", total, new.constant([longest]))), keepdims=0
    )
    checked = new.op("Gather", total, faults)
    new.added[-1].name = _GUARD.format(longest)
    last = new.op("Squeeze", new.op("Sub", lengths, one), axes=[1])
    return [new.op("Cast", tensor, to=TensorProto.INT32) for tensor in (last, checked)]
