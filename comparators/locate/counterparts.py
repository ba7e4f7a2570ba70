"""The counterparts of the candidate's tensors: by name and structure, corrected and completed by value."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from onnxchain.comparators.diff.alignment import Alignment
from onnxchain.comparators.locate.layer_errors import is_float, relative_error
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.graph.ir import Tensor
from onnxchain.runners.tracing.trace import Trace

_SKETCH, _TRIES = 64, 3
_LOOSEST = 0.05


@dataclass(frozen=True)
class Counterparts:
    alignment: Alignment
    pairs: dict[Tensor, Tensor]
    """From the candidate's tensors to the reference's, in running order."""
    errors: dict[Tensor, float]


def find_counterparts(reference: Trace, candidate: Trace, limit: float) -> Counterparts:
    """`limit` is the error that the check allows."""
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
    near = min(10 * limit, _LOOSEST)
    settled = {alignment.pairs[tensor] for tensor, error in errors.items() if error <= near}
    settled |= {old for new, old in alignment.pairs.items() if new.producer and alignment.fits(new.producer)}
    lookalikes = _Lookalikes(reference)
    for new in tensors:
        if errors.get(new, np.inf) <= near or not is_float(candidate, new) or (new in errors and new.is_output):
            continue
        # A fused node often keeps the name of its first part, and has the value of its last. But a broken node that
        # happens to have the value of one that is still in its place must not pass for that one.
        if found := lookalikes.nearest(candidate, new, near, settled if new in errors else set()):
            alignment.insist(new, found[0])
            errors[new] = found[1]
    alignment.spread_forwards(main)
    measure()
    return Counterparts(alignment, {t: alignment.pairs[t] for t in tensors if t in errors}, errors)


class _Lookalikes:
    """Finds a tensor of the reference by its value. A few elements of each narrow the search."""

    def __init__(self, reference: Trace) -> None:
        self._reference = reference
        self._by_shape: dict[tuple[int, ...], list[Tensor]] = defaultdict(list)
        self._sketches: dict[Tensor, Array] = {}
        cutter = reference.cutter
        for tensor in [t for t in cutter.main.inputs if t.name in cutter.feed] + cutter.results(cutter.nodes):
            if (form := reference.form(tensor)) and is_float(reference, tensor):
                self._by_shape[form[1]].append(tensor)

    def nearest(self, trace: Trace, tensor: Tensor, limit: float, taken: set[Tensor]) -> tuple[Tensor, float] | None:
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
        found = [(other, relative_error(self._reference[other], value)) for other in close[:_TRIES]]
        return min((pair for pair in found if pair[1] <= limit), key=lambda pair: pair[1], default=None)


def _sketch(value: Array) -> Array:
    places = np.random.default_rng(0).integers(value.size, size=_SKETCH)
    return np.clip(np.nan_to_num(value.flat[places].astype(np.float64)), -1e30, 1e30)
