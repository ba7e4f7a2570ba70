"""Find the reference's counterpart of each candidate tensor: first by name and structure, then by value."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field

import numpy as np

from onnxchain.comparators.diff.alignment import Alignment
from onnxchain.comparators.diff.quantizers import align_through_quantizers
from onnxchain.comparators.locate.channel_scales import find_channel_scales
from onnxchain.comparators.locate.layer_errors import is_float, relative_error
from onnxchain.comparators.rounding.fp16_simulation import Simulation, is_simulating
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.graph.ir import Tensor
from onnxchain.runners.tracing.trace import Trace

_SKETCH_SIZE = 64  # enough sampled elements to tell unrelated tensors apart
_MAX_FULL_COMPARISONS = 3  # each one reads a whole tensor, which may be on disk
_MAX_MATCH_ERROR = 0.05  # two float tensors with a larger relative error are never paired by value
_MAX_QUANTIZED_ERROR = 0.3  # the same if one is quantized, where rounding alone gives more


@dataclass(frozen=True)
class Counterparts:
    """The paired tensors of two runs, with the error of each candidate tensor."""

    alignment: Alignment
    pairs: dict[Tensor, Tensor]
    """Maps the candidate's tensors to the reference's, in topological order."""
    errors: dict[Tensor, float]
    scales: dict[Tensor, Array] = field(default_factory=dict)
    """The factors that a quantizer has put on the channels of some tensors."""
    scales_end: Tensor | None = None
    """The tensor after which those factors are unknown."""


def find_counterparts(reference: Trace, candidate: Trace, limit: float, is_quantized: bool) -> Counterparts:
    """Pair the tensors of two runs and measure their errors. `limit` is the relative error that the check allows."""
    alignment, main, side = Alignment(), candidate.cutter.main, candidate.cutter.side
    if is_quantized:
        alignment = align_through_quantizers(reference.cutter.side.graph, candidate.cutter.side.graph)
        _pair_by_name(reference, candidate, alignment)
    elif isinstance(side, Simulation):  # its Casts would hide the structure
        (plain := Alignment()).align(reference.cutter.main, side.original.index.main)
        for new, old in plain.pairs.items():
            if new.scope.owner is None and (own := main.tensors.get(new.name)) and own.is_defined:
                alignment.force_pair(own, old)
    else:
        alignment.align(reference.cutter.main, main)
    tensors = candidate.cutter.fed_and_computed()
    if isinstance(side, Simulation):
        tensors = [tensor for tensor in tensors if not is_simulating(tensor)]
    errors: dict[Tensor, float] = {}

    def measure() -> None:
        for new in tensors:
            old = alignment.pairs.get(new)
            if new not in errors and old is not None and (old in reference or old.name in reference.cutter.feed):
                errors[new] = relative_error(reference[old], candidate[new])

    measure()
    near = _MAX_QUANTIZED_ERROR if is_quantized else min(10 * limit, _MAX_MATCH_ERROR)
    settled = {alignment.pairs[tensor] for tensor, error in errors.items() if error <= near}
    settled |= {old for new, old in alignment.pairs.items() if new.producer and alignment.fits(new.producer)}
    by_value = ValueIndex(reference, reference.cutter.fed_and_computed())
    for new in tensors:
        if errors.get(new, np.inf) <= near or not is_float(candidate, new) or (new in errors and new.is_output):
            continue
        # A fused node often has the name of the first node that it replaced and the value of the last, so search by
        # value. Exclude tensors that are already well paired, or a broken node could match one of them by chance.
        if found := by_value.nearest(candidate[new], near, settled if new in errors else set()):
            alignment.force_pair(new, found[0])
            errors[new] = found[1]
    alignment.spread_forwards(main)
    measure()
    for new in [new for new in errors if _is_other_size(new, alignment.pairs[new], candidate, reference)]:
        del errors[new], alignment.pairs[new]
    pairs = {tensor: alignment.pairs[tensor] for tensor in tensors if tensor in errors}
    if not is_quantized:
        return Counterparts(alignment, pairs, errors)
    as_integers = {new for new, old in pairs.items() if is_float(reference, old) and not is_float(candidate, new)}
    pairs = {new: old for new, old in pairs.items() if new.is_output or new not in as_integers}
    scales, broken = find_channel_scales(reference, candidate, pairs)
    errors |= {new: relative_error(reference[pairs[new]], candidate[new] / factors) for new, factors in scales.items()}
    return Counterparts(alignment, pairs, {new: errors[new] for new in pairs}, scales, broken)


def _is_other_size(new: Tensor, old: Tensor, candidate: Trace, reference: Trace) -> bool:
    """Return whether a pair is a coincidence of structure: a step has added shape arithmetic beside the old."""
    is_computed = new in candidate and old in reference and not new.is_output and not is_float(candidate, new)
    return is_computed and new.name != old.name and np.size(candidate[new]) != np.size(reference[old])


def _pair_by_name(reference: Trace, candidate: Trace, alignment: Alignment) -> None:
    """Pair the remaining tensors by name, if names still hold. Integer ops keep those of the results they replace."""
    old_tensors, new_tensors = (side.cutter.main.tensors for side in (reference, candidate))
    recorded = [(new, old_tensors.get(name)) for name, new in new_tensors.items() if new in candidate]
    named = {new: old for new, old in recorded if old is not None and old in reference}
    alike = {new: old for new, old in named.items() if candidate.form(new) == reference.form(old)}
    for new, old in alike.items() if len(alike) > 0.9 * len(named) else ():
        if new not in alignment.pairs:
            alignment.force_pair(new, old)


class ValueIndex:
    """Finds a float tensor of a trace by its value. A small sample of each tensor narrows the search."""

    def __init__(self, trace: Trace, tensors: Iterable[Tensor], any_shape: bool = False) -> None:
        """With `any_shape`, a tensor also matches a value that has the same elements in another shape."""
        self._trace = trace
        self._key: Callable[[tuple[int, ...]], object] = math.prod if any_shape else tuple
        self._by_shape: dict[object, list[Tensor]] = defaultdict(list)
        self._sketches: dict[Tensor, Array] = {}
        for tensor in tensors:
            if (form := trace.form(tensor)) and is_float(trace, tensor):
                self._by_shape[self._key(form[1])].append(tensor)

    def like(self, shape: tuple[int, ...]) -> list[Tensor]:
        """Return the tensors that a value of this shape could match."""
        return self._by_shape[self._key(shape)]

    def nearest(
        self, value: Array, limit: float, taken: Container[Tensor] = (), keep: Array | None = None
    ) -> tuple[Tensor, float] | None:
        """Return the closest tensor that is within `limit` and not in `taken`, with its error, or None.

        `keep` marks the positions to compare, over the value's leading axes.
        """
        others = [other for other in self.like(value.shape) if other not in taken]
        if not others or not value.size:
            return None
        for other in others:
            if other not in self._sketches:
                self._sketches[other] = _sketch(self._trace[other])
        sketch = _sketch(value)
        counts = 1.0 if keep is None else _sketch(np.broadcast_to(keep.T, value.T.shape).T)
        distances = np.linalg.norm((np.stack([self._sketches[other] for other in others]) - sketch) * counts, axis=1)
        reach = 4 * limit * np.linalg.norm(sketch * counts)
        close = [others[i] for i in distances.argsort(kind="stable") if distances[i] <= reach]
        kept = ... if keep is None else keep
        found = [
            (other, relative_error(self._trace[other].reshape(value.shape)[kept], value[kept]))
            for other in close[:_MAX_FULL_COMPARISONS]
        ]
        return min((pair for pair in found if pair[1] <= limit), key=lambda pair: pair[1], default=None)


def _sketch(value: Array) -> Array:
    """Sample a few elements, at positions that are the same for all arrays of one size."""
    places = np.random.default_rng(0).integers(value.size, size=_SKETCH_SIZE)
    return np.clip(np.nan_to_num(value.flat[places].astype(np.float64)), -1e30, 1e30)
