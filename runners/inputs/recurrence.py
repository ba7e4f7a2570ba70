"""Models that run several times in a row and get some of their outputs back: decoders and streaming models."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxchain.errors import InputError, did_you_mean
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.tensor_metadata import TensorMetadata, TensorSpec
from onnxchain.runners.inputs.decoder import Decoder, find_decoder
from onnxchain.runners.inputs.feeds import (
    Feed,
    adapt_to,
    all_inputs,
    feed_shapes,
    is_fixed,
    model_inputs,
    spanning_feeds,
)
from onnxchain.runners.inputs.spec import Inputs, has_real_feeds

_DEFAULT_TOKENS, _DEFAULT_ITERATIONS = 3, 10


@dataclass(frozen=True)
class Recurrence:
    """Which outputs are fed back, and for how many runs."""

    state: Mapping[str, str] = field(default_factory=dict)
    """Each input that is fed back, with the output that it takes its value from."""
    further_runs: int = 0
    """The number of runs that follow the first on each feed."""
    decoder: Decoder | None = None

    def spanning_feeds(self, feeds: Iterable[Feed], inputs: Mapping[str, TensorSpec]) -> list[Feed]:
        """Return a few feeds that span the shapes of all runs on `feeds`, for a backend that needs them in advance."""
        whole = (adapt_to(feed | initial_state(self.state, feed, inputs), inputs) for feed in feeds)
        return spanning_feeds(run for feed in whole for run in (feed, *self._following_shapes(feed)))

    def _following_shapes(self, feed: Feed) -> Iterator[Feed]:
        """Yield feeds with the shapes of a decoder's second and last run."""
        if self.decoder is None or not self.further_runs:
            return
        past = self.decoder.past_length(feed_shapes(feed)) + feed[self.decoder.tokens].shape[1]
        following = feed
        for run in range(self.further_runs):
            following = self.decoder.next_feed(following, past + run, None)
            if run in (0, self.further_runs - 1):
                cache = {
                    name: _resized(feed[name], axis, past + run) for name, axis in self.decoder.growing_axes.items()
                }
                yield {name: feed[name] for name in self.decoder.cache} | following | cache


def find_recurrence(graph: Graph, inputs: Inputs, other: TensorMetadata | None = None) -> Recurrence:
    """Return the recurrence that `inputs` asks for, or that of the model's cache.

    `other` has the inputs of a second model that has to follow. A decoder is run only once if that model cannot.
    """
    outputs = [tensor.name for tensor in graph.index.main.outputs]
    if inputs.state:
        for name, source in inputs.state.items():
            if name not in (known := all_inputs(graph)):
                raise InputError(f"the state {name!r} is not an input of the model.{did_you_mean(name, known)}")
            if outputs and source not in outputs:
                raise InputError(f"the state's source {source!r} is not an output.{did_you_mean(source, outputs)}")
        return Recurrence(
            inputs.state, (inputs.iterations or (1 if has_real_feeds(inputs) else _DEFAULT_ITERATIONS)) - 1
        )
    decoder = find_decoder(model_inputs(graph), outputs)
    if decoder is None or not all(map(decoder.can_continue, [decoder.inputs, *([] if other is None else [other])])):
        if inputs.generate:
            raise InputError(
                "generate needs a decoder on both sides: a model whose `past*` inputs can grow, and which returns them "
                "as `present*` outputs. For other names, use state and iterations."
            )
        return Recurrence(decoder=decoder)
    runs = _DEFAULT_TOKENS if inputs.generate is None else inputs.generate
    return Recurrence(decoder.cache if runs else {}, runs, decoder)


def carried_state(state: Mapping[str, str], feed: Feed, outputs: Mapping[str, Any]) -> Feed:
    """Return the state inputs for the run that follows a run with this feed and these outputs."""
    carried = {name: outputs[source] for name, source in state.items() if source in outputs}
    # After the first run, a merged decoder returns empty placeholders for the part of its cache that never changes.
    return carried | {name: feed[name] for name, value in carried.items() if name in feed and not np.size(value)}


def initial_state(names: Mapping[str, str], feed: Feed, inputs: Mapping[str, TensorSpec]) -> Feed:
    """Return zeros for the state inputs that a real feed lacks. A dynamic size is that of its name in the feed."""
    shapes = feed_shapes(feed)
    sizes = {
        dim: n
        for name in shapes
        if name in inputs
        for dim, n in zip(inputs[name].shape or (), shapes[name], strict=False)
    }
    batch = next((shape[0] for shape in shapes.values() if len(shape) > 1), 1)
    return {
        name: np.zeros([dim if is_fixed(dim) else (dim and sizes.get(dim)) or batch for dim in shape or ()], dtype)
        for name, (dtype, shape) in inputs.items()
        if name in names and name not in feed
    }


def _resized(array: Any, axis: int, size: int) -> Any:
    return np.zeros([size if i == axis else n for i, n in enumerate(array.shape)], array.dtype)
