"""Taking a side through a series of runs, each of which gets the state that the one before has returned."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from onnxchain.errors import InputError, did_you_mean
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.tensor_metadata import TensorMetadata
from onnxchain.runners.inputs.feeds import Feed, adapt_to, check_feed, feed_shapes
from onnxchain.runners.inputs.recurrence.decoder import Decoder
from onnxchain.runners.inputs.recurrence.recurrence import Recurrence, carried_state, initial_state

Redraw = Callable[[int], Feed]
"""Generates the feed for a later iteration, given the number of that iteration."""


class Stepper:
    """Holds one side's state. The reference leads, and so chooses each token. A candidate follows its feeds."""

    def __init__(
        self, recurrence: Recurrence, required: TensorMetadata, optional: TensorMetadata, takes_all: bool
    ) -> None:
        """A side that describes no inputs gets whole feeds if it `takes_all`, and otherwise empty ones."""
        self._recurrence, self._required, self._optional, self._takes_all = recurrence, required, optional, takes_all
        self._state: Feed = {}
        self._step = 0
        self.past = 0
        """For a decoder, the number of tokens in its cache."""

    def reset(self) -> None:
        self._state, self._step, self.past = {}, 0, 0

    def lead(
        self, feed: Feed, run: Callable[[Feed], Feed], redraw: Redraw | None, chunk: int = 1
    ) -> Iterator[tuple[Feed, Feed, int]]:
        """Run a feed and those that follow it. Yield each feed without its state, the outputs, and the step's number.

        If each feed is run only once, a feed that lacks the state continues from the feed before it. A decoder
        gets a `chunk` of tokens in its first run after the prompt.
        """
        state, decoder, further_runs = self._recurrence.state, self._recurrence.decoder, self._recurrence.further_runs
        if further_runs or not self._state or any(name in feed for name in state):
            self.reset()
            feed = feed | initial_state(state, feed, self._required)
        ended: Any = False
        for number in range(1, further_runs + 2):
            outputs = run(whole := feed | self._state)
            if missing := [source for source in state.values() if source not in outputs]:
                raise InputError(
                    f"the state's source {missing[0]!r} is not an output.{did_you_mean(missing[0], outputs)}"
                )
            yield feed, outputs, self._step
            self.carry(whole, outputs)
            if number > further_runs:
                break
            if decoder:
                scores = decoder.next_scores(feed, outputs)
                chosen = None if scores is None else decoder.rules.choose(scores, self.past)
                ended |= chosen is not None and np.isin(chosen, decoder.rules.ends)
                if self._recurrence.generates and np.all(ended):
                    break
                feed = decoder.next_chunk(feed, self.past, chosen, chunk if number == 1 else 1)
            else:
                feed = {
                    name: value for name, value in (redraw(number) if redraw else feed).items() if name not in state
                }

    def follow(self, feed: Feed, continues: bool = False) -> Feed:
        """Turn the leader's feed into this side's. Raise `InputError` if the side does not take it."""
        self.past = self.past if continues else 0
        feed = feed | self._state if continues else feed
        if self._recurrence.decoder and self._required:  # a merged decoder has an input that a plain one lacks
            feed = self._recurrence.decoder.complete(feed, self.past or None)
        if not (self._required or self._optional):
            return feed if self._takes_all else {}
        feed = adapt_to(feed, self._required | self._optional)
        check_feed(feed, self._required, self._optional)
        return feed

    def carry(self, feed: Feed, outputs: Mapping[str, Any]) -> None:
        """Keep the state from a run, for the next."""
        self._state, self._step = carried_state(self._recurrence.state, feed, outputs), self._step + 1
        if (decoder := self._recurrence.decoder) and np.ndim(tokens := feed.get(decoder.tokens, 0)) > 1:
            grown = decoder.past_length(feed_shapes(self._state))
            self.past = grown if decoder.growing_axes else self.past + tokens.shape[1]

    def own_tokens(self, feed: Feed, chosen: Array, run: Callable[[Feed], Feed], decoder: Decoder) -> Iterator[Array]:
        """After a run of `feed`, yield the tokens that follow from the side's own choice. Its state stays."""
        fork = copy.copy(self)
        while True:
            feed = fork.follow(decoder.next_feed(feed, fork.past, chosen), continues=True)
            fork.carry(feed, outputs := run(feed))
            if (scores := decoder.next_scores(feed, outputs)) is None:
                return
            yield (chosen := decoder.rules.choose(scores, fork.past))
