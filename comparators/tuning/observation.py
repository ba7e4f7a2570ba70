"""Running a model on calibration feeds a window of nodes at a time, so that memory does not grow with either."""

from __future__ import annotations

import itertools
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

import numpy as np

from onnxchain.comparators.reference.baseline import Baseline
from onnxchain.comparators.reference.recording import Request, record
from onnxchain.comparators.tuned_feeds import mark_as_tuned
from onnxchain.comparators.tuning.data_split import halves, is_for_tuning
from onnxchain.errors import BackendError, InputError
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.analysis import output_ports
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.graph.ir import Node, Tensor, edits, op_traits, stored_or_default_value
from onnxchain.loaders.graph.passes import expose
from onnxchain.loaders.graph.passes.quantize import Watcher
from onnxchain.notes import WarningNote
from onnxchain.runners.base import Backend
from onnxchain.runners.inputs.feeds import Feed
from onnxchain.runners.inputs.generated.generator import FeedGenerator
from onnxchain.runners.inputs.real.source import FeedLog
from onnxchain.runners.inputs.real_feeds import real_feeds
from onnxchain.runners.inputs.recurrence.recurrence import Recurrence, find_recurrence, with_generation
from onnxchain.runners.inputs.spec import Inputs, has_real_feeds
from onnxchain.runners.inputs.spool import Spool
from onnxchain.runners.side import ModelSide
from onnxchain.runners.tracing.submodels import SubmodelExtractor
from onnxchain.runners.tracing.trace import memory_budget

_log = logging.getLogger(__name__)
_WINDOW_SHARE = 6
"""A window takes one part in this many of the memory for tracing, since rounding its weights takes several copies."""


class CalibrationFeeds:
    """Feeds on disk, and the backend on which a model's inner tensors are computed for them."""

    def __init__(self, feeds: Iterable[Feed], backend: Backend) -> None:
        self._feeds, self._backend = Spool(), backend
        for feed in feeds:
            self._feeds.append(feed)
        if not self._feeds:
            raise InputError("the given inputs hold no feed.")

    @classmethod
    def read(cls, graph: Graph, inputs: Inputs, backend: Backend, hold_out: bool) -> CalibrationFeeds:
        """Read the feeds to fit a graph to, and note them in it. It is run only if its state must be filled in."""
        inputs = with_generation(inputs, graph, needs_text=False)
        recurrence, is_real = find_recurrence(graph, inputs), has_real_feeds(inputs)
        if not is_real:
            graph.warn("calibrates on generated feeds, so the result will not suit real data")
        if is_real and not (inputs.state or inputs.generate or recurrence.is_merged_decoder):
            feeds = real_feeds(inputs, graph, recurrence.decoder, log=(log := FeedLog()))
            feeds = (feed for number, feed in enumerate(feeds) if is_for_tuning(number) or not hold_out)
            made = cls(({name: v for name, v in feed.items() if name != inputs.labels} for feed in feeds), backend)
            graph.notes += map(WarningNote, log.warnings.values())
        else:
            has_branch = recurrence.is_merged_decoder and has_layers_for_later_tokens(graph)
            request = Request(inputs, cache_by_value=["*"] if has_branch else [])
            with closing(record(ModelSide("the model", graph, backend), request)) as baseline:
                part = halves(baseline.stored())[0] if hold_out else baseline
                made = cls(calibration_feeds(part, graph, recurrence), backend)
        mark_as_tuned(graph, made._feeds, recurrence.state)
        return made

    @classmethod
    def unchecked(cls, graph: Graph, backend: Backend) -> Iterator[CalibrationFeeds]:
        """Yield single generated feeds to try in turn. Running the whole model on them would load all its weights."""
        generator = FeedGenerator(graph, Inputs(), find_recurrence(graph, Inputs()).decoder)
        return (cls([generator.feed(attempt, 1)], backend) for attempt in generator.attempts())

    @property
    def example(self) -> Feed:
        return Feed(self._feeds[0])

    def first(self, count: int) -> CalibrationFeeds:
        return CalibrationFeeds(itertools.islice(self._feeds, count), self._backend)

    def observe(self, graph: Graph, watchers: Sequence[Watcher]) -> None:
        """Show each watcher its tensor on every feed."""
        graph, feeds = graph.copy(), self._feeds
        main, by_tensor = graph.index.main, dict[Tensor, list[Watcher]]()
        tensors = {name: tensor for scope in main.walk() for name, tensor in scope.tensors.items()}
        for watcher in watchers:
            scope = tensors[watcher.reader or watcher.name].scope
            if tensor := tensors[watcher.name] if scope is main else expose(tensors[watcher.name], scope):
                by_tensor.setdefault(tensor, []).append(watcher)
        edits.set_outputs(main, output_ports(graph.index, list(by_tensor)))
        extractor = SubmodelExtractor(ModelSide("the model", graph, self._backend.optimizing("basic")), feeds[0], 0)
        watched = {extractor.main.tensors[tensor.name]: own for tensor, own in by_tensor.items()}
        statistics = {tensor: sum(watcher.nbytes for watcher in own) for tensor, own in watched.items()}
        windows = list(extractor.windows(extractor.nodes, memory_budget() // _WINDOW_SHARE, statistics))
        window_of: dict[Node | None, int] = {node: n for n, nodes in enumerate(windows) for node in nodes}
        constants = ((tensor, stored_or_default_value(tensor)) for tensor in watched if extractor.is_constant(tensor))
        stored = {tensor: graph.weights.read(value) for tensor, value in constants if value}
        for number, nodes in enumerate(windows):
            _log.info("Calibrating part %d of %d on %d feeds", number + 1, len(windows), len(feeds))
            later = [node for window in windows[number + 1 :] for node in window]
            # The model's inputs are watched with the first window.
            own = {t: w for t, w in watched.items() if window_of.get(t.producer, 0) == number}
            feeds = _run_window(extractor, nodes, feeds, own, {t.name for t in extractor.entries(later)}, stored)
            for watcher in (watcher for each in own.values() for watcher in each):
                watcher.finish()


def calibration_feeds(baseline: Baseline, graph: Graph, recurrence: Recurrence) -> Iterator[Feed]:
    """Yield the whole feeds of a baseline. A decoder's series of runs becomes one prompt with all its tokens.

    Where later tokens take a branch with layers of its own, the last run follows, so the baseline needs its cache.
    """
    runs, decoder = (run for run in baseline.with_state() if not run[0].is_probe), recurrence.decoder
    if decoder is None or not baseline.is_cache:
        yield from (feed for _, feed in runs)
        return
    has_branch = decoder.is_merged and has_layers_for_later_tokens(graph)
    for _, series in itertools.groupby(runs, lambda run: run[0].number):
        parts, last = [], Feed()
        for sample, last in series:  # noqa: B007
            parts.append(sample.feed)
        yield decoder.as_one_run(parts) if recurrence.generates else parts[0]
        yield from [last] if has_branch and parts[1:] else []


def has_layers_for_later_tokens(graph: Graph) -> bool:
    branches = (scope for scope in graph.index.main.walk() if scope.attribute == "then_branch")
    return any(op_traits.layer_kind(node.op_type) == "matrix" for scope in branches for node in scope.nodes)


def _run_window(
    extractor: SubmodelExtractor,
    nodes: Sequence[Node],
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
        side = replace(extractor.side, graph=part.graph)
        runner = stack.enter_context(side.start([part.feed], 0)) if outputs else None
        for number in range(len(feeds)):
            values: dict[str, Any] = feeds[number]
            try:
                values |= runner.infer({name: values[name] for name in part.feed}, check_inputs=False) if runner else {}
            except BackendError as error:
                raise BackendError(f"the model fails on calibration feed {number}: {error}") from error
            for tensor, watchers in watched.items():
                value = np.asarray(stored[tensor] if tensor in stored else values[tensor.name], np.float32)
                if value.size and not np.isfinite([value.min(), value.max()]).all():
                    # A model may compute NaN in padded rows, and mask it later.
                    if not (is_finite := np.isfinite(value)).any() or tensor.is_fed:
                        raise InputError(f"on calibration feed {number}, {watchers[0].name!r} holds NaN or infinity.")
                    value = np.where(is_finite, value, np.float32(0))
                for watcher in watchers if value.size else ():
                    watcher.update(value)
            following.append({name: value for name, value in values.items() if name in needed})
    return following
