"""`Inputs`: the user's description of the feeds for a check."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from onnxchain.arguments import as_list
from onnxchain.errors import InputError
from onnxchain.loaders.base import FilePath
from onnxchain.loaders.graph import Graph
from onnxchain.runners.inputs.feeds import Feed, accept_feed, find_feed_files, read_feeds

_MAX_FEEDS = 10_000


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """The feeds for a check, or hints for generating them. By default, everything is derived from the graph."""

    seed: int = 0
    """The seed of generated values and of random ops."""
    count: int | None = None
    """How many feeds to generate. The default is 3, or up to 8 for a model with inputs that select a branch. There is
    at least one feed for each combination of `dims`."""
    dims: Mapping[str, int | Sequence[int]] = field(default_factory=dict)
    """The size or sizes of named dynamic dimensions."""
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """The full shape of an input, by input name."""
    ranges: Mapping[str, tuple[int | float, int | float]] = field(default_factory=dict)
    """The lowest and the highest value of an input, by input name."""
    files: Sequence[FilePath] | FilePath = ()
    """Paths or glob patterns of feed files, used in place of generated feeds: `.npz` files with one feed each, or
    Polygraphy's `.json` input files."""
    feeds: Sequence[Mapping[str, Any]] = field(default=(), metadata={"python_only": True})
    """Feeds in memory, used in place of generated ones."""

    def __post_init__(self) -> None:
        for name in ("files", "feeds"):  # a generator could be iterated only once
            object.__setattr__(self, name, tuple(as_list(getattr(self, name))))
        if invalid := [item for item in file_patterns(self) if not isinstance(item, str | os.PathLike)]:
            raise InputError(
                f"a feed is a mapping from input names to arrays, or a file, not {type(invalid[0]).__name__}."
            )
        if self.seed < 0:
            raise InputError(f"seed must not be negative, but is {self.seed}.")
        if self.count is not None and not 0 < self.count <= _MAX_FEEDS:
            raise InputError(f"count must be between 1 and {_MAX_FEEDS}, not {self.count}.")
        for name, sizes in dim_choices(self).items():
            if not sizes or min(sizes) < 0:
                raise InputError(f"dimension {name!r} needs one size or more, none negative, not {sizes}.")
        for name, shape in self.shapes.items():
            if min(shape, default=0) < 0:
                raise InputError(f"the shape of {name!r} needs a size for every axis, not {list(shape)}.")
        for name, (low, high) in self.ranges.items():
            if not 0 <= float(high) - float(low) < math.inf:
                raise InputError(f"the range of {name!r} must go from low to high, not from {low} to {high}.")


InputsLike: TypeAlias = Inputs | FilePath | Mapping[str, Any] | Sequence[Mapping[str, Any] | FilePath] | None
"""`Inputs`, or one or more feeds or `.npz` files."""


def as_inputs(inputs: InputsLike) -> Inputs:
    """Convert feeds, feed files or None to `Inputs`."""
    if inputs is None or isinstance(inputs, Inputs):
        return inputs or Inputs()
    items = as_list(inputs)
    if not items:
        raise InputError("the list of feeds is empty. Give None to have them generated.")
    return Inputs(
        feeds=[item for item in items if isinstance(item, Mapping)],
        files=[item for item in items if not isinstance(item, Mapping)],
    )


def dim_choices(inputs: Inputs) -> dict[str, list[int]]:
    """Return `inputs.dims` with a list of sizes for every dimension."""
    return {name: as_list(sizes) for name, sizes in inputs.dims.items()}


def file_patterns(inputs: Inputs) -> list[FilePath]:
    """Return `inputs.files` as a list, with glob patterns not yet expanded."""
    return as_list(inputs.files)


def given_feeds(inputs: Inputs, graph: Graph) -> list[Feed]:
    """Return the user's feeds, validated against the model. The list is empty if feeds are to be generated."""
    feeds = [accept_feed(feed, graph, f"feed {number}") for number, feed in enumerate(inputs.feeds)]
    paths = find_feed_files(file_patterns(inputs))
    return feeds + [accept_feed(feed, graph, str(path)) for path in paths for feed in read_feeds(path)]
