"""Profile a model with its backend's own profiler, and put the kernels down to the model's nodes."""

from __future__ import annotations

import logging
import statistics
import time
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace

from onnxchain.comparators.locate.unfolding import unfolded
from onnxchain.comparators.pairing import float_ports, in_floats
from onnxchain.comparators.profiling.costs import Costs, count_costs
from onnxchain.comparators.profiling.findings import find_reasons
from onnxchain.comparators.profiling.results import Change, ModelProfile, NodeTime, OpTime
from onnxchain.comparators.reference.recording import Request, record
from onnxchain.loaders.base import ModelSource
from onnxchain.loaders.evaluation import Evaluation
from onnxchain.loaders.graph.ir import Node, op_traits
from onnxchain.runners.base import BackendLike, as_backend
from onnxchain.runners.inputs.feeds import Feed, adapt_to, feed_shapes
from onnxchain.runners.inputs.spec import Inputs, InputsLike, as_inputs
from onnxchain.runners.kernels import Kernel
from onnxchain.runners.side import ModelSide, label
from onnxchain.runners.tracing.submodels import SubmodelExtractor
from onnxchain.runners.tracing.trace import memory_budget

_log = logging.getLogger(__name__)
_SECONDS = 1.5  # for each measurement of a model, which keeps the command quick
_MIN_RUNS = 3  # the fewest whose median leaves out an outlier
_MAX_RUNS = 30  # the profiler's trace grows with each run
_MAX_FUSED = 5
"""How many nodes a backend may fuse into a product, after it."""


def profile(
    model: ModelSource,
    *,
    inputs: InputsLike = None,
    runner: BackendLike = None,
    against: ModelSource | None = None,
    against_runner: BackendLike = None,
) -> ModelProfile:
    """Measure where a model spends its time on its first feed, by node and by op type, as `onnxchain profile` does.

    With `against`, that model is profiled too, and the result lists what is slower in `model`.
    """
    given = [(model, runner)] if against is None else [(model, runner), (against, against_runner)]
    evaluation = Evaluation(source for source, _ in given)
    sides = [ModelSide(label(each, "the model"), evaluation.graph(each), as_backend(own)) for each, own in given]
    return profile_sides(sides[0], as_inputs(inputs), *sides[1:])


def profile_sides(side: ModelSide, inputs: Inputs, other: ModelSide | None = None) -> ModelProfile:
    """Profile a model on the first feed of `inputs`. With `other`, profile that too, and list what changed."""
    floats = float_ports(side) | float_ports(other or side)
    sides = [_with_named_nodes(in_floats(one, floats)) for one in (side, other) if one]
    with closing(record(sides[0], Request(inputs, cache_by_value=["*"]))) as baseline:
        feed = next(feed for sample, feed in baseline.with_state() if not sample.is_probe)
    feeds = [adapt_to(feed, one.inputs | one.optional_inputs) for one in sides]
    ours, *others = map(_profile, sides, feeds, _run_times(sides, feeds))
    if not others:
        return ours
    # A quantizer names its nodes after the ones that they replace.
    names = [{time.node for time in one.nodes} for one in (ours, others[0])]
    by_node = [
        [(_longest_prefix(time.node, known) or time.node, time.seconds) for time in one.nodes]
        for one, known in zip((ours, others[0]), names[::-1], strict=True)
    ]
    by_op = [[(op.op_type, op.seconds) for op in one.ops] for one in (ours, others[0])]
    return replace(ours, against=others[0], op_changes=_changes(*by_op), node_changes=_changes(*by_node))


def _with_named_nodes(side: ModelSide) -> ModelSide:
    graph = side.graph.copy()
    for node in graph.index.main.running_order():
        node.proto.name = node.name or next((tensor.name for tensor in node.outputs if tensor), "")
    return replace(side, graph=graph)


def _run_times(sides: Sequence[ModelSide], feeds: Sequence[Feed]) -> list[float]:
    """Return the median seconds of each side. They run in turns, so that other load affects them alike."""
    rounds: list[list[float]] = []
    with ExitStack() as stack:
        runners = [stack.enter_context(side.start([feed], 0)) for side, feed in zip(sides, feeds, strict=True)]
        end = time.monotonic() + _SECONDS * len(sides)
        while len(rounds) <= _MIN_RUNS or (len(rounds) <= _MAX_RUNS and time.monotonic() < end):
            for runner, feed in zip(runners, feeds, strict=True):
                for _ in sides:  # the threads of the side before keep spinning during the first run
                    runner.infer(feed)
            rounds.append([runner.last_inference_time() or 1e-9 for runner in runners])
    return [statistics.median(times) for times in zip(*rounds[1:], strict=True)]


def _profile(side: ModelSide, feed: Feed, seconds: float) -> ModelProfile:
    _log.info("Profiling %s", side.name)
    kernels = side.backend.profile(side.graph, [feed], min(max(int(_SECONDS / seconds), _MIN_RUNS), _MAX_RUNS))
    model = SubmodelExtractor(unfolded(side, feed, memory_budget()), feed, 0)
    costs = count_costs(model)
    nodes = {node.name: node for node in model.nodes}
    by_name = {tensor.name: node for node in model.nodes for tensor in node.outputs if tensor} | nodes
    unclaimed = dict(costs.multiply_adds)
    times = [_node_time(k, by_name, costs, unclaimed) for k in sorted(kernels, key=lambda kernel: -kernel.seconds)]
    by_op: dict[str, list[NodeTime]] = {}
    for one in times:
        by_op.setdefault(one.op_type, []).append(one)
    ops = []
    for op, own in by_op.items():
        total, count = sum(one.seconds for one in own), sum(one.multiply_adds for one in own)
        ops.append(OpTime(op_type=op, nodes=len(own), seconds=total, multiply_adds=count))
    return ModelProfile(
        model=side.name,
        shapes=feed_shapes(feed),
        seconds=seconds,
        multiply_adds=sum(costs.multiply_adds.values()),
        weight_bytes=costs.total_weight_bytes,
        peak_activation_bytes=costs.peak_bytes,
        ops=sorted(ops, key=lambda op: -op.seconds),
        nodes=times,
        findings=list(find_reasons(times, nodes)),
    )


def _node_time(kernel: Kernel, by_name: Mapping[str, Node], costs: Costs, unclaimed: dict[Node, int]) -> NodeTime:
    """Find a kernel's node. Backends name a fusion after one of its nodes or tensors, with something appended."""
    name = _longest_prefix(kernel.name, by_name)
    node, count = by_name[name] if name else None, 0
    is_product = op_traits.layer_kind(kernel.op_type) in ("matrix", "conv", "attention")
    if node and (is_product or kernel.op_type == node.proto.op_type):
        node = _product_before(node, unclaimed) if is_product else node
        count = unclaimed.pop(node, 0)
    elif name != kernel.name:
        node = None
    return NodeTime(
        node=node.name if node else kernel.name,
        op_type=kernel.op_type,
        seconds=kernel.seconds,
        device=kernel.device,
        is_quantized=kernel.is_quantized,
        multiply_adds=count,
        weight_bytes=costs.weight_bytes.get(node, 0) if node else 0,
    )


def _product_before(node: Node, products: Container[Node]) -> Node:
    """Return the nearest of `products` that is `node` or comes shortly before it. Without one, return `node`."""
    level = [node]
    for _ in range(_MAX_FUSED + 1):
        if found := next((one for one in level if one in products), None):
            return found
        level = [tensor.producer for one in level for tensor in one.inputs if tensor.producer]
    return node


def _longest_prefix(name: str, known: Container[str]) -> str | None:
    """Return the longest known name that `name` starts with, up to a separator."""
    ends = (end for end in range(len(name), 0, -1) if not name[end : end + 1].isalnum())
    return next((name[:end] for end in ends if name[:end] in known), None)


def _changes(ours: Iterable[tuple[str, float]], theirs: Iterable[tuple[str, float]]) -> list[Change]:
    totals: list[dict[str, float]] = [defaultdict(float), defaultdict(float)]
    for total, times in zip(totals, (ours, theirs), strict=True):
        for name, seconds in times:
            total[name] += seconds
    changes = [Change(name=n, seconds=totals[0][n], other_seconds=totals[1][n]) for n in totals[0] | totals[1]]
    return sorted(changes, key=lambda change: change.other_seconds - change.seconds)
