"""Find the reference's counterpart of each candidate tensor: first by name and structure, then by value."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from onnxchain.comparators.diff.alignment import Alignment
from onnxchain.comparators.locate.layer_errors import is_float, relative_error
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.graph.ir import Tensor
from onnxchain.runners.tracing.trace import Trace

_SKETCH_SIZE, _MAX_FULL_COMPARISONS = 64, 3
_MAX_MATCH_ERROR = 0.05
"""Two tensors with a larger relative error are never paired by value."""


@dataclass(frozen=True)
class Counterparts:
    """The paired tensors of two runs, with the error of each candidate tensor."""

    alignment: Alignment
    pairs: dict[Tensor, Tensor]
    """Maps the candidate's tensors to the reference's, in topological order."""
    errors: dict[Tensor, float]


def find_counterparts(reference: Trace, candidate: Trace, limit: float) -> Counterparts:
    """Pair the tensors of two runs and measure their errors. `limit` is the relative error that the check allows."""
    alignment, main = Alignment(), candidate.cutter.main
    alignment.align(reference.cutter.main, main)
    tensors = [tensor for tensor in main.inputs if tensor.name in candidate.cutter.feed]
    tensors += candidate.cutter.results(candidate.cutter.nodes)
    errors: dict[Tensor, float] = {}

    def measure() -> None:
        for new in tensors:
            old = alignment.pairs.get(new)
            if new not in errors and old is not None and (old in reference or old.name in reference.cutter.feed):
                errors[new] = relative_error(reference[old], candidate[new])

    measure()
    near = min(10 * limit, _MAX_MATCH_ERROR)
    settled = {alignment.pairs[tensor] for tensor, error in errors.items() if error <= near}
    settled |= {old for new, old in alignment.pairs.items() if new.producer and alignment.fits(new.producer)}
    by_value = _ValueIndex(reference)
    for new in tensors:
        if errors.get(new, np.inf) <= near or not is_float(candidate, new) or (new in errors and new.is_output):
            continue
        # A fused node often has the name of the first node that it replaced and the value of the last, so search by
        # value. Exclude tensors that are already well paired, or a broken node could match one of them by chance.
        if found := by_value.nearest(candidate, new, near, settled if new in errors else set()):
            alignment.force_pair(new, found[0])
            errors[new] = found[1]
    alignment.spread_forwards(main)
    measure()
    return Counterparts(alignment, {t: alignment.pairs[t] for t in tensors if t in errors}, errors)


class _ValueIndex:
    """Finds a tensor of the reference by its value. A small sample of each tensor narrows the search."""

    def __init__(self, reference: Trace) -> None:
        self._reference = reference
        self._by_shape: dict[tuple[int, ...], list[Tensor]] = defaultdict(list)
        self._sketches: dict[Tensor, Array] = {}
        cutter = reference.cutter
        for tensor in [t for t in cutter.main.inputs if t.name in cutter.feed] + cutter.results(cutter.nodes):
            if (form := reference.form(tensor)) and is_float(reference, tensor):
                self._by_shape[form[1]].append(tensor)

    def nearest(self, trace: Trace, tensor: Tensor, limit: float, taken: set[Tensor]) -> tuple[Tensor, float] | None:
        """Return the closest reference tensor that is within `limit` and not in `taken`, with its error, or None."""
        form = trace.form(tensor)
        others = [other for other in self._by_shape[form[1]] if other not in taken] if form else []
        if not others or not (value := trace[tensor]).size:
            return None
        for other in others:
            if other not in self._sketches:
                self._sketches[other] = _sketch(self._reference[other])
        sketch = _sketch(value)
        distances = np.linalg.norm(np.stack([self._sketches[other] for other in others]) - sketch, axis=1)
        close = [
            others[i] for i in distances.argsort(kind="stable") if distances[i] <= 4 * limit * np.linalg.norm(sketch)
        ]
        found = [(other, relative_error(self._reference[other], value)) for other in close[:_MAX_FULL_COMPARISONS]]
        return min((pair for pair in found if pair[1] <= limit), key=lambda pair: pair[1], default=None)


def _sketch(value: Array) -> Array:
    """Sample a few elements, at positions that are the same for all arrays of one size."""
    places = np.random.default_rng(0).integers(value.size, size=_SKETCH_SIZE)
    return np.clip(np.nan_to_num(value.flat[places].astype(np.float64)), -1e30, 1e30)
