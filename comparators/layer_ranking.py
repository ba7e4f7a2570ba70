"""Finding the layers that cost the most accuracy, with far fewer runs than there are layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

BROKEN_COST = 1e6
"""The cost of a model that fails to run, or whose outputs have another form."""
_FIRST_GROUPS = 4
_L = TypeVar("_L")


class LayerRanking(Generic[_L]):
    """Measures groups of neighbouring layers, and halves the most costly group on each call of `refine`.

    Costs add up, roughly, so one run gives those of both halves. A single layer is always measured by itself.
    """

    def __init__(self, layers: Sequence[_L], measure: Callable[[Sequence[_L]], float]) -> None:
        self._measure, size = measure, -(-len(layers) // _FIRST_GROUPS)
        groups = (tuple(layers[start : start + size]) for start in range(0, len(layers), size))
        self.costs = {group: measure(group) for group in groups}
        """The cost of each group. Every layer is in one."""
        self.settled: list[_L] = []
        """The single layers that have been found, roughly from the most costly."""
        self._measured, self._latest = set(self.costs), list[tuple[_L, ...]]()

    def refine(self, in_a_hurry: bool = False) -> bool:
        """Make at most one run, and return False if all layers are settled. In a hurry, follow the latest halves."""
        done = {(layer,) for layer in self.settled}
        if not (choices := (in_a_hurry and self._latest) or [group for group in self.costs if group not in done]):
            return False
        group, self._latest = max(choices, key=self.costs.__getitem__), []
        if len(group) > 1:
            cost, first, second = self.costs.pop(group), group[: len(group) // 2], group[len(group) // 2 :]
            self.costs[first] = self._measure(first)
            self.costs[second] = abs(cost - self.costs[first])
            self._measured.add(first)
            self._latest = [first, second]
        elif group in self._measured:
            self.settled += group
        else:
            self.costs[group] = self._measure(group)
            self._measured.add(group)
            self._latest = [group]
        return True
