"""Reduce a model that a backend fails to build or to run."""

from __future__ import annotations

import difflib
import logging
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from onnx import parser

from onnxchain.comparators.criteria import Criteria
from onnxchain.comparators.locate.minimize import minimize_nodes, shortest_prefix
from onnxchain.comparators.reduce.reproducer import Reproducer, can_store, declare_outputs
from onnxchain.errors import BackendError
from onnxchain.loaders.graph import Graph, dtypes
from onnxchain.loaders.graph.ir import Node
from onnxchain.runners.base import Backend
from onnxchain.runners.inputs.feeds import Feed
from onnxchain.runners.inputs.recurrence.decoder import find_decoder
from onnxchain.runners.inputs.spec import Inputs
from onnxchain.runners.isolation.isolated import build
from onnxchain.runners.side import ModelSide
from onnxchain.runners.tracing.submodels import SubmodelExtractor
from onnxchain.runners.tracing.trace import Trace

_log = logging.getLogger(__name__)
_TRIVIAL_MODEL = '<ir_version: 8, opset_import: ["": 13]> harmless (float[2] x) => (float[2] y) { y = Relu(x) }'


@dataclass(frozen=True)
class Crash:
    """A backend's failure to build a model (if `in_build`) or to run it on a feed."""

    side: ModelSide
    feed: Feed
    seed: int
    in_build: bool
    message: str

    def reproducer(self) -> Reproducer:
        decoder = find_decoder(self.side.inputs, self.side.outputs)
        criteria = Criteria(Inputs(seed=self.seed, feeds=[self.feed], generate=0 if decoder else None))
        return Reproducer(None if self.in_build else self.side, self.side, criteria, self.message)

    def recurs(self, graph: Graph, feed: Feed) -> Crash | None:
        """Try another model. Return its crash if the error message is the same apart from names and numbers."""
        other = _attempt(replace(self.side, graph=graph), feed, self.seed, self.in_build)
        if other is None:
            return None
        ops = {node.op_type for node in self.side.graph.nodes()}
        words, other_words = _words(self.message), _words(other.message)
        if ops.intersection(words) and not ops.intersection(words, other_words):
            return None
        matcher = difflib.SequenceMatcher(None, words, other_words, autojunk=False)
        shared = sum(block.size for block in matcher.get_matching_blocks())
        # Measure against the shorter message: a backend may list every unsupported node, and a submodel has fewer.
        return other if shared >= 0.8 * min(len(words), len(other_words)) else None


def find_crash(side: ModelSide, feeds: Iterable[Feed], seed: int) -> Crash | None:
    """Build the model and run it on each feed. Return the first failure, or None if there is none."""
    for number, feed in enumerate(feeds):
        if number == 0 and (crash := _attempt(side, feed, seed, in_build=True)):
            return crash
        if crash := _attempt(side, feed, seed, in_build=False):
            return crash
    return None


def reduce_crash(crash: Crash, fallbacks: Sequence[Backend], memory: int, offer: Callable[[Reproducer], None]) -> None:
    """Search for smaller submodels that fail in the same way, and pass each one to `offer`.

    `fallbacks` are other backends, which compute a submodel's input values where the failing backend cannot.
    """
    if crash.recurs(Graph.from_onnx(parser.parse_model(_TRIVIAL_MODEL)), {"x": np.ones(2, np.float32)}):
        raise BackendError(f"the backend fails even on a trivial model, so there is nothing to reduce: {crash.message}")
    cutter = SubmodelExtractor(crash.side, crash.feed, crash.seed)
    values = Trace(cutter, memory)

    def fails(nodes: Sequence[Node]) -> bool:
        if any(values[tensor] is None for tensor in cutter.entries(nodes)):
            return False
        _log.info("Trying %d nodes of %s", len(nodes), crash.side.name)
        for dynamic in (False, True):
            submodel = cutter.cut(nodes, cutter.exits(nodes), values.__getitem__, dynamic=dynamic)
            declare_outputs(submodel, values)
            if found := crash.recurs(submodel.graph, submodel.feed):
                if can_store(submodel.feed):
                    offer(found.reproducer())
                return True
        return False

    if fails(cutter.nodes):
        prefix = shortest_prefix(cutter.nodes, fails)
        _compute_values(values, prefix[:-1], fallbacks)
        minimize_nodes(prefix, fails)


def _compute_values(values: Trace, nodes: Sequence[Node], fallbacks: Sequence[Backend]) -> None:
    """Compute the outputs of the nodes before the failure. Tensors that no backend can compute are set to zeros."""
    cutter = values.cutter
    side, needed = cutter.side, cutter.results(nodes)
    for backend in (side.backend, *fallbacks):
        cutter.side = replace(side, backend=backend)
        with suppress(BackendError):
            values.compute([node for node in nodes if not all(tensor in values for tensor in cutter.results([node]))])
    cutter.side = side
    for tensor in needed:
        info = cutter.info(tensor)
        if tensor not in values and info.dtype and info.static_shape is not None:
            values[tensor] = np.zeros(info.static_shape, dtypes.to_numpy(info.dtype))


def _attempt(side: ModelSide, feed: Feed, seed: int, in_build: bool) -> Crash | None:
    try:
        if in_build:
            build(side.backend, side.graph, [feed])
        else:
            with side.start([feed], seed) as runner:
                runner.infer(feed, check_inputs=False)
    except BackendError as error:
        error.step = None
        return Crash(side, feed, seed, in_build, str(error))
    return None


def _words(message: str) -> list[str]:
    """Split an error message into words, dropping numbers, paths and names that contain a slash."""
    return re.findall(r"[A-Za-z]{2,}", re.sub(r"\S*/\S*", "", message))
