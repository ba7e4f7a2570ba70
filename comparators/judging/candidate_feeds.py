"""The candidate's feeds, made from the reference's samples and from the candidate's own state."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from onnxchain.comparators.reference.baseline import Baseline, Sample
from onnxchain.runners.inputs.decoder import find_decoder
from onnxchain.runners.inputs.feeds import Feed, adapt_to, check_feed, model_inputs
from onnxchain.runners.inputs.recurrence import Recurrence, carried_state
from onnxchain.runners.side import Side


class CandidateFeeds:
    """Builds the candidate's feed for each sample in turn."""

    def __init__(self, side: Side, inner_inputs: Sequence[str], state: Mapping[str, str]) -> None:
        self._required, self._optional = side.inputs, side.optional_inputs
        self._inner_inputs, self._names = inner_inputs, state
        self._needs_shapes = side.builds_for_feeds
        self.decoder = find_decoder(self._required or model_inputs(side.template), side.outputs or list(state.values()))
        self._takes_all = not side.outputs
        self._state: Feed = {}

    def feed(self, sample: Sample, state: Feed | None = None) -> Feed:
        """Return the feed for a sample. Raise `InputError` if the candidate does not take it.

        `state` replaces the state that the candidate has returned.
        """
        feed = {name: sample.outputs[name] for name in self._inner_inputs} | sample.feed
        if sample.step:
            feed |= self._state if state is None else state
        if self.decoder and self._required:  # a merged decoder has an input that a plain one lacks, for instance
            feed = self.decoder.complete(feed)
        if not (self._required or self._optional):
            return feed if self._takes_all else {}
        feed = adapt_to(feed, self._required | self._optional)
        check_feed(feed, self._required, self._optional)
        return feed

    def carry(self, feed: Feed, outputs: Mapping[str, Any]) -> None:
        """Keep the state from one of the candidate's runs, for the next."""
        self._state = carried_state(self._names, feed, outputs)

    def for_loading(self, baseline: Baseline) -> list[Feed]:
        """Return the feeds to start the candidate with. A backend that builds for shapes needs a stored baseline."""
        if not self._needs_shapes:
            return [self.feed(sample) for sample in baseline.first_runs()]
        last_step = max(sample.step for sample in baseline)
        firsts = (self.feed(sample) for sample in baseline if not sample.step)
        return Recurrence(self._names, last_step, self.decoder).spanning_feeds(firsts, self._required | self._optional)
