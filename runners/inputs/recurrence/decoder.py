"""Decoders: models that take a key/value cache as `past*` inputs and return it, extended, as `present*` outputs."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxchain.errors import InputError
from onnxchain.loaders.cache_names import CACHE_PREFIX, CACHE_SWITCH
from onnxchain.loaders.graph import dtypes
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.tensor_metadata import TensorMetadata
from onnxchain.runners.inputs.feeds import Feed, is_fixed
from onnxchain.runners.inputs.input_uses import POSITION_NAME
from onnxchain.runners.inputs.recurrence.token_rules import TokenRules
from onnxchain.runners.roles.role import Role

_ENCODER_NAME = re.compile(r"encoder|cross", re.IGNORECASE)
_LENGTH_NAME = re.compile(r"past|seq|len", re.IGNORECASE)
_COUNTERS = {
    "past_sequence_length": lambda past, new: past,
    "past_seq_len": lambda past, new: past,
    "total_sequence_length": lambda past, new: past + new,
    "total_seq_len": lambda past, new: past + new,
    "seqlens_k": lambda past, new: past + new - 1,
    "num_logits_to_keep": lambda past, new: new,
    "logits_to_keep": lambda past, new: new,
}
"""Integer inputs that state a length, with their value for the numbers of past and of new tokens."""


@dataclass(frozen=True)
class Decoder:
    """The inputs of a decoder by their purpose, and how each changes from one run to the next."""

    inputs: TensorMetadata
    cache: Mapping[str, str]
    """Each cache input, with the output that is fed back to it."""
    length_axes: Mapping[str, int]
    """The axis along which each cache input grows. A state that is fixed, or written in place, has none."""
    tokens: str
    """The input with the new token ids, or with their embeddings."""
    masks: Sequence[str]
    positions: Sequence[str]
    rules: TokenRules = field(default_factory=TokenRules)

    @property
    def has_encoder(self) -> bool:
        """Whether the tokens follow from something else, which an encoder reads or has read."""
        return self.tokens.startswith("decoder_") or any(map(_ENCODER_NAME.search, self.inputs))

    @property
    def is_merged(self) -> bool:
        """Whether the model has one branch for the prompt and one for later tokens."""
        return CACHE_SWITCH in self.inputs

    @property
    def growing_axes(self) -> dict[str, int]:
        """The length axes of the decoder's own cache. The part for an encoder's states is as long as those are."""
        return {name: axis for name, axis in self.length_axes.items() if not _ENCODER_NAME.search(name)}

    def derives(self, name: str) -> bool:
        """Return whether an input's values follow from the numbers of past and new tokens."""
        return name in (*self.positions, CACHE_SWITCH, *_COUNTERS) or bool(name in self.masks and self._room(name))

    def _room(self, mask: str) -> int:
        """Return the fixed length of the mask of a cache that is written in place, or else 0."""
        length = _size(self.inputs, mask, -1) if mask in self.inputs and not self.growing_axes else None
        return length if isinstance(length, int) and is_fixed(length) and len(self.inputs[mask].shape or ()) == 2 else 0

    def can_continue(self, inputs: TensorMetadata) -> bool:
        """Return whether a model with these inputs takes single tokens and a growing cache."""
        growing = [
            *self.length_axes.items(),
            *((name, -1) for name in self.masks if name in inputs and not self._room(name)),
        ]
        if any(name not in inputs for name in (*self.cache, self.tokens)):
            return False
        length = _size(inputs, self.tokens, 1)
        return not any(is_fixed(_size(inputs, *axis)) for axis in growing) and (length == 1 or not is_fixed(length))

    def past_length(self, shapes: Mapping[str, Sequence[int]]) -> int:
        """Return the number of tokens in the cache of a feed with these shapes."""
        return next((shapes[name][axis] for name, axis in self.growing_axes.items() if name in shapes), 0)

    def complete(self, feed: Feed, past: int | None = None, *, with_cache: bool = True) -> Feed:
        """Add what a feed lacks: an empty cache, a mask of ones, positions that count up, and the branch switch.

        `past` is the number of earlier tokens. By default it is read from the feed's cache.
        """
        source = [len(value) for name, value in feed.items() if name in self.inputs and np.ndim(value) > 1]
        if self.tokens not in feed and self.has_encoder and self.rules.start is not None and source:
            feed = feed | {self.tokens: np.full((source[0], 1), self.rules.start, self.inputs[self.tokens].dtype)}
        if np.ndim(feed.get(self.tokens)) < 2:  # type: ignore[arg-type]
            return feed
        batch, new = np.shape(feed[self.tokens])[:2]
        if past is None:
            past = self.past_length({n: v.shape for n, v in feed.items() if np.ndim(v) > self.length_axes.get(n, 99)})
        added: Feed = {}
        for name, (dtype, declared) in self.inputs.items():
            if name in feed or dtype is None or (name in self.cache and not with_cache):
                continue
            shape = [size if is_fixed(size) else batch for size in declared or ()]
            if name in self.cache:
                added[name] = np.zeros(self._first_shape(name, batch), dtype)
            elif name in self.masks and len(shape) == 2:
                added[name] = np.tile(np.arange(self._room(name) or past + new) < past + new, (batch, 1)).astype(dtype)
            elif name in self.positions:
                added[name] = np.broadcast_to(np.arange(past, past + new), (*shape[:-1], new)).astype(dtype)
            elif name in (CACHE_SWITCH, *_COUNTERS):
                added[name] = np.full(shape, past > 0 if name == CACHE_SWITCH else _COUNTERS[name](past, new), dtype)
        return feed | added

    def _first_shape(self, name: str, batch: int) -> list[int]:
        """Return the shape of a part of the cache before the first token."""
        if _ENCODER_NAME.search(name) and not self.is_merged:
            raise InputError(
                f"the feed lacks {name!r}, which holds what the encoder has read. Give it, or give the model's folder."
            )
        shape, length = list(self.inputs[name].shape or ()), self.length_axes.get(name)
        unknown = [axis for axis, size in enumerate(shape) if not is_fixed(size) and axis != length]
        if unknown[1:] and isinstance(size := shape[unknown[-1]], str):
            raise InputError(f"the size {size!r} of {name!r} is not known. Give it with dims, as in --dim {size}=64.")
        return [
            0 if axis == length else batch if axis in unknown else int(shape[axis] or 0) for axis in range(len(shape))
        ]

    def next_feed(self, feed: Feed, past: int, chosen: Array | None) -> Feed:
        """Return the feed, without the cache, for one more token after `feed`. The cache then holds `past` tokens.

        `chosen` has the token id for each row of the batch. Without it, the last token is given again.
        """
        tokens = feed[self.tokens]
        following = {name: value for name, value in feed.items() if name not in (*self.cache, CACHE_SWITCH, *_COUNTERS)}
        for name, value in following.items():
            if name in self.positions:
                following[name] = self._last_position(feed, value) + value.dtype.type(1)
            elif name in self.masks and self._room(name):
                following[name] = np.where(np.arange(value.shape[1]) == past, value.dtype.type(1), value)
            elif name in self.masks:
                row = value[..., -1:, :] if value.ndim > 2 else value
                following[name] = np.concatenate([row, row[..., -1:] if row.ndim > 2 else np.ones_like(row[:, :1])], -1)
            elif name == self.tokens or self._runs_along_tokens(name):
                following[name] = value[:, -1:].copy()
        if chosen is not None and tokens.ndim == 2:
            following[self.tokens] = chosen.reshape(-1, 1).astype(tokens.dtype)
        return self.complete(following, past, with_cache=False)

    def _last_position(self, feed: Feed, positions: Array) -> Array:
        """Return the position of each row's last token that is no padding."""
        if positions.ndim != 2 or len(positions) != len(feed[self.tokens]):
            return positions[..., -1:]
        return np.take_along_axis(positions, self._last_token(feed, positions.shape[1])[:, None], 1)

    def _last_token(self, feed: Feed, count: int) -> Array:
        """Return the index, from the end, of each row's last token among `count` that is no padding."""
        last = np.full(len(feed[self.tokens]), -1)
        for mask in (feed[name] for name in self.masks if feed[name].ndim == 2 and not self._room(name)):
            last = -1 - np.argmax(mask[:, ::-1][:, :count] != 0, axis=1)
        return last

    def next_chunk(self, feed: Feed, past: int, chosen: Array | None, count: int) -> Feed:
        """Return the feed for `count` more tokens at once. Those after the first repeat tokens of `feed`."""
        parts = [self.next_feed(feed, past, chosen)]
        for number in range(1, count):
            parts.append(self.next_feed(parts[-1], past + number, None))
            parts[-1][self.tokens] = np.roll(feed[self.tokens], number, 1)[:, :1]
        return self.as_one_run(parts, past)

    def as_one_run(self, feeds: Sequence[Feed], past: int | None = None) -> Feed:
        """Return the feed that has the tokens of several runs in a row, on the cache of the first."""
        along = {name: 1 for name in feeds[-1] if name == self.tokens or self._runs_along_tokens(name)}
        along |= dict.fromkeys(self.positions, -1)
        joined = {
            n: np.concatenate([feed[n] for feed in feeds], axis) for n, axis in along.items() if n not in self.masks
        }
        whole = feeds[0] | {name: feeds[-1][name] for name in self.masks} | joined
        return self.complete(
            {name: value for name, value in whole.items() if name not in _COUNTERS}, past, with_cache=False
        )

    def next_scores(self, feed: Feed, outputs: Mapping[str, Any]) -> Array | None:
        """Return the scores that follow each row's last unpadded token, or None if no output looks like logits."""
        others = [name for name in outputs if name not in self.cache.values()]
        names = [n for n in others if "logit" in n.lower()] or [n for n in others[:1] if "hidden" not in n.lower()]
        tokens, logits = feed[self.tokens], outputs[names[0]] if names else None
        if not isinstance(logits, np.ndarray) or logits.ndim not in (2, 3) or len(logits) != len(tokens):
            return None
        if logits.dtype.kind in "iub" or not logits.size:
            return None
        if logits.ndim == 2:
            return logits.astype(np.float32, copy=False)
        return np.asarray(logits[np.arange(len(logits)), self._last_token(feed, logits.shape[1])], np.float32)

    def _runs_along_tokens(self, name: str) -> bool:
        length = _size(self.inputs, self.tokens, 1)
        is_own = name in self.inputs and _is_of_decoder(name, self.tokens)
        return is_own and isinstance(length, str) and _size(self.inputs, name, 1) == length


def find_decoder(
    inputs: TensorMetadata, outputs: Sequence[str], roles: Mapping[str, Role] | None = None
) -> Decoder | None:
    """Recognize a decoder by the names and shapes of its inputs and the names of its outputs, and by given `roles`."""
    roles = {name: role for name, role in (roles or {}).items() if name in inputs}
    kinds = {name: role.kind for name, role in roles.items()}
    past = [name for name, spec in inputs.items() if name.lower().startswith("past") and len(spec.shape or ()) > 1]
    present = {_slot(name): name for name in outputs if name.lower().startswith("present")}
    cache = {name: present[_slot(name)] for name in past if _slot(name) in present}
    if not cache and len(past) == len(present):
        cache = dict(zip(past, present.values(), strict=True))
    cache |= {name: str(role.form) for name, role in roles.items() if role.kind == "cache"}
    others = {name: spec for name, spec in inputs.items() if name not in (*past, *cache) and spec.dtype is not None}
    first = next((name for name in others if name.startswith("decoder_") and "mask" not in name), "")
    own = [name for name in others if _is_of_decoder(name, first)]
    masks = [
        name
        for name in own
        if kinds.get(name, "mask" if "mask" in name.lower() else "") == "mask" and len(others[name].shape or ()) > 1
    ]
    positions = [
        name
        for name in own
        if kinds.get(name, POSITION_NAME.search(name) and "positions") == "positions" and others[name].shape
    ]
    data = [name for name in own if name not in masks + positions and len(others[name].shape or ()) > 1]
    data.sort(
        key=lambda name: (
            kinds.get(name) != "tokens",
            not name.endswith("input_ids"),
            not dtypes.is_integer(others[name].dtype),
        )
    )
    if not (cache and data):
        return None
    axes = {name: _length_axis(inputs[name].shape or (), _size(inputs, data[0], 0)) for name in cache}
    return Decoder(inputs, cache, {n: axis for n, axis in axes.items() if axis is not None}, data[0], masks, positions)


def _is_of_decoder(name: str, tokens: str) -> bool:
    """Where the tokens are called `decoder_…`, the inputs without that word are the encoder's."""
    return name.startswith("decoder_") if tokens.startswith("decoder_") else not _ENCODER_NAME.search(name)


def _slot(name: str) -> str:
    """Return what a cache input and its output have in common: `0key` for `past_key_values.0.key`."""
    return re.sub(r"[\W_]", "", CACHE_PREFIX.sub("", name)).lower()


def _length_axis(shape: Sequence[int | str | None], batch: int | str | None) -> int | None:
    dynamic = [axis for axis, size in enumerate(shape) if not is_fixed(size)]
    named = [axis for axis in dynamic if _LENGTH_NAME.search(str(shape[axis]))]
    return max(named or (dynamic if is_fixed(batch) else dynamic[1:]), default=None)


def _size(inputs: TensorMetadata, name: str, axis: int) -> int | str | None:
    shape = inputs[name].shape or ()
    return shape[axis] if -len(shape) <= axis < len(shape) else None
