"""The feeds that a user supplies, from any source, as one lazy series."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sized
from pathlib import Path
from typing import Any

import numpy as np

from onnxchain.errors import InputError, did_you_mean
from onnxchain.loaders.frameworks.torch_values import is_tensor, to_array
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.tensor_metadata import TensorMetadata
from onnxchain.runners.inputs.feeds import Feed, accept_feed, model_inputs, optional_inputs
from onnxchain.runners.inputs.real.files import find_feed_files, read_feeds
from onnxchain.runners.inputs.real.source import FeedContext, FeedLog
from onnxchain.runners.inputs.recurrence.decoder import Decoder
from onnxchain.runners.inputs.spec import Inputs, feed_sources, file_patterns, given_roles, not_a_feed


def real_feeds(
    inputs: Inputs, graph: Graph, decoder: Decoder | None = None, spare: int = 0, log: FeedLog | None = None
) -> Iterator[Feed]:
    """Yield the feeds of `named_feeds` without their names."""
    return (feed for _, feed in named_feeds(inputs, graph, decoder, spare, log or FeedLog()))


def named_feeds(
    inputs: Inputs, graph: Graph, decoder: Decoder | None, spare: int, log: FeedLog
) -> Iterator[tuple[str, Feed]]:
    """Yield the user's feeds one by one, each validated against the model. The labels, if any, stay in the feed.

    A `decoder` adds the inputs that a feed lacks. Text leaves `spare` positions free for the tokens that follow it.
    """
    required, optional = model_inputs(graph), model_inputs(graph, with_default=True)
    absent = dict.fromkeys(optional_inputs(graph))
    optional.update({name: required.pop(name) for name in inputs.state if name in required})
    for label, given in _labelled_feeds(inputs, FeedContext(graph, given_roles(inputs), spare, log)):
        feed, labels = absent | dict(given), {}
        if inputs.labels is not None:
            if inputs.labels not in feed:
                raise InputError(f"{label} has no labels {inputs.labels!r}.{did_you_mean(inputs.labels, feed)}")
            labels[inputs.labels] = np.asarray(feed.pop(inputs.labels))
        if not (required or optional or graph.index.main.outputs):  # a runner that does not describe its inputs
            yield label, feed | labels
            continue
        feed = accept_feed(feed, TensorMetadata() if decoder else required, TensorMetadata(required | optional), label)
        yield label, (accept_feed(decoder.complete(feed), required, optional, label) if decoder else feed) | labels


def count_real_feeds(inputs: Inputs) -> int | None:
    """Return the number of the user's feeds, if it is known without reading them."""
    files = find_feed_files(file_patterns(inputs))
    if feed_sources(inputs) or not isinstance(inputs.feeds, Sized) or any(f.suffix == ".json" for f in files):
        return None
    return len(inputs.feeds) + len(files)


def _labelled_feeds(inputs: Inputs, context: FeedContext) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yield each feed with the words that name it in a message."""

    def from_files(patterns: list[Any]) -> Iterator[tuple[str, Feed]]:
        names = list(model_inputs(context.graph))
        return ((str(path), feed) for path in find_feed_files(patterns) for feed in read_feeds(path, names))

    item: object
    for number, item in enumerate(inputs.feeds):
        if isinstance(item, str | os.PathLike):
            yield from from_files([Path(item)])
        elif isinstance(item, Mapping):
            yield f"feed {number}", {name: to_array(v) if is_tensor(v) else v for name, v in item.items()}
        else:
            raise not_a_feed(item)
    yield from from_files(file_patterns(inputs))
    for parts in zip(*(source.feeds(context) for source in feed_sources(inputs).values()), strict=False):
        yield " with ".join(label for label, _ in parts), {name: v for _, feed in parts for name, v in feed.items()}
