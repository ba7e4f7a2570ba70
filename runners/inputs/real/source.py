"""The interface of a source of real feeds."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from onnxchain.loaders.graph import Graph
from onnxchain.runners.inputs.feeds import Feed
from onnxchain.runners.roles.role import Role


@dataclass(frozen=True)
class FeedLog:
    """What a source has to tell the user about the feeds that it made."""

    warnings: dict[str, str] = field(default_factory=dict)
    """By topic, so that a later count replaces an earlier one."""
    roles: dict[str, Role] = field(default_factory=dict)
    """The roles that it has taken some inputs to have."""


@dataclass(frozen=True)
class FeedContext:
    """The model that feeds are made for."""

    graph: Graph
    roles: Mapping[str, Role]
    """Those that the user has given."""
    spare: int
    """How many further tokens the model must have room for."""
    log: FeedLog


class FeedSource:
    """Turns a user's files into feeds. A subclass is a frozen dataclass, and a field of `Inputs`.

    If several sources are given, as text and images for CLIP, each feed takes its inputs from all of them.
    """

    def require_files(self) -> None:
        """Raise `InputError` if a file is missing, so that a config fails before any work is done."""
        raise NotImplementedError

    def feeds(self, context: FeedContext) -> Iterator[tuple[str, Feed]]:
        """Yield the feeds for a model, each after the words that name it."""
        raise NotImplementedError


def full_batches(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    """Group samples for a model with a fixed batch size. The last group is filled up by repeating its samples."""
    iterator = iter(items)
    while batch := list(itertools.islice(iterator, size)):
        yield (batch * size)[:size]
