"""`Inputs`: the user's description of the feeds for a check."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from onnxchain.arguments import as_dataclass, as_list
from onnxchain.errors import InputError
from onnxchain.loaders.base import FilePath
from onnxchain.runners.inputs.spool import Replayable

_MAX_FEEDS = 10_000


@dataclass(frozen=True)
class Text:
    """Feeds made from a text file, with one sample on each line. This needs the extra `text`."""

    file: FilePath
    """A file in UTF-8. Blank lines are skipped."""
    tokenizer: FilePath
    """A `tokenizer.json`, as a path or as `hf://owner/repo/tokenizer.json`."""
    max_length: int | None = None
    """The most tokens of a line to use. The default is the tokenizer's own limit, or else 512, or less if the model
    takes fewer."""

    def __post_init__(self) -> None:
        if self.max_length is not None and self.max_length < 1:
            raise InputError(f"max_length must be at least 1, not {self.max_length}.")


@dataclass(frozen=True)
class Images:
    """Feeds made from image files. This needs the extra `images`."""

    files: Sequence[FilePath] | FilePath
    """Image files, folders or glob patterns."""
    size: int | Sequence[int] | None = None
    """The side of a square, or a height and a width, to resize to. The default is the model's size, or else 224."""
    mean: float | Sequence[float] = 0.0
    """A float input gets `(pixel / 255 - mean) / std`. Give one number, or one for each channel."""
    std: float | Sequence[float] = 1.0
    """The divisor that goes with `mean`."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "files", tuple(as_list(self.files)))
        if not self.files:
            raise InputError("images needs at least one file or folder.")
        if self.size is not None and not (0 < len(as_list(self.size)) <= 2 and min(as_list(self.size)) > 0):
            raise InputError(f"the size of images is a side, or a height and a width, above 0, not {self.size}.")
        if not min(as_list(self.std), default=0) > 0:
            raise InputError(f"the std of images must be above 0, not {self.std}.")


@dataclass(frozen=True, kw_only=True)
class Inputs:
    """The feeds for a check, or hints for generating them. By default, everything is derived from the graph."""

    seed: int = 0
    """The seed of generated values and of random ops."""
    count: int | None = None
    """How many feeds to generate, and at least one for each combination of `dims`. By default there are 3, and further
    ones for the edge sizes, branches and thresholds that the graph has."""
    dims: Mapping[str, int | Sequence[int]] = field(default_factory=dict)
    """The size or sizes of named dynamic dimensions."""
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """The full shape of an input, by input name or pattern."""
    ranges: Mapping[str, tuple[int | float, int | float]] = field(default_factory=dict)
    """The lowest and the highest value of an input, by input name or pattern."""
    files: Sequence[FilePath] | FilePath = ()
    """Feed files, folders of them or glob patterns, used in place of generated feeds: `.npz` files with one feed each,
    or Polygraphy's `.json` input files."""
    feeds: Iterable[Mapping[str, Any]] = field(default=(), metadata={"python_only": True})
    """Feeds from Python, used in place of generated ones. Any iterable will do, and is read as the check proceeds."""
    text: Text | None = None
    """Lines of text and a tokenizer, used in place of generated feeds."""
    images: Images | None = None
    """Image files, used in place of generated feeds."""
    labels: str | None = None
    """The key of the array in each feed that holds the true classes. It is not given to the model."""
    state: Mapping[str, str] = field(default_factory=dict)
    """For a streaming model, each state input with the output that is fed back to it. Each side keeps its own state."""
    iterations: int | None = None
    """With `state`, the number of runs for each feed. The default is 10 for generated feeds. For real ones it is 1, and
    a feed that lacks the state continues from the feed before it."""
    generate: int | None = None
    """For a decoder, the number of tokens to generate after each prompt. The check then reports the first token on
    which the sides differ. With 0, the cache is compared by its values."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "files", tuple(as_list(self.files)))
        if not isinstance(self.feeds, Replayable):
            object.__setattr__(
                self, "feeds", Replayable(self.feeds) if _is_lazy(self.feeds) else tuple(as_list(self.feeds))
            )
        for name, kind in ("text", Text), ("images", Images):
            object.__setattr__(self, name, as_dataclass(kind, getattr(self, name), name))
        for item in file_patterns(self):
            if not isinstance(item, str | os.PathLike):
                raise not_a_feed(item)
        if self.labels is not None and not (self.files or self.feeds):
            raise InputError(f"labels names the array {self.labels!r} in each feed, so it needs feed files.")
        if self.iterations is not None and not self.state:
            raise InputError("iterations needs a state to feed back, such as {h: h_out}. For a decoder, use generate.")
        if self.generate and self.state:
            raise InputError("give either generate, for a decoder's cache, or state, but not both.")
        for name, least in ("iterations", 1), ("generate", 0):
            if (number := getattr(self, name)) is not None and number < least:
                raise InputError(f"{name} must be at least {least}, not {number}.")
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


InputsLike: TypeAlias = (
    Inputs | FilePath | Mapping[str, Any] | Sequence[Mapping[str, Any] | FilePath] | Iterator[Mapping[str, Any]] | None
)
"""`Inputs`, or one or more feeds, `.npz` files or folders. An iterator is read as the check proceeds."""


def as_inputs(inputs: InputsLike) -> Inputs:
    """Convert feeds, feed files or None to `Inputs`."""
    if inputs is None or isinstance(inputs, Inputs):
        return inputs or Inputs()
    if _is_lazy(inputs):
        converted = Inputs(feeds=inputs)  # type: ignore[arg-type]
    else:
        items = as_list(inputs)
        converted = Inputs(
            feeds=[item for item in items if isinstance(item, Mapping)],
            files=[item for item in items if not isinstance(item, Mapping)],
        )
    if not has_real_feeds(converted):
        raise InputError("the list of feeds is empty. Give None to have them generated.")
    return converted


def not_a_feed(item: object) -> InputError:
    return InputError(f"a feed is a mapping from input names to arrays, or a file, not {type(item).__name__}.")


def _is_lazy(feeds: object) -> bool:
    return isinstance(feeds, Iterable) and not isinstance(feeds, list | tuple | str | Mapping)


def dim_choices(inputs: Inputs) -> dict[str, list[int]]:
    """Return `inputs.dims` with a list of sizes for every dimension."""
    return {name: as_list(sizes) for name, sizes in inputs.dims.items()}


def file_patterns(inputs: Inputs) -> list[FilePath]:
    """Return `inputs.files` as a list, with glob patterns not yet expanded."""
    return as_list(inputs.files)


def has_real_feeds(inputs: Inputs) -> bool:
    """Return whether the user supplies the feeds, so that none are generated."""
    return bool(inputs.files or inputs.text or inputs.images or inputs.feeds)
