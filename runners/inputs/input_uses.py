"""Infer how the graph uses each input (as indices, a mask, a length, ...), so that it gets valid values."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from onnx import TensorProto

from onnxchain.errors import StepError
from onnxchain.loaders.graph import Graph, dtypes, passes, protos
from onnxchain.loaders.graph.analysis import TRUST_DECLARATIONS, Analysis
from onnxchain.loaders.graph.ir import Node, Tensor, op_traits
from onnxchain.runners.roles.masks import mask_roles
from onnxchain.runners.roles.role import MASKS, Role

# Ops whose outputs contain values taken from any of their inputs, and from their first input only.
_FORWARDS_ANY_INPUT = {"Concat", "Max", "Min", "Where"}
FORWARDS_FIRST_INPUT = op_traits.SELECTIONS | {"Cast", "CastLike"}
# Maps (op type, position of the indices input) to the position of the table that is indexed.
_LOOKUPS = {
    ("Gather", 1): 0,
    ("GatherElements", 1): 0,
    ("GatherBlockQuantized", 1): 0,
    ("ScatterElements", 1): 0,
    ("EmbedLayerNormalization", 0): 2,
    ("EmbedLayerNormalization", 1): 4,
    ("EmbedLayerNormalization", 8): 3,
}
# The (op type, input position) pairs that take a count, sequence lengths, and positive values.
_COUNTS = {("ConstantOfShape", 0), ("Expand", 1), ("Loop", 0), ("Range", 1), ("Range", 2), ("Tile", 1), ("TopK", 1)}
_LENGTHS = {("GRU", 4), ("LSTM", 4), ("RNN", 4), ("ReverseSequence", 1)}
_POSITIVE = {("Div", 1), ("Log", 0), ("Mod", 1), ("Reciprocal", 0), ("Sqrt", 0), ("BatchNormalization", 4)}
_LENGTH_NAME = re.compile(r"len(s|gths?)?(\b|_)", re.IGNORECASE)
POSITION_NAME = re.compile(r"pos(ition)?_ids?$|^positions?$|^cache_position$|^input_pos$", re.IGNORECASE)
_POSITIVE_NAME = re.compile(r"scale|speed|temperature|sigma", re.IGNORECASE)


@dataclass
class InputUse:
    """The constraints that the graph puts on one input's values and sizes."""

    rows: range | None = None
    """For an input used as indices, the values that are in range for every table that it indexes."""
    indexes_dynamic_axis: bool = False
    """Whether the input is used as indices into an axis whose size is not known in advance."""
    masks: Sequence[Role] = ()
    """If the input is a mask, its polarity, or both polarities where the evidence leaves that open."""
    is_position: bool = False
    """Whether the input holds the position of each token, so that its values count up."""
    is_length: bool = False
    """Whether the input holds sequence lengths."""
    is_count: bool = False
    """Whether the input is a size or a number of repetitions, such as the trip count of a Loop."""
    is_positive: bool = False
    is_signal: bool = False
    """Whether the input is the data of a Conv or an STFT, and so may be raw audio."""
    settings: list[int | None] = field(default_factory=list)
    """For a switch (a single boolean or integer that selects a branch), values that together cover every branch. None
    means a random value."""

    @property
    def is_mask(self) -> bool:
        return bool(self.masks)

    @property
    def is_inverted(self) -> bool:
        """Whether a 1 in this mask marks a position to ignore, by the more likely reading."""
        return self.is_mask and self.masks[0].kind == "inverted_mask"


def analyze_for_feeds(graph: Graph) -> Analysis:
    """Return the analysis from which feeds are derived. It looks through calls of local functions."""
    if graph.header.functions:
        graph = graph.copy()
        with suppress(StepError):  # it yields only hints, and the main graph may give enough of them
            passes.inline_functions(graph)
    return Analysis(graph.index, TRUST_DECLARATIONS)


def find_uses(analysis: Analysis, given: Mapping[str, Role]) -> dict[str, InputUse]:
    """Return the use of each input, by its consumers, its name, type and rank, and the roles that are `given`."""
    main = analysis.index.main
    ports = main.input_ports
    uses = {port.tensor.name: _use_of(analysis, port.tensor) for port in ports if port.tensor.is_fed}
    shapes = {port.tensor.name: protos.declared_shape(port.info) or () for port in ports}
    single_valued = {port.tensor.name for port in ports if analysis[port.tensor].static_shape in ((), (1,), (1, 1))}
    token_ranks = {len(shapes[name]) for name, use in uses.items() if use.rows}
    for name, use in uses.items():
        dtype = analysis[main.tensors[name]].dtype
        is_integral = dtype == TensorProto.BOOL or (dtype != 0 and dtypes.is_integer(dtypes.to_numpy(dtype)))
        has_other_use = use.indexes_dynamic_axis or use.is_count or use.is_length or len(use.rows or ()) > 2
        rank = len(shapes[name])
        has_token_rank = is_integral and use.rows is None and rank >= 2 and rank in token_ranks
        use.is_position = is_integral and rank > 0 and bool(POSITION_NAME.search(name))
        if role := given.get(name):
            use.is_position, use.masks = role.kind == "positions", [role] if role.kind in MASKS else []
        elif not (has_other_use or use.is_position) and rank > 0 and ("mask" in name.lower() or has_token_rank):
            use.masks = mask_roles(analysis, main.tensors[name])
        use.is_length |= is_integral and rank <= 1 and use.rows is None and bool(_LENGTH_NAME.search(name))
        is_switch = is_integral and use.rows is None and not (use.is_length or use.is_count or use.is_mask)
        if is_switch and name in single_valued and not use.indexes_dynamic_axis:
            use.settings = [1, 0] if dtype == TensorProto.BOOL else _switch_settings(analysis, main.tensors[name])
        use.is_positive |= rank <= 1 and bool(_POSITIVE_NAME.search(name))
    return uses


def _use_of(analysis: Analysis, source: Tensor) -> InputUse:
    use = InputUse()
    for node, position, offset in _uses(analysis, source):
        slot = (node.op_type, position)
        if (rows := table_rows(analysis, node, position)) is not None:
            use.indexes_dynamic_axis |= rows == 0
            if rows:
                known = use.rows or range(max(0, -offset), rows - offset)
                use.rows = range(max(known.start, -offset), min(known.stop, rows - offset)) or use.rows
        use.is_signal |= slot in (("Conv", 0), ("STFT", 0))
        use.is_count |= slot in _COUNTS
        use.is_positive |= slot in _POSITIVE
        use.is_length |= slot in _LENGTHS or (node.op in op_traits.ORDERINGS and _is_range(node.inputs[1 - position]))
    return use


def _switch_settings(analysis: Analysis, source: Tensor) -> list[int | None]:
    """Return the values to try for an integer switch, or an empty list if the input is not one.

    These are the constants that it is compared with, and for each comparison a value with the opposite result. If the
    input is also used as an ordinary number, two None entries ask for random values.
    """
    compared, opposite, is_also_a_number = [], [], False
    for node, position, offset in _uses(analysis, source):
        if node.op == "Cast" and node.attribute("to") == TensorProto.BOOL:
            compared += [1 - offset, -offset]
        elif node.op in op_traits.COMPARISONS:
            numbers = [n - offset for n in analysis[node.inputs[1 - position]].elements or () if isinstance(n, int)]
            flips_below = node.op != "Equal" and (node.op in ("GreaterOrEqual", "Less")) == (position == 0)
            compared += numbers
            opposite += [min(numbers) - 1 if flips_below else max(numbers) + 1] if numbers else []
        elif not _forwarded_to(analysis, node, position) and analysis[node.inputs[position]].dtype != TensorProto.BOOL:
            is_also_a_number = True
    if not compared:
        return []
    limits = np.iinfo(dtypes.to_numpy(analysis[source].dtype))
    settings: list[int | None] = [n for n in dict.fromkeys(compared + opposite) if limits.min <= n <= limits.max]
    return [*settings, None, None] if is_also_a_number else settings


def _uses(analysis: Analysis, source: Tensor) -> Iterator[tuple[Node, int, int]]:
    """Yield (consumer, input position, offset) for each use of the values of `source`.

    The search follows ops that only move values or add a constant. `offset` is the total added on the way.
    """
    offsets, pending = {source: 0}, [source]
    for tensor in pending:
        for node in tensor.readers:
            for position in (i for i, operand in enumerate(node.inputs) if operand is tensor):
                yield node, position, offsets[tensor]
                for successor, added in _forwarded_to(analysis, node, position):
                    if successor not in offsets:
                        offsets[successor] = offsets[tensor] + added
                        pending.append(successor)


def _forwarded_to(analysis: Analysis, node: Node, position: int) -> list[tuple[Tensor, int]]:
    """Return the tensors to which a node forwards the values of one input, each with the constant that it adds."""
    if (node.op in _FORWARDS_ANY_INPUT and (node.op, position) != ("Where", 0)) or (
        node.op in FORWARDS_FIRST_INPUT and position == 0
    ):
        return [(tensor, 0) for tensor in node.outputs if tensor]
    if node.op in ("Loop", "Scan") and node.subgraphs and (node.op, position) != ("Loop", 0):
        return [(tensor, 0) for tensor in node.subgraphs[0].inputs[position : position + 1]]
    if len(node.inputs) == 2 and (node.op == "Add" or (node.op, position) == ("Sub", 0)):
        numbers = [n for n in analysis[node.inputs[1 - position]].elements or () if isinstance(n, int)]
        if numbers:
            return [(node.outputs[0], max(numbers) if node.op == "Add" else -max(numbers))]
    return []


def table_rows(analysis: Analysis, node: Node, position: int) -> int | None:
    """Return the size of the axis that a node's input indexes: 0 if it is dynamic, None if the input is not indices."""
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
    """Return whether a tensor comes from a Range op, possibly through ops that only move values."""
    while tensor.producer is not None and tensor.producer.op in FORWARDS_FIRST_INPUT:
        tensor = tensor.producer.inputs[0]
    return tensor.producer is not None and tensor.producer.op == "Range"
