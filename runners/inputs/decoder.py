"""Decoders: models that take a key/value cache as `past*` inputs and return it, extended, as `present*` outputs."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxchain.loaders.graph import dtypes
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.tensor_metadata import TensorMetadata
from onnxchain.runners.inputs.feeds import Feed, is_fixed
from onnxchain.runners.inputs.roles import POSITION_NAME

_CACHE_WORDS = re.compile(r"^(past|present)s?([._]?key_?values?)?", re.IGNORECASE)
_ENCODER_NAME = re.compile(r"encoder|cross", re.IGNORECASE)
_LENGTH_NAME = re.compile(r"past|seq|len", re.IGNORECASE)
_SWITCH = "use_cache_branch"
_COUNTERS = {
    "past_sequence_length": lambda past, new: past,
    "past_seq_len": lambda past, new: past,
    "total_sequence_length": lambda past, new: past + new,
    "total_seq_len": lambda past, new: past + new,
    "seqlens_k": lambda past, new: past + new - 1,
}
"""Integer inputs that state a length, with their value for the numbers of past and of new tokens."""


@dataclass(frozen=True)
class Decoder:
    """The inputs of a decoder by their purpose, and how each changes from one run to the next."""

    inputs: TensorMetadata
    cache: Mapping[str, str]
    """Each cache input, with the output that is fed back to it."""
    length_axes: Mapping[str, int]
    """The axis along which each cache input grows."""
    tokens: str
    """The input with the new token ids, or with their embeddings."""
    masks: Sequence[str]
    positions: Sequence[str]

    @property
    def is_merged(self) -> bool:
        """Whether the model has one branch for the prompt and one for later tokens."""
        return _SWITCH in self.inputs

    @property
    def growing_axes(self) -> dict[str, int]:
        """The length axes of the decoder's own cache. The part for an encoder's states is as long as those are."""
        return {name: axis for name, axis in self.length_axes.items() if not _ENCODER_NAME.search(name)}

    def derives(self, name: str) -> bool:
        """Return whether an input's values follow from the numbers of past and new tokens."""
        return name in (*self.positions, _SWITCH, *_COUNTERS)

    def can_continue(self, inputs: TensorMetadata) -> bool:
        """Return whether a model with these inputs takes single tokens and a growing cache."""
        growing = [*self.length_axes.items(), *((name, -1) for name in self.masks if name in inputs)]
        if any(name not in inputs for name in (*self.cache, self.tokens)):
            return False
        length = _size(inputs, self.tokens, 1)
        return not any(is_fixed(_size(inputs, *axis)) for axis in growing) and (length == 1 or not is_fixed(length))

    def past_length(self, shapes: Mapping[str, Sequence[int]]) -> int:
        """Return the number of tokens in the cache of a feed with these shapes."""
        return next((shapes[name][axis] for name, axis in self.growing_axes.items() if name in shapes), 0)

    def complete(self, feed: Feed, past: int | None = None) -> Feed:
        """Add what a feed lacks: an empty cache, a mask of ones, positions that count up, and the branch switch.

        `past` is the number of earlier tokens. By default it is read from the feed's cache.
        """
        if np.ndim(feed.get(self.tokens)) < 2:  # type: ignore[arg-type]
            return feed
        batch, new = np.shape(feed[self.tokens])[:2]
        if past is None:
            past = self.past_length({n: v.shape for n, v in feed.items() if np.ndim(v) > self.length_axes.get(n, 99)})
        added: Feed = {}
        for name, (dtype, declared) in self.inputs.items():
            if name in feed or dtype is None:
                continue
            shape = [size if is_fixed(size) else batch for size in declared or ()]
            if name in self.cache:
                shape[self.length_axes[name]] = 0
                added[name] = np.zeros(shape, dtype)
            elif name in self.masks and len(shape) == 2:
                added[name] = np.ones((batch, past + new), dtype)
            elif name in self.positions:
                added[name] = np.broadcast_to(np.arange(past, past + new), (*shape[:-1], new)).astype(dtype)
            elif name in (_SWITCH, *_COUNTERS):
                added[name] = np.full(shape, past > 0 if name == _SWITCH else _COUNTERS[name](past, new), dtype)
        return feed | added

    def next_feed(self, feed: Feed, past: int, chosen: Array | None) -> Feed:
        """Return the feed, without the cache, for one more token after `feed`. The cache then holds `past` tokens.

        `chosen` has the token id for each row of the batch. Without it, the last token is given again.
        """
        tokens = feed[self.tokens]
        following = {name: value for name, value in feed.items() if name not in (*self.cache, _SWITCH, *_COUNTERS)}
        for name, value in following.items():
            if name in self.positions:
                following[name] = value[..., -1:] + value.dtype.type(1)
            elif name in self.masks:
                row = value[..., -1:, :] if value.ndim > 2 else value
                following[name] = np.concatenate([row, row[..., -1:] if row.ndim > 2 else np.ones_like(row[:, :1])], -1)
            elif name == self.tokens or self._runs_along_tokens(name):
                following[name] = value[:, -1:].copy()
        if chosen is not None and tokens.ndim == 2:
            following[self.tokens] = chosen.reshape(-1, 1).astype(tokens.dtype)
        return {name: value for name, value in self.complete(following, past).items() if name not in self.cache}

    def last_scores(self, feed: Feed, logits: Any) -> Array | None:
        """Return the scores that follow each row's last unpadded token, or None if `logits` has another shape."""
        tokens = feed[self.tokens]
        if not isinstance(logits, np.ndarray) or logits.ndim not in (2, 3) or len(logits) != len(tokens):
            return None
        if logits.ndim == 2:
            return logits
        last = np.full(len(logits), -1)
        for mask in (feed[name] for name in self.masks if feed[name].ndim == 2):
            last = -1 - np.argmax(mask[:, ::-1][:, : logits.shape[1]] != 0, axis=1)
        return np.asarray(logits[np.arange(len(logits)), last])

    def _runs_along_tokens(self, name: str) -> bool:
        length = _size(self.inputs, self.tokens, 1)
        return name in self.inputs and isinstance(length, str) and _size(self.inputs, name, 1) == length


def find_decoder(inputs: TensorMetadata, outputs: Sequence[str]) -> Decoder | None:
    """Recognize a decoder by the names and shapes of its inputs and the names of its outputs."""
    past = [name for name, spec in inputs.items() if name.lower().startswith("past") and len(spec.shape or ()) > 1]
    present = {_slot(name): name for name in outputs if name.lower().startswith("present")}
    cache = {name: present[_slot(name)] for name in past if _slot(name) in present}
    if not cache and len(past) == len(present):
        cache = dict(zip(past, present.values(), strict=True))
    others = {name: spec for name, spec in inputs.items() if name not in past and spec.dtype is not None}
    own = [name for name in others if not _ENCODER_NAME.search(name)]
    masks = [name for name in own if "mask" in name.lower() and len(others[name].shape or ()) > 1]
    positions = [name for name in own if POSITION_NAME.search(name) and others[name].shape]
    data = [name for name in own if name not in masks + positions and len(others[name].shape or ()) > 1]
    data.sort(key=lambda name: (not name.endswith("input_ids"), not dtypes.is_integer(others[name].dtype)))
    if not (cache and data):
        return None
    axes = {name: _length_axis(inputs[name].shape or (), _size(inputs, data[0], 0)) for name in cache}
    if any(axis is None for axis in axes.values()):
        return None  # a cache of a fixed size is written in place, in a way that the names do not tell
    return Decoder(inputs, cache, {name: axis or 0 for name, axis in axes.items()}, data[0], masks, positions)


def _slot(name: str) -> str:
    """Return what a cache input and its output have in common: `0key` for `past_key_values.0.key`."""
    return re.sub(r"[\W_]", "", _CACHE_WORDS.sub("", name)).lower()


def _length_axis(shape: Sequence[int | str | None], batch: int | str | None) -> int | None:
    dynamic = [axis for axis, size in enumerate(shape) if not is_fixed(size)]
    named = [axis for axis in dynamic if _LENGTH_NAME.search(str(shape[axis]))]
    return max(named or (dynamic if is_fixed(batch) else dynamic[1:]), default=None)


def _size(inputs: TensorMetadata, name: str, axis: int) -> int | str | None:
    shape = inputs[name].shape or ()
    return shape[axis] if -len(shape) <= axis < len(shape) else None
