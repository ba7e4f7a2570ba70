"""What each input is for, found by following it into the graph."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from onnx import TensorProto

from onnxchain.errors import StepError
from onnxchain.loaders.graph import Graph, dtypes, protos
from onnxchain.loaders.graph.analysis import TRUST_DECLARATIONS, Analysis
from onnxchain.loaders.graph.ir import Node, Tensor
from onnxchain.loaders.graph.passes import inline_functions

_PASS_ALL = {"Concat", "Max", "Min", "Where"}
_PASS_FIRST = {"Cast", "CastLike", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze"}
_PASS_FIRST |= {"Tile", "Transpose", "Unsqueeze"}
# For an op and the position of its indices, the position of the table.
_LOOKUPS = {
    ("Gather", 1): 0,
    ("GatherElements", 1): 0,
    ("GatherBlockQuantized", 1): 0,
    ("ScatterElements", 1): 0,
    ("EmbedLayerNormalization", 0): 2,
    ("EmbedLayerNormalization", 1): 4,
    ("EmbedLayerNormalization", 8): 3,
}
_COUNTS = {("ConstantOfShape", 0), ("Expand", 1), ("Loop", 0), ("Range", 1), ("Range", 2), ("Tile", 1), ("TopK", 1)}
_LENGTHS = {("GRU", 4), ("LSTM", 4), ("RNN", 4), ("ReverseSequence", 1)}
_POSITIVE = {("Div", 1), ("Log", 0), ("Mod", 1), ("Reciprocal", 0), ("Sqrt", 0), ("BatchNormalization", 4)}
_COMPARISONS = {"Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_LENGTH_NAME = re.compile(r"len(s|gths?)?(\b|_)", re.IGNORECASE)
_POSITIVE_NAME = re.compile(r"scale|speed|temperature|sigma", re.IGNORECASE)


@dataclass
class Role:
    """What the graph asks of one input's values and sizes."""

    rows: range | None = None
    """The values that every table which it indexes has a row for."""
    indexes_dynamic_axis: bool = False
    is_mask: bool = False
    is_length: bool = False
    is_count: bool = False
    is_positive: bool = False
    is_signal: bool = False
    settings: list[int | None] = field(default_factory=list)
    """For a single boolean or integer that chooses among branches, values that between them take each.
    None stands for a drawn value."""
    sizes: dict[int, int] = field(default_factory=dict)
    """The sizes that a weight dictates, by axis."""


def find_roles(graph: Graph) -> dict[str, Role]:
    graph = _without_functions(graph)
    analysis, ports = Analysis(graph.index, TRUST_DECLARATIONS), graph.index.main.input_ports
    roles = {port.tensor.name: _role_of(analysis, port.tensor) for port in ports if port.tensor.is_fed}
    shapes = {port.tensor.name: protos.declared_shape(port.info) or () for port in ports}
    lone = {port.tensor.name for port in ports if analysis[port.tensor].static_shape in ((), (1,), (1, 1))}
    token_ranks = {len(shapes[name]) for name, role in roles.items() if role.rows}
    for name, role in roles.items():
        dtype = analysis[graph.tensor(name)].dtype
        is_whole = dtype == TensorProto.BOOL or (dtype != 0 and dtypes.is_integer(dtypes.to_numpy(dtype)))
        has_other_use = role.indexes_dynamic_axis or role.is_count or role.is_length or len(role.rows or ()) > 2
        rank = len(shapes[name])
        beside_tokens = is_whole and role.rows is None and rank >= 2 and rank in token_ranks
        role.is_mask = not has_other_use and rank > 0 and ("mask" in name.lower() or beside_tokens)
        role.is_length |= is_whole and rank <= 1 and role.rows is None and bool(_LENGTH_NAME.search(name))
        is_switch = is_whole and role.rows is None and not (role.is_length or role.is_count or role.is_mask)
        if is_switch and name in lone and not role.indexes_dynamic_axis:
            role.settings = [1, 0] if dtype == TensorProto.BOOL else _settings(analysis, graph.tensor(name))
        role.is_positive |= rank <= 1 and bool(_POSITIVE_NAME.search(name))
    return roles


def _without_functions(graph: Graph) -> Graph:
    if not graph.header.functions:
        return graph
    inlined = graph.copy()
    with suppress(StepError):  # the roles are only hints, and the main graph may give enough of them
        inline_functions(inlined)
    return inlined


def _role_of(analysis: Analysis, source: Tensor) -> Role:
    role = Role(sizes=dict(_dictated_sizes(analysis, source)))
    for node, position, offset in _uses(analysis, source):
        use = (node.op_type, position)
        if (rows := _table_rows(analysis, node, position)) is not None:
            role.indexes_dynamic_axis |= rows == 0
            if rows:
                known = role.rows or range(max(0, -offset), rows - offset)
                role.rows = range(max(known.start, -offset), min(known.stop, rows - offset)) or role.rows
        role.is_signal |= use in (("Conv", 0), ("STFT", 0))
        role.is_count |= use in _COUNTS
        role.is_positive |= use in _POSITIVE
        role.is_length |= use in _LENGTHS or (node.op in _COMPARISONS and _is_range(node.inputs[1 - position]))
    return role


def _settings(analysis: Analysis, source: Tensor) -> list[int | None]:
    """The numbers that an integer is compared with, and one that lies on their other side."""
    found, beside, is_also_a_number = [], [], False
    for node, position, offset in _uses(analysis, source):
        if node.op == "Cast" and node.attribute("to") == TensorProto.BOOL:
            found += [1 - offset, -offset]
        elif node.op in _COMPARISONS or node.op == "Equal":
            numbers = [n - offset for n in analysis[node.inputs[1 - position]].elements or () if isinstance(n, int)]
            looks_below = node.op != "Equal" and (node.op in ("GreaterOrEqual", "Less")) == (position == 0)
            found += numbers
            beside += [min(numbers) - 1 if looks_below else max(numbers) + 1] if numbers else []
        elif not _passed_on(analysis, node, position) and analysis[node.inputs[position]].dtype != TensorProto.BOOL:
            is_also_a_number = True
    if not found:
        return []
    limits = np.iinfo(dtypes.to_numpy(analysis[source].dtype))
    return [
        *(n for n in dict.fromkeys(found + beside) if limits.min <= n <= limits.max),
        *[None] * 2 * is_also_a_number,
    ]


def _uses(analysis: Analysis, source: Tensor) -> Iterator[tuple[Node, int, int]]:
    """Each place that the input's values reach unchanged, or but for a number that was added on the way."""
    offsets, pending = {source: 0}, [source]
    for tensor in pending:
        for node in tensor.readers:
            for position in (i for i, read in enumerate(node.inputs) if read is tensor):
                yield node, position, offsets[tensor]
                for onward, added in _passed_on(analysis, node, position):
                    if onward not in offsets:
                        offsets[onward] = offsets[tensor] + added
                        pending.append(onward)


def _passed_on(analysis: Analysis, node: Node, position: int) -> list[tuple[Tensor, int]]:
    if (node.op in _PASS_ALL and (node.op, position) != ("Where", 0)) or (node.op in _PASS_FIRST and position == 0):
        return [(tensor, 0) for tensor in node.outputs if tensor]
    if node.op in ("Loop", "Scan") and node.subgraphs and (node.op, position) != ("Loop", 0):
        return [(tensor, 0) for tensor in node.subgraphs[0].inputs[position : position + 1]]
    if len(node.inputs) == 2 and (node.op == "Add" or (node.op, position) == ("Sub", 0)):
        numbers = [n for n in analysis[node.inputs[1 - position]].elements or () if isinstance(n, int)]
        if numbers:
            return [(node.outputs[0], max(numbers) if node.op == "Add" else -max(numbers))]
    return []


def _table_rows(analysis: Analysis, node: Node, position: int) -> int | None:
    """The rows of the table that this input of a node indexes: 0 if they vary, None if it is no index."""
    use = (node.op_type, position)
    if use in _LOOKUPS and _LOOKUPS[use] < len(node.inputs):
        shape = analysis[node.inputs[_LOOKUPS[use]]].shape
        axis = node.attribute("gather_axis", node.attribute("axis", 0))
        sizes = [shape[axis]] if shape and -len(shape) <= axis < len(shape) else []
    elif use == ("OneHot", 0):
        depth = analysis[node.inputs[1]]
        sizes = [int(depth.value.item())] if depth.constant and depth.value is not None else []
    elif use in (("NegativeLogLikelihoodLoss", 1), ("SoftmaxCrossEntropyLoss", 1)):
        sizes = list(analysis[node.inputs[0]].shape or ())[1:2]
    elif use in (("GatherND", 1), ("ScatterND", 1)):
        depth_of_index = (analysis[node.inputs[1]].shape or (None,))[-1]
        sizes = list(analysis[node.inputs[0]].shape or ())[node.attribute("batch_dims", 0) :]
        sizes = sizes[:depth_of_index] if isinstance(depth_of_index, int) else sizes
    else:
        return None
    return min((size if isinstance(size, int) else 0 for size in sizes), default=0)


def _is_range(tensor: Tensor) -> bool:
    while tensor.producer is not None and tensor.producer.op in _PASS_FIRST:
        tensor = tensor.producer.inputs[0]
    return tensor.producer is not None and tensor.producer.op == "Range"


def _dictated_sizes(analysis: Analysis, source: Tensor) -> Iterator[tuple[int, int]]:
    """Exporters sometimes call an axis dynamic, such as the channels, that only one size can work for."""
    shape = analysis[source].shape or ()
    for node, position, _ in _uses(analysis, source):
        if position or node.op not in ("Conv", "MatMul", "Gemm") or node.attribute("transA"):
            continue
        data, weight = (analysis[tensor].shape or () for tensor in node.inputs[:2])
        if len(data) < 2 or len(weight) < 2:
            continue
        if node.op == "Conv":
            dim, size = data[1], weight[1] * node.attribute("group", 1)
        else:
            dim, size = data[-1], weight[-1 if node.attribute("transB") else -2]
        if dim in shape and not isinstance(dim, int) and isinstance(size, int):
            yield shape.index(dim), size
