"""Which further nodes should stay in float32, going by the tensors of a run in each precision."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from onnxchain.comparators.locate.layer_errors import is_float, own_errors, relative_error
from onnxchain.comparators.tuning.fp16_variants import KeepReason, Variant, key
from onnxchain.loaders.graph.analysis import SMALL_CONSTANT_BYTES
from onnxchain.loaders.graph.ir import Node, Tensor
from onnxchain.loaders.graph.passes import FP16_MAX
from onnxchain.runners.tracing.submodels import SubmodelExtractor
from onnxchain.runners.tracing.trace import Trace, trace

_HEADROOM = 2.0
_MIN_NORMAL = 6.1e-5
_ADDING = {"Add", "Concat", "Sub", "Sum", "Where"}
_ROUNDING = "its rounding error is among those that weigh most in the outputs"
_FEEDING = "it feeds a node that magnifies rounding errors"
_WEIGHTS = "rounding its weights costs too much"


class Diagnosis:
    """One version's faults on one feed. Each method gives keeps to add, and none if it sees nothing to gain."""

    def __init__(self, reference: Trace, version: Variant) -> None:
        self._reference = reference
        self._cutter = reference.cutter
        self.library_version = version
        self._errors: dict[Tensor, float] = {}
        self._own: dict[Tensor, float] = {}

    def out_of_range(self) -> dict[str, KeepReason]:
        """The float32 run shows them all at once, where the float16 run shows the first and then only NaN."""
        cutter, found = self._cutter, dict[str, KeepReason]()
        tensors = [t for t in cutter.main.inputs if t.name in cutter.feed] + cutter.results(cutter.nodes)
        peaks = {t: self._peak(t) for t in tensors if self._still_half(_around(t)) and is_float(self._reference, t)}
        if max(peaks.values(), default=0) > FP16_MAX:
            # What comes near the limit on this feed may pass it on another.
            large = {tensor: peak for tensor, peak in peaks.items() if peak > FP16_MAX / _HEADROOM}
            keep = KeepReason(
                f"its values reach up to {max(large.values()):.2g}, and float16 ends at 65504", is_for_range=True
            )
            found = {name: keep for tensor in large for name in self._still_half(_around(tensor))}
        return found

    def measure(self, simulation: SubmodelExtractor) -> None:
        """Run the version, and each of its nodes on exact inputs."""
        named = {tensor.name: tensor for tensor in self._cutter.results(self._cutter.nodes)}
        pairs = {t: named[t.name] for t in simulation.results(simulation.nodes) if t.name in named}
        candidate = trace(simulation, self._reference.memory, pairs)
        errors = {new: relative_error(self._reference[old], candidate[new]) for new, old in pairs.items()}
        own, _ = own_errors(self._reference, candidate, pairs, errors)
        self._errors, self._own = ({pairs[t]: error for t, error in each.items()} for each in (errors, own))

    def wrong_integer(self, outputs: Iterable[str]) -> dict[str, KeepReason]:
        """The side computation, without weights, that leads to the first integer or boolean that differs."""
        relevant = self._cutter.behind((self._cutter.main.tensors[name] for name in outputs), ())
        for tensor in self._cutter.results(relevant):
            if self._errors.get(tensor) and not is_float(self._reference, tensor):
                exact = {t for t in self._errors if not (self._errors[t] or is_float(self._reference, t))}
                nodes = self._cutter.behind([tensor], exact)
                if not any(map(self._has_weights, nodes)):
                    keep = KeepReason(
                        f"it leads to {tensor.name!r}, the first integer or boolean tensor that differs", True
                    )
                    return dict.fromkeys(self._still_half(nodes), keep)
        return {}

    def largest_errors(self, outputs: Iterable[str], share: float, weights_too: bool) -> dict[str, KeepReason]:
        """The fewest nodes that account for a share of the outputs' squared error."""
        blame, found, covered = self._blame(outputs), dict[str, KeepReason](), 0.0
        for tensor in sorted(blame, key=blame.__getitem__, reverse=True):
            if covered >= share * sum(blame.values()) or not blame[tensor]:
                break
            if remedy := self._remedy(tensor, weights_too):
                found |= remedy
                covered += blame[tensor]
        return found

    def _blame(self, outputs: Iterable[str]) -> Mapping[Tensor, float]:
        """Hand the outputs' error back: a node keeps the part that is its own, and passes the rest to its inputs."""
        arriving: dict[Tensor, float] = defaultdict(float, {self._cutter.main.tensors[name]: 1.0 for name in outputs})
        blame = {}
        for tensor in reversed(self._cutter.results(self._cutter.nodes)):
            if not (amount := arriving[tensor]) or tensor.producer is None:
                continue
            shares = self._input_shares(tensor.producer)
            own, error = self._own.get(tensor, 0.0), self._errors.get(tensor, 0.0)
            if any(self._errors[source] == math.inf for source in shares):
                kept = 0.0
            else:
                kept = 1.0 if own >= error or not shares else (own / error) ** 2
            blame[tensor] = amount * kept
            for source, part in shares.items():
                arriving[source] += amount * (1 - kept) * part
        return blame

    def _input_shares(self, node: Node) -> dict[Tensor, float]:
        sizes = {tensor: error for tensor in node.dependencies() if (error := self._errors.get(tensor))}
        if math.inf in sizes.values():
            sizes = {tensor: 1.0 for tensor, size in sizes.items() if size == math.inf}
        elif node.op in _ADDING and len(sizes) > 1:  # there the absolute errors count
            sizes = {tensor: size * self._typical(tensor) for tensor, size in sizes.items()}
        total = math.hypot(*sizes.values())
        return {tensor: (size / total) ** 2 for tensor, size in sizes.items()} if total else {}

    def _remedy(self, tensor: Tensor, weights_too: bool) -> dict[str, KeepReason]:
        """The cheapest change that is left for a node: the node, then what rounds its inputs, then its weights."""
        node = tensor.producer
        assert node is not None
        near = (t for t in (tensor, *node.dependencies()) if t in self._errors and is_float(self._reference, t))
        tiny = [t for t in near if 0 < self._peak(t) < _MIN_NORMAL]
        if names := self._still_half(other for t in tiny for other in _around(t)):
            return dict.fromkeys(names, KeepReason("its values are too small for float16"))
        if key(node) in self.library_version.halved:
            return {key(node): KeepReason(_ROUNDING)}
        if names := self._still_half(source.producer for source in node.dependencies()):
            return dict.fromkeys(names, KeepReason(_FEEDING))
        present = self.library_version.keeps.get(key(node))
        if weights_too and self._has_weights(node) and not (present and present.with_weights):
            return {key(node): KeepReason(_WEIGHTS, with_weights=True)}
        return {}

    def _still_half(self, nodes: Iterable[Node | None]) -> list[str]:
        return [key(node) for node in nodes if node is not None and key(node) in self.library_version.halved]

    def _has_weights(self, node: Node) -> bool:
        cutter = self._cutter
        sizes = (cutter.info(tensor).nbytes or 0 for tensor in node.dependencies() if cutter.is_constant(tensor))
        return bool(node.subgraphs) or max(sizes, default=0) >= SMALL_CONSTANT_BYTES

    def _peak(self, tensor: Tensor) -> float:
        value = self._reference[tensor]
        return float(np.abs(value).max(initial=0, where=np.isfinite(value)))

    def _typical(self, tensor: Tensor) -> float:
        """The root mean square of a sample, without the huge values of a mask."""
        if not is_float(self._reference, tensor):
            return 1.0
        sample = np.abs(self._reference[tensor].ravel()[:: 1 + self._reference[tensor].size // 4099].astype(float))
        ordinary = sample[sample <= FP16_MAX]
        return float(np.sqrt(np.square(ordinary).mean())) if ordinary.size else FP16_MAX


def _around(tensor: Tensor) -> list[Node | None]:
    """The nodes of the main graph that make or read a tensor."""
    return [tensor.producer, *(node.holder_in(tensor.scope.index.main) for node in tensor.readers)]
