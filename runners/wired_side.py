"""A side that runs several others in turn, each under its own names for inputs and outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from onnxchain.loaders.tensor_metadata import TensorMetadata
from onnxchain.runners.base import BaseRunner
from onnxchain.runners.inputs.feeds import Feed, adapt_to
from onnxchain.runners.inputs.generated.reach import Reach
from onnxchain.runners.precision import Precision, lowest
from onnxchain.runners.side import Side


@dataclass(frozen=True)
class Part:
    """A side within a whole."""

    side: Side
    inputs: Mapping[str, str]
    """For each of its inputs that is fed from outside, the name in the whole."""
    outputs: Mapping[str, str]
    """The same for the outputs that the whole has."""
    links: Mapping[str, str]
    """For each other input, the output of the part before."""


@dataclass(frozen=True)
class WiredSide(Side):
    """`graph` has the inputs of the whole."""

    parts: Sequence[Part]

    @property
    def outputs(self) -> list[str]:
        names = (name for part in self.parts for own, name in part.outputs.items() if own in part.side.outputs)
        return list(dict.fromkeys(names))

    def precisions(self, state: Mapping[str, str]) -> dict[str, Precision]:
        return {"": lowest(part.side.precisions({})[""] for part in self.parts)}

    def reach(self) -> Reach:
        return self.parts[0].side.reach() | self.parts[-1].side.reach()

    def warnings(self) -> list[str]:
        return [warning for part in self.parts for warning in part.side.warnings()]

    def start(self, feeds: list[Feed], seed: int) -> BaseRunner:
        runner = _WiredRunner(self, seed)
        runner.activate()
        return runner


class _WiredRunner(BaseRunner):
    def __init__(self, side: WiredSide, seed: int) -> None:
        super().__init__(side.name)
        self._side, self._seed, self._stack = side, seed, ExitStack()
        self._runners: dict[int, BaseRunner] = {}

    def activate_impl(self) -> None:
        pass

    def deactivate_impl(self) -> None:
        self._stack.close()

    def get_input_metadata_impl(self) -> TensorMetadata:
        return self._side.inputs

    def infer_impl(self, feed_dict: Feed) -> dict[str, Any]:
        results, earlier = dict[str, Any](), dict[str, Any]()
        for number, part in enumerate(self._side.parts):
            given = {own: feed_dict[name] for own, name in part.inputs.items() if name in feed_dict}
            given |= {own: earlier[name] for own, name in part.links.items()}
            feed = adapt_to(given, part.side.inputs | part.side.optional_inputs)
            if number in self._runners and part.side.builds_for_feeds:  # its shapes are known only now
                self._runners.pop(number).deactivate()
            if number not in self._runners:
                self._runners[number] = self._stack.enter_context(part.side.start([feed], self._seed))
            earlier = self._runners[number].infer(feed, check_inputs=False)
            results |= {name: earlier[own] for own, name in part.outputs.items() if own in earlier}
        return results
