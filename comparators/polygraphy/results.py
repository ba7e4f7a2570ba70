"""Containers for runner outputs and comparison results, compatible with Polygraphy's."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from onnxchain.errors import did_you_mean
from onnxchain.loaders.base import FilePath
from onnxchain.runners.inputs.real import polygraphy_json
from onnxchain.runners.inputs.real.polygraphy_json import Iteration


class IterationResult(OrderedDict[str, Any]):
    """The outputs of one inference, by name."""

    def __init__(
        self, outputs: Mapping[str, Any] | None = None, runtime: float | None = None, runner_name: str | None = None
    ) -> None:
        super().__init__(outputs or {})
        self.runtime = runtime
        self.runner_name = runner_name or "custom_runner"


_Run = tuple[str, list[IterationResult]]


class RunResults:
    """A list of `(runner name, iterations)` pairs, which can also be indexed by runner name."""

    def __init__(self, lst: Iterable[_Run] | None = None) -> None:
        self._runs = list(lst or ())

    def __len__(self) -> int:
        return len(self._runs)

    def __iter__(self) -> Iterator[_Run]:
        return iter(self._runs)

    def __contains__(self, name: object) -> bool:
        return name in self.keys()

    def __getitem__(self, key: int | str) -> Any:
        """Return the pair at an index, or the iterations of the first runner with a given name."""
        if isinstance(key, int):
            return self._runs[key]
        if key not in self:
            raise KeyError(f"there is no runner {key!r}.{did_you_mean(key, self.keys())}")
        return self._runs[self.keys().index(key)][1]

    def __setitem__(self, key: int | str, value: Any) -> None:
        if isinstance(key, int):
            self._runs[key] = value
        elif key in self:
            self._runs[self.keys().index(key)] = key, value
        else:
            self.append((key, value))

    def keys(self) -> list[str]:
        return [name for name, _ in self]

    def values(self) -> list[list[IterationResult]]:
        return [iterations for _, iterations in self]

    def items(self) -> list[_Run]:
        return list(self)

    def append(self, item: _Run) -> None:
        self._runs.append(item)

    def extend(self, other: Iterable[_Run]) -> None:
        self._runs.extend(other)

    def update(self, other: RunResults | Mapping[str, list[IterationResult]]) -> Self:
        for name, iterations in other.items():
            self[name] = iterations
        return self

    def add(
        self, out_list: Iterable[Mapping[str, Any]], runtime: float | None = None, runner_name: str | None = None
    ) -> None:
        """Add outputs that were computed elsewhere, one mapping for each iteration."""
        name = runner_name or "custom_runner"
        self.append((name, [IterationResult(outputs, runtime, name) for outputs in out_list]))

    def save(self, dest: FilePath) -> None:
        """Write the results to a JSON file that Polygraphy can read too."""
        runs = (
            (name, [Iteration(outputs, getattr(outputs, "runtime", None)) for outputs in iterations])
            for name, iterations in self
        )
        polygraphy_json.write_outputs(Path(dest), runs)

    @classmethod
    def load(cls, src: FilePath) -> Self:
        """Read results from a JSON file that `save` or Polygraphy wrote."""
        runs = polygraphy_json.read_outputs(Path(src))
        return cls((name, [IterationResult(*iteration, name) for iteration in iterations]) for name, iterations in runs)


class AccuracyResult(OrderedDict[tuple[str, str], list[Mapping[str, Any]]]):
    """Whether each output matched, for each pair of runners and each iteration. It is truthy only if all did."""

    def __bool__(self) -> bool:
        return len(self) > 0 and all(self.stats(pair)[0] == len(each) > 0 for pair, each in self.items())

    def stats(self, runner_pair: tuple[str, str] | None = None) -> tuple[int, int, int]:
        """Count the matched, mismatched and total iterations of a pair of runners, by default the first."""
        iterations = self[runner_pair or next(iter(self.keys()))]
        matched = sum(bool(outputs) and all(outputs.values()) for outputs in iterations)
        return matched, len(iterations) - matched, len(iterations)

    def percentage(self, runner_pair: tuple[str, str] | None = None) -> float:
        """Return the fraction of iterations that matched, from 0 to 1."""
        matched, _, total = self.stats(runner_pair)
        return matched / total if total else 0.0


class AccuracyResults(list[AccuracyResult]):
    """One `AccuracyResult` for each compare function. It is truthy only if all of them are."""

    def __bool__(self) -> bool:
        return len(self) > 0 and all(self)

    def __getitem__(self, key: Any) -> Any:
        """Index the list, or look up a pair of runners in the first result, as older Polygraphy scripts do."""
        return self[0][key] if isinstance(key, tuple) else super().__getitem__(key)

    def stats(self, runner_pair: tuple[str, str] | None = None) -> tuple[int, int, int]:
        return next(iter(self)).stats(runner_pair)

    def percentage(self, runner_pair: tuple[str, str] | None = None) -> float:
        return next(iter(self)).percentage(runner_pair)
