"""Running an encoder and a decoder as the two models that they are saved as."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from onnxchain.loaders.cache_names import CACHE_SWITCH
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.passes import split_parts
from onnxchain.runners.base import Backend, needs_no_copies
from onnxchain.runners.inputs.feeds import Feed, all_inputs
from onnxchain.runners.isolation.isolated import make_runner
from onnxchain.runners.model_runner import ModelRunner


class PartsRunner(ModelRunner):
    """Runs the encoder only when its inputs change."""

    def __init__(self, graph: Graph, backend: Backend) -> None:
        super().__init__(graph, None, "parts")
        self._backend = backend

    def load_impl(self, graph: Graph) -> None:
        parts = split_parts(graph)
        self._links, self._outputs = parts.links, [tensor.name for tensor in graph.index.main.outputs]
        self._names = [list(all_inputs(part)) for part in (parts.encoder, parts.decoder)]
        self._source, self._encoded = Feed(), Feed()
        with ExitStack() as stack:
            runners = (make_runner(self._backend, part, []) for part in (parts.encoder, parts.decoder))
            self._encoder, self._decoder = map(stack.enter_context, runners)
            self._stack = stack.pop_all()

    def deactivate_impl(self) -> None:
        self._stack.close()

    @needs_no_copies
    def infer_impl(self, feed_dict: Feed) -> dict[str, Any]:
        source, seconds = _part_of(feed_dict, self._names[0]), 0.0
        # The first run of a series always encodes, so that it is timed as it is deployed.
        if not (np.any(feed_dict.get(CACHE_SWITCH, True)) and is_same(source, self._source)):
            self._encoded = self._encoder.infer(source, check_inputs=False)
            self._source, seconds = {n: np.array(v) for n, v in source.items()}, self._encoder.inference_time or 0
        linked = {target: (source | self._encoded)[name] for target, name in self._links.items()}
        outputs = self._encoded | self._decoder.infer(_part_of(feed_dict | linked, self._names[1]), check_inputs=False)
        self.inference_time = seconds + (self._decoder.inference_time or 0)
        return {name: outputs[name] for name in self._outputs}

    def library_version(self) -> str | None:
        return self._decoder.library_version()

    def placement_warnings(self) -> list[str]:
        return [*self._encoder.placement_warnings(), *self._decoder.placement_warnings()]


def is_same(first: Feed, second: Feed) -> bool:
    return first.keys() == second.keys() and all(np.array_equal(value, second[name]) for name, value in first.items())


def _part_of(feed: Feed, names: Sequence[str]) -> Feed:
    return {name: feed[name] for name in names if name in feed}
