"""Choose more nodes to keep in float32, by comparing the tensors of a float32 run and a float16 run."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from onnxchain.comparators.locate.layer_errors import is_float, own_errors, relative_error
from onnxchain.comparators.tuning.fp16_variants import Variant, node_key
from onnxchain.comparators.tuning.search import KeepReason
from onnxchain.loaders.graph.analysis import SMALL_CONSTANT_BYTES
from onnxchain.loaders.graph.ir import Node, Tensor
from onnxchain.loaders.graph.passes import FP16_MAX
from onnxchain.runners.tracing.submodels import SubmodelExtractor
from onnxchain.runners.tracing.trace import Trace, trace

_HEADROOM = 2.0
_MIN_NORMAL = 6.1e-5
_ADDITIVE_OPS = {"Add", "Concat", "Sub", "Sum", "Where"}
_ROUNDING_REASON = "its rounding error is among the largest contributions to the output error"
_FEEDING_REASON = "it feeds a node that amplifies rounding errors"
_WEIGHTS_REASON = "rounding its weights to float16 causes too much error"


class Diagnosis:
    """Finds the causes of a mixed-precision variant's error on one feed.

    `out_of_range`, `wrong_integer` and `largest_errors` each return more nodes to keep in float32, or none if that
    would not help. The last two need a call to `measure` first.
    """

    def __init__(self, reference: Trace, variant: Variant) -> None:
        self._reference = reference
        self._cutter = reference.cutter
        self._variant = variant
        self._errors: dict[Tensor, float] = {}
        self._own: dict[Tensor, float] = {}

    def out_of_range(self) -> dict[str, KeepReason]:
        """If any tensor overflows float16, return the producers and consumers of all that overflow or nearly do.

        This reads the float32 run, which shows every overflow at once. A float16 run shows only the first, then NaN.
        """
        cutter, found = self._cutter, dict[str, KeepReason]()
        tensors = [t for t in cutter.main.inputs if t.name in cutter.feed] + cutter.results(cutter.nodes)
        narrow = (t for t in tensors if self._still_fp16(_producer_and_consumers(t)))
        peaks = {t: self._peak(t) for t in narrow if is_float(self._reference, t)}
        if max(peaks.values(), default=0) > FP16_MAX:
            # A value that is near the limit on this feed may overflow on another.
            large = {tensor: peak for tensor, peak in peaks.items() if peak > FP16_MAX / _HEADROOM}
            keep = KeepReason(
                f"its values reach up to {max(large.values()):.2g}, and the float16 maximum is 65504", is_for_range=True
            )
            found = {name: keep for tensor in large for name in self._still_fp16(_producer_and_consumers(tensor))}
        return found

    def measure(self, simulation: SubmodelExtractor) -> None:
        """Run the simulated variant, and measure the total error and the own error of each tensor."""
        named = {tensor.name: tensor for tensor in self._cutter.results(self._cutter.nodes)}
        pairs = {t: named[t.name] for t in simulation.results(simulation.nodes) if t.name in named}
        candidate = trace(simulation, self._reference.memory, pairs)
        errors = {new: relative_error(self._reference[old], candidate[new]) for new, old in pairs.items()}
        own, _ = own_errors(self._reference, candidate, pairs, errors, {})
        self._errors, self._own = ({pairs[t]: error for t, error in each.items()} for each in (errors, own))

    def wrong_integer(self, outputs: Iterable[str]) -> dict[str, KeepReason]:
        """Return the nodes that lead to the first differing integer or boolean tensor computed without weights."""
        relevant = self._cutter.behind((self._cutter.main.tensors[name] for name in outputs), ())
        for tensor in self._cutter.results(relevant):
            if self._errors.get(tensor) and not is_float(self._reference, tensor):
                exact = {t for t in self._errors if not (self._errors[t] or is_float(self._reference, t))}
                nodes = self._cutter.behind([tensor], exact)
                if not any(map(self._has_weights, nodes)):
                    keep = KeepReason(f"it leads to {tensor.name!r}, the first integer or boolean that differs", True)
                    return dict.fromkeys(self._still_fp16(nodes), keep)
        return {}

    def largest_errors(self, outputs: Iterable[str], share: float, weights_too: bool) -> dict[str, KeepReason]:
        """Return the fewest nodes that account for the fraction `share` of the outputs' squared error."""
        blame, found, covered = self._blame(outputs), dict[str, KeepReason](), 0.0
        for tensor in sorted(blame, key=blame.__getitem__, reverse=True):
            if covered >= share * sum(blame.values()) or not blame[tensor]:
                break
            if remedy := self._remedy(tensor, weights_too):
                found |= remedy
                covered += blame[tensor]
        return found

    def _blame(self, outputs: Iterable[str]) -> Mapping[Tensor, float]:
        """Attribute the outputs' error to tensors by propagating it backwards through the graph.

        Each node takes the part that is its own error, and passes the rest to its inputs.
        """
        arriving: dict[Tensor, float] = defaultdict(float, {self._cutter.main.tensors[name]: 1.0 for name in outputs})
        blame = {}
        for tensor in reversed(self._cutter.results(self._cutter.nodes)):
            if not (amount := arriving[tensor]) or tensor.producer is None:
                continue
            shares = self._input_shares(tensor.producer)
            own, error = self._own.get(tensor, 0.0), self._errors.get(tensor, 0.0)
            if any(self._errors[source] == math.inf for source in shares):
                own_share = 0.0
            else:
                own_share = 1.0 if own >= error or not shares else (own / error) ** 2
            blame[tensor] = amount * own_share
            for source, part in shares.items():
                arriving[source] += amount * (1 - own_share) * part
        return blame

    def _input_shares(self, node: Node) -> dict[Tensor, float]:
        """Return the fraction of a node's inherited squared error that comes from each of its inputs."""
        sizes = {tensor: error for tensor in node.dependencies() if (error := self._errors.get(tensor))}
        if math.inf in sizes.values():
            sizes = {tensor: 1.0 for tensor, size in sizes.items() if size == math.inf}
        elif node.op in _ADDITIVE_OPS and len(sizes) > 1:  # these ops combine absolute errors, not relative ones
            sizes = {tensor: size * self._typical_magnitude(tensor) for tensor, size in sizes.items()}
        total = math.hypot(*sizes.values())
        return {tensor: (size / total) ** 2 for tensor, size in sizes.items()} if total else {}

    def _remedy(self, tensor: Tensor, weights_too: bool) -> dict[str, KeepReason]:
        """Return the cheapest fix not yet tried for the error of a tensor's producer.

        In order, the fixes keep in float32: the nodes around values that underflow, the node itself, the producers of
        its inputs, and its weights.
        """
        node = tensor.producer
        assert node is not None
        near = (t for t in (tensor, *node.dependencies()) if t in self._errors and is_float(self._reference, t))
        tiny = [t for t in near if 0 < self._peak(t) < _MIN_NORMAL]
        if names := self._still_fp16(other for t in tiny for other in _producer_and_consumers(t)):
            return dict.fromkeys(names, KeepReason("its values are too small for float16"))
        if node_key(node) in self._variant.fp16_nodes:
            return {node_key(node): KeepReason(_ROUNDING_REASON)}
        if names := self._still_fp16(source.producer for source in node.dependencies()):
            return dict.fromkeys(names, KeepReason(_FEEDING_REASON))
        present = self._variant.keeps.get(node_key(node))
        if weights_too and self._has_weights(node) and not (present and present.with_weights):
            return {node_key(node): KeepReason(_WEIGHTS_REASON, with_weights=True)}
        return {}

    def _still_fp16(self, nodes: Iterable[Node | None]) -> list[str]:
        """Return the keys of those nodes that still compute in float16."""
        return [node_key(node) for node in nodes if node is not None and node_key(node) in self._variant.fp16_nodes]

    def _has_weights(self, node: Node) -> bool:
        cutter = self._cutter
        sizes = (cutter.info(tensor).nbytes or 0 for tensor in node.dependencies() if cutter.is_constant(tensor))
        return bool(node.subgraphs) or max(sizes, default=0) >= SMALL_CONSTANT_BYTES

    def _peak(self, tensor: Tensor) -> float:
        value = self._reference[tensor]
        return float(np.abs(value).max(initial=0, where=np.isfinite(value)))

    def _typical_magnitude(self, tensor: Tensor) -> float:
        """Return a tensor's typical magnitude: the root mean square of a sample, ignoring huge mask values."""
        if not is_float(self._reference, tensor):
            return 1.0
        sample = np.abs(self._reference[tensor].ravel()[:: 1 + self._reference[tensor].size // 4099].astype(float))
        ordinary = sample[sample <= FP16_MAX]
        return float(np.sqrt(np.square(ordinary).mean())) if ordinary.size else FP16_MAX


def _producer_and_consumers(tensor: Tensor) -> list[Node | None]:
    """Return a tensor's producer and consumers. A consumer in a subgraph is replaced by its main-graph node."""
    return [tensor.producer, *(node.holder_in(tensor.scope.index.main) for node in tensor.readers)]
