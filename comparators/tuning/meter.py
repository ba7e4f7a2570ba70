"""Measuring the variants of a model on their target."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from onnxchain._lazy import is_built_in
from onnxchain.comparators.latency import Workload, measure_latency, measure_seconds
from onnxchain.comparators.reference.baseline import Baseline
from onnxchain.errors import BackendError, StepError
from onnxchain.loaders.graph import Graph, graph_size
from onnxchain.notes import WarningNote
from onnxchain.runners.base import Backend
from onnxchain.runners.inputs.feeds import feed_shapes
from onnxchain.runners.kernels import Kernel
from onnxchain.runners.onnxrt import OnnxrtBackend
from onnxchain.runners.saturation import cpu_saturates
from onnxchain.runners.side import ModelSide

_FEEDS_SEEN, _SHAPES, _TOKENS = 16, 3, 24
LEAST_GAIN = 0.95
"""A form has to cost at most this share of its rival. A smaller gain may be noise in the timing."""


@dataclass(frozen=True)
class Measured:
    graph: Graph
    bytes: int
    seconds: float | None
    """The mean time of a run on the target, if that runs here. It is infinite if the model fails there."""


class Meter:
    """Times and weighs variants, at the sizes of some feeds."""

    def __init__(self, original: ModelSide, target: Backend, baseline: Baseline) -> None:
        self.original, self._target, self._baseline = original, target, baseline
        self.name, self._feed = target.target().name, baseline.head[0].feed
        self.can_run = target.target().device == "cpu"
        if not self.can_run:
            with suppress(BackendError), replace(original, backend=target).start([self._feed], 0):
                self.can_run = True
        self.backend = target if self.can_run else original.backend
        """The backend on which variants run."""
        if not self.can_run and isinstance(self.backend, OnnxrtBackend):  # whatever this CPU is, it stands in
            self.backend = replace(self.backend, vnni=True)
        self._timed = self.backend if getattr(self.backend, "threads", None) else self.backend.on_one_thread()
        is_own_work = self._timed.target().device == "cpu" and is_built_in(type(self._timed))
        self._by_cpu_time = is_own_work and not self._timed.is_isolated
        self._workload = _workload(original, baseline)

    def measure(self, graph: Graph, rival: Measured | None = None) -> Measured:
        """Measure a variant in turns with a `rival`, since a machine's speed drifts."""
        size, runs = graph_size(graph).bytes, (ModelSide("the model", graph, self._timed), self._workload)
        if not self.can_run:
            return Measured(graph, size, None)
        try:
            if not (rival and rival.seconds and math.isfinite(rival.seconds)):
                return Measured(graph, size, measure_seconds(runs, self._by_cpu_time))
            other = ModelSide("the model", rival.graph, self._timed), self._workload
            latency = measure_latency(other, runs, LEAST_GAIN, 0, by_cpu_time=self._by_cpu_time, is_rough=True)
        except BackendError:
            return Measured(graph, size, math.inf)
        return Measured(graph, size, rival.seconds * latency.ratio)

    def confirm(self, graph: Graph, slowdown: float | None, for_speed: bool) -> Iterator[str]:
        """Yield notes on how a quantized model runs. Raise `StepError` if it is no gain."""
        if slowdown is None:
            self._target.check_build(graph, [self._feed])
            yield WarningNote(
                f"{self.name} builds the result, but cannot run here. It is untimed, and judged on the CPU"
            )
            return
        if kernels := self._profile(graph):
            count = sum(kernel.is_quantized for kernel in kernels)
            if not count and for_speed:
                raise StepError(f"{self.name} runs the quantized model in floats, so it cannot be faster here.")
            yield f"found that {self.name} runs {count} quantized kernels"
        if slowdown >= 1 and for_speed:
            raise StepError(
                f"the best model within the tolerance takes {slowdown:.2f} times as long as the original on "
                f"{self.name}.{self.lack_of_vnni()} Keep the original, allow a larger tolerance, or give goal: size."
            )
        yield self.speed_note(slowdown)

    def speed_note(self, slowdown: float) -> str:
        text = f"measured a speed-up of {1 / slowdown:.2f} on {self.name}"
        return text if slowdown <= 1 else WarningNote(text)

    def lack_of_vnni(self) -> str:
        lacks_vnni = self._target.target().device == "cpu" and cpu_saturates()
        return " This CPU lacks VNNI, without which int8 gains less." if lacks_vnni else ""

    def where_time_goes(self, graph: Graph) -> str:
        """Return a sentence on the ops that take the most time, or none if the target has no profiler."""
        seconds = Counter[str]()
        for kernel in (kernels := self._profile(graph)):
            seconds[kernel.op_type] += kernel.seconds  # type: ignore[assignment]
        if not (total := sum(seconds.values())):
            return ""
        shares = ", ".join(f"{op} {own / total:.0%}" for op, own in seconds.most_common(3))
        return f" Its {len(kernels):,} kernels take {total * 1000:.3g} ms: {shares}."

    def _profile(self, graph: Graph) -> list[Kernel]:
        return [] if type(self._timed).profile is Backend.profile else self._timed.profile(graph, [self._feed], 3)


def _workload(model: ModelSide, baseline: Baseline) -> Workload:
    """Return a few typical runs."""
    runs = ((sample, feed) for sample, feed in baseline.with_state() if not sample.is_probe)
    if not baseline.is_cache:
        by_shapes = {repr(feed_shapes(feed)): feed for _, feed in itertools.islice(runs, _FEEDS_SEEN)}
        return Workload(list(by_shapes.values())[:_SHAPES])
    # A decoder spends its time on single tokens. The time of an encoder before it counts too.
    decoder = model.following(baseline.state).decoder
    has_encoder = bool(decoder and decoder.has_encoder)
    samples = itertools.takewhile(lambda sample: not sample.number, (sample for sample, _ in runs))
    feeds = [sample.feed for sample in samples if sample.step <= _TOKENS]
    return Workload(feeds, baseline.state, counts_prompts=has_encoder)
