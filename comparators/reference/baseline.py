"""The baseline of a check: the series of feeds, with the reference's outputs for each."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from onnxchain.runners.inputs.feeds import Feed
from onnxchain.runners.inputs.recurrence.recurrence import carried_state
from onnxchain.runners.inputs.spool import Spool
from onnxchain.runners.roles.role import Role

Outputs = dict[str, Any]
HEAD_FEEDS = 4
"""How many real feeds a check holds in memory."""


@dataclass(frozen=True)
class Sample:
    """One run of the reference."""

    feed: Feed
    outputs: Outputs
    number: int = 0
    """The index of the feed. The runs that follow it, with state fed back, have the same number."""
    step: int = 0
    """How many runs have led to this one's state. Above 0, the feed lacks the state, since each side has its own."""
    labels: Any = None
    is_probe: bool = False
    """Whether the feed was generated for an edge case, and so is not typical."""
    name: str | None = None
    """The file or line that a real feed came from."""
    mask: str | None = None
    """For a generated feed, an input whose zeros mark positions whose outputs have no meaning."""
    chunk: int = 1
    """For a decoder's prompt, how many tokens the run after it gets."""

    def feed_with(self, inner: Iterable[str]) -> Feed:
        """Return the feed with some outputs added, for a candidate that starts in the middle of the reference."""
        return {name: self.outputs[name] for name in inner} | self.feed


@dataclass
class Baseline:
    """A stream of samples, and what is known about the reference's outputs.

    The first samples are in memory. The others come from a file, or from a reference that is still running, in which
    case they can be read only once and `warnings` grows until the last has been read. Close a baseline after use.
    """

    head: list[Sample]
    tail: Iterable[Sample] = ()
    state: Mapping[str, str] = field(default_factory=dict)
    """Each input that is fed back, with the output that it takes its value from."""
    is_cache: bool = False
    """Whether that state is a decoder's cache."""
    is_generated: bool = False
    count: int | None = None
    """The number of feeds, if it is known in advance."""
    noisy: set[str] = field(default_factory=set)
    """The outputs that differ from run to run."""
    unrepeatable: set[str] = field(default_factory=set)
    """The noisy outputs that differ between runs even with the same seed."""
    unresponsive: set[str] = field(default_factory=set)
    """The outputs that stay the same whatever input values are generated."""
    warnings: list[str] = field(default_factory=list)
    roles: Mapping[str, Role] = field(default_factory=dict)
    """The roles of inputs that the feeds were made by."""
    unreached: list[str] = field(default_factory=list)
    """The main branches that no generated feed has taken. Like `warnings`, it grows."""
    version: str | None = None
    """The name and version of the library that computed the outputs."""
    close: Callable[[], None] = lambda: None

    def __iter__(self) -> Iterator[Sample]:
        return itertools.chain(self.head, self.tail)

    @property
    def cache_outputs(self) -> list[str]:
        return list(self.state.values()) if self.is_cache else []

    @property
    def is_live(self) -> bool:
        """Whether the samples can be read only once."""
        return isinstance(self.tail, Iterator)

    def first_runs(self) -> list[Sample]:
        """Return the first run of each of the first few feeds."""
        return [sample for sample in self.head if not sample.step][:HEAD_FEEDS]

    def with_state(self) -> Iterator[tuple[Sample, Feed]]:
        """Yield each sample with the whole feed that the reference got. The outputs must include the state."""
        state: Feed = {}
        for sample in self:
            feed = sample.feed | state if sample.step else sample.feed
            yield sample, feed
            state = carried_state(self.state, feed, sample.outputs)

    def stored(self, max_bytes: float = math.inf) -> Baseline:
        """Return a baseline that can be read repeatedly, from a temporary file. Beyond `max_bytes` it stays live."""
        if not isinstance(self.tail, Iterator):
            return self
        samples = _SpooledSamples(self.tail, max_bytes)
        return replace(self, tail=samples if samples.nbytes <= max_bytes else itertools.chain(samples, self.tail))

    def with_samples(self, samples: Iterable[Sample]) -> Baseline:
        """Return a stored baseline with other samples, whose feeds are numbered anew."""
        runs = itertools.groupby(samples, lambda sample: sample.number)
        numbered = (replace(sample, number=number) for number, (_, own) in enumerate(runs) for sample in own)
        return replace(self, head=list(itertools.islice(numbered, HEAD_FEEDS)), tail=numbered, count=None).stored()


class _SpooledSamples:
    def __init__(self, samples: Iterator[Sample], max_bytes: float) -> None:
        self._spool = Spool()
        while self._spool.nbytes <= max_bytes and (sample := next(samples, None)):
            self._spool.append(vars(sample))
        self.nbytes = self._spool.nbytes

    def __iter__(self) -> Iterator[Sample]:
        return (Sample(**self._spool[index]) for index in range(len(self._spool)))
