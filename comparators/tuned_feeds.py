"""Remembering the feeds that a step has fitted a model to, since a check on the same feeds flatters it."""

from __future__ import annotations

import hashlib
from collections.abc import Container, Iterable
from dataclasses import replace

import numpy as np

from onnxchain.loaders.graph import Graph
from onnxchain.runners.inputs.feeds import Feed


def feed_digest(feed: Feed, state: Container[str]) -> str:
    """Return a hash of a feed's values, without its state."""
    digest = hashlib.sha256()
    for name, value in sorted(feed.items()):
        if name not in state and isinstance(value, np.ndarray) and value.size:
            digest.update(repr(value.tolist()).encode() if value.dtype == object else value.tobytes())
    return digest.hexdigest()[:16]


def mark_as_tuned(graph: Graph, feeds: Iterable[Feed], state: Container[str]) -> None:
    digests = {feed_digest(feed, state) for feed in feeds}
    graph.origin = replace(graph.origin, tuned_on=graph.origin.tuned_on | digests)
