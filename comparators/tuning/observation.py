"""Running a model on calibration feeds a window of nodes at a time, so that memory does not grow with either."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxchain.comparators.reference.recording import Request, record
from onnxchain.errors import BackendError, InputError
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.analysis import output_ports
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.graph.ir import Node, Tensor, edits, stored_or_default_value
from onnxchain.loaders.graph.passes import expose
from onnxchain.runners.inputs.feeds import Feed
from onnxchain.runners.inputs.real_feeds import real_feeds
from onnxchain.runners.inputs.recurrence import find_recurrence
from onnxchain.runners.inputs.spec import Inputs, has_real_feeds
from onnxchain.runners.inputs.spool import Spool
from onnxchain.runners.onnxrt import OnnxrtBackend
from onnxchain.runners.side import ModelSide
from onnxchain.runners.tracing.submodels import SubmodelExtractor

_log = logging.getLogger(__name__)
_WINDOW_BYTES = 160 << 20


@dataclass(frozen=True)
class Watcher:
    """A consumer of one tensor's values. In a subgraph, `update` gets them flattened."""

    name: str
    update: Callable[[Array], None]
    nbytes: int = 0
    """The memory that it needs until `finish` is called."""
    finish: Callable[[], None] = lambda: None
    """Called once it has seen all feeds."""
    reader: str | None = None
    """An output of the node that reads the tensor. If that is in a subgraph, values count only when that runs."""


def calibration_feeds(graph: Graph, inputs: Inputs) -> Spool:
    """Return the feeds of `inputs`, on disk. The model is run for them only if its state must be filled in."""
    recurrence = find_recurrence(graph, inputs)
    if has_real_feeds(inputs) and not (
        inputs.state or inputs.generate or (recurrence.decoder and recurrence.decoder.is_merged)
    ):
        feeds = real_feeds(inputs, graph, recurrence.decoder)
        return spooled({name: value for name, value in feed.items() if name != inputs.labels} for feed in feeds)
    side = ModelSide("the model", graph, OnnxrtBackend())
    with closing(record(side, Request(inputs, cache_by_value=["*"]))) as baseline:
        return spooled(feed for sample, feed in baseline.with_state() if not sample.is_probe)


def spooled(feeds: Iterable[Feed]) -> Spool:
    spool = Spool()
    for feed in feeds:
        spool.append(feed)
    if not spool:
        raise InputError("the given inputs hold no feed.")
    return spool


def observe(graph: Graph, feeds: Spool, watchers: Sequence[Watcher]) -> None:
    """Show each watcher its tensor on every feed."""
    graph = graph.copy()
    main, by_tensor = graph.index.main, dict[Tensor, list[Watcher]]()
    tensors = {name: tensor for scope in main.walk() for name, tensor in scope.tensors.items()}
    for watcher in watchers:
        scope = tensors[watcher.reader or watcher.name].scope
        if tensor := tensors[watcher.name] if scope is main else expose(tensors[watcher.name], scope):
            by_tensor.setdefault(tensor, []).append(watcher)
    edits.set_outputs(main, output_ports(graph.index, list(by_tensor)))
    extractor = SubmodelExtractor(ModelSide("the model", graph, OnnxrtBackend(optimization_level="basic")), feeds[0], 0)
    watched = {extractor.main.tensors[tensor.name]: own for tensor, own in by_tensor.items()}
    windows = list(_windows(extractor, watched))
    stored = {
        t: graph.weights.read(value)
        for t in watched
        if extractor.is_constant(t) and (value := stored_or_default_value(t))
    }
    for number, nodes in enumerate(windows):
        _log.info("Calibrating part %d of %d on %d feeds", number + 1, len(windows), len(feeds))
        later = [node for window in windows[number + 1 :] for node in window]
        # The model's inputs are watched with the first window.
        own = {
            t: w
            for t, w in watched.items()
            if t.producer in set(nodes) or not (number or t.producer in extractor.nodes)
        }
        feeds = _run_window(extractor, nodes, feeds, own, {t.name for t in extractor.entries(later)}, stored)
        for watcher in (watcher for each in own.values() for watcher in each):
            watcher.finish()


def _windows(extractor: SubmodelExtractor, watched: Mapping[Tensor, list[Watcher]]) -> Iterator[list[Node]]:
    window, size = list[Node](), 0
    for node in extractor.nodes:
        weights = sum(extractor.info(t).nbytes or 0 for t in node.dependencies() if extractor.is_constant(t))
        seen = [tensor for tensor in node.outputs if tensor in watched]
        own = weights + sum((extractor.info(t).nbytes or 0) + sum(w.nbytes for w in watched[t]) for t in seen)
        if window and size + own > _WINDOW_BYTES:
            yield window
            window, size = [], 0
        window.append(node)
        size += own
    yield window


def _run_window(
    extractor: SubmodelExtractor,
    nodes: list[Node],
    feeds: Spool,
    watched: Mapping[Tensor, list[Watcher]],
    needed: set[str],
    stored: Mapping[Tensor, Array],
) -> Spool:
    """Run some nodes on each feed, and return the tensors that are `needed` after them."""
    first, following = feeds[0], Spool()
    outputs = [tensor for tensor in extractor.results(nodes) if tensor in watched or tensor.name in needed]
    part = extractor.cut(nodes, outputs, lambda tensor: first.get(tensor.name), dynamic=True)
    with ExitStack() as stack:
        runner = (
            stack.enter_context(replace(extractor.side, graph=part.graph).start([part.feed], 0)) if outputs else None
        )
        for number in range(len(feeds)):
            values: dict[str, Any] = feeds[number]
            try:
                values |= runner.infer({name: values[name] for name in part.feed}, check_inputs=False) if runner else {}
            except BackendError as error:
                raise BackendError(f"the model fails on calibration feed {number}: {error}") from error
            for tensor, watchers in watched.items():
                value = np.asarray(stored[tensor] if tensor in stored else values[tensor.name], np.float32)
                if value.size and not np.isfinite([value.min(), value.max()]).all():
                    raise InputError(f"on calibration feed {number}, {watchers[0].name!r} holds NaN or infinity.")
                for watcher in watchers if value.size else ():
                    watcher.update(value)
            following.append({name: value for name, value in values.items() if name in needed})
    return following
