"""`Inputs`: the user's description of the feeds for a check."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

from onnxchain.arguments import as_dataclass, as_list
from onnxchain.errors import InputError
from onnxchain.loaders.base import FilePath
from onnxchain.loaders.graph import Graph
from onnxchain.name_patterns import matching
from onnxchain.runners.inputs.feeds import input_names
from onnxchain.runners.inputs.real.audio import Audio
from onnxchain.runners.inputs.real.images import Images
from onnxchain.runners.inputs.real.source import FeedSource
from onnxchain.runners.inputs.real.text import Text
from onnxchain.runners.inputs.spool import Replayable
from onnxchain.runners.roles.role import Role

_MAX_FEEDS = 10_000
SOURCES: dict[str, type[FeedSource]] = {"text": Text, "images": Images, "audio": Audio}
"""The fields of `Inputs` that are a source of real feeds."""
HINTS = ("dims", "shapes", "ranges")
"""The fields of `Inputs` that name inputs or dimensions of a model."""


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
    Polygraphy's `.json` input files, or ONNX's `test_data_set_N` folders."""
    feeds: Iterable[Mapping[str, Any]] = field(default=(), metadata={"python_only": True})
    """Feeds from Python, used in place of generated ones. Any iterable will do, and is read as the check proceeds."""
    text: Text | None = None
    """Lines of text and a tokenizer, used in place of generated feeds."""
    images: Images | None = None
    """Image files, used in place of generated feeds."""
    audio: Audio | None = None
    """Audio files, used in place of generated feeds."""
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
    _roles: Mapping[str, Role] = field(default_factory=dict, repr=False, metadata={"python_only": True})
    _is_shared: bool = field(default=False, repr=False, metadata={"python_only": True})
    """Whether it serves several models, so that a hint for a name which one of them lacks is no mistake."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "files", tuple(as_list(self.files)))
        if not isinstance(self.feeds, Replayable):
            feeds = Replayable(self.feeds) if _is_lazy(self.feeds) else tuple(as_list(self.feeds))
            object.__setattr__(self, "feeds", feeds)
        for name, kind in SOURCES.items():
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
"""`Inputs` or a mapping of its fields, or feeds, `.npz` files or folders. An iterator is read lazily."""


def as_inputs(inputs: InputsLike) -> Inputs:
    """Convert feeds, feed files, a mapping as in YAML, or None to `Inputs`."""
    if inputs is None or isinstance(inputs, Inputs):
        return inputs or Inputs()
    if isinstance(inputs, Mapping) and inputs and all(itertools.starmap(_is_setting, inputs.items())):
        return Inputs(**inputs)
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


def _is_setting(key: str, value: object) -> bool:
    """Tell a field of `Inputs` from a model's input of the same name, such as `images`, whose value is an array."""
    if key in SOURCES:
        return isinstance(value, Mapping | FeedSource)
    return key in Inputs.__dataclass_fields__ and not hasattr(value, "__array__")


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
    return bool(inputs.files or feed_sources(inputs) or inputs.feeds)


def without_real_feeds(inputs: Inputs) -> Inputs:
    cleared: dict[str, Any] = dict.fromkeys([*SOURCES, "labels"])
    return replace(inputs, files=(), feeds=(), **cleared)


def feed_sources(inputs: Inputs) -> dict[str, FeedSource]:
    return {name: source for name in SOURCES if (source := getattr(inputs, name))}


def with_roles(inputs: Inputs, roles: Mapping[str, Role]) -> Inputs:
    """Return the inputs with the roles that the user has given for a check, which decide how feeds are made."""
    state = {name: str(role.form) for name, role in roles.items() if role.kind == "state"}
    return replace(inputs, _roles=roles, state={**inputs.state, **state}) if roles else inputs


def given_roles(inputs: Inputs) -> Mapping[str, Role]:
    return inputs._roles  # noqa: SLF001


def shared(inputs: Inputs) -> Inputs:
    """Return the inputs as they are handed down to steps, whose models may each lack some of the hinted names."""
    return replace(inputs, _is_shared=True)


def for_model(inputs: Inputs, graph: Graph) -> Inputs:
    """Drop the hints of shared inputs that are meant for other models."""
    own = input_names(graph)
    foreign = {name for key in HINTS for name in getattr(inputs, key) if not matching(name, own)}
    return without_hints(inputs, foreign) if inputs._is_shared else inputs  # noqa: SLF001


def without_hints(inputs: Inputs, names: Container[str]) -> Inputs:
    kept: dict[str, Any] = {
        key: {n: hint for n, hint in getattr(inputs, key).items() if n not in names} for key in HINTS
    }
    return replace(inputs, **kept)
