"""Find the first submodule of a PyTorch reference whose own result differs, and the ONNX nodes made from it."""

from __future__ import annotations

import logging
import math
import re
from typing import Literal

import numpy as np

from onnxchain.comparators.culprit import Culprit, LayerError
from onnxchain.comparators.diff.changes import node_name
from onnxchain.comparators.locate.counterparts import ValueIndex
from onnxchain.comparators.locate.failing_case import FailingCase, NotLocatedError
from onnxchain.comparators.locate.layer_errors import is_float, layer_error, relative_error
from onnxchain.comparators.locate.ranking import is_layer
from onnxchain.comparators.locate.unfolding import original_name, place_of
from onnxchain.loaders.frameworks.torch_values import to_array
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.graph.ir import Node, Tensor
from onnxchain.runners.pytorch.recording import Value, record_module
from onnxchain.runners.pytorch.side import TorchSide
from onnxchain.runners.tracing.submodels import SubmodelExtractor
from onnxchain.runners.tracing.trace import trace

_log = logging.getLogger(__name__)
_NEAR = 0.3  # the largest error at which a tensor is taken for a value's counterpart
_NOISE = 1e-6  # the error of float32 rounding
_JUMP = 5  # the factor by which a submodule must raise the error to be at fault alone
_SCOPES_KEY = "pkg.torch.onnx.name_scopes"


def find_submodule(case: FailingCase, reference: TorchSide, memory: int) -> Culprit:
    """Return the culprit of a case whose reference is a PyTorch module."""
    return _SubmoduleSearch(case, reference, memory).find()


class _SubmoduleSearch:
    """Pairs each value of the module with the nearest tensor of the model.

    Many values have no tensor, since exporters and `Simplify` fuse nodes. Such a value is known to be right if a value
    that is computed from it is.
    """

    def __init__(self, case: FailingCase, reference: TorchSide, memory: int) -> None:
        self._case, self._modules = case, dict(reference.module.named_modules())
        _log.info("Recording the submodules of %s", reference.name)
        self._recording = record_module(reference, case.feed, memory // 8)
        self._cutter = cutter = SubmodelExtractor(case.candidate, case.candidate_feed, case.seed)
        self._trace = trace(cutter, memory // 2)
        self._index = ValueIndex(self._trace, cutter.fed_and_computed(), any_shape=True)
        self._pairs: dict[Value, Tensor] = {}
        self._errors: dict[Value, float] = {}
        self._inherited: dict[Value, float] = {}
        for value in self._recording.values:
            self._inherited[value] = max((self._errors.get(s, self._inherited[s]) for s in value.sources), default=0.0)
            array = self._recording.store[value]
            if found := self._index.nearest(array, _NEAR, keep=self._keep(array)):
                self._pairs[value], self._errors[value] = found
        self._right = {value for value, error in self._errors.items() if error <= case.limit}
        proving = self._right - self._faded()
        # Zeros, such as those of a mask, match by chance and prove nothing about the nodes before them.
        telling = [value for value in proving if value.sources and np.ptp(self._recording.store[value]) > 0]
        self._cleared_values = self._right | _ancestors(telling)
        self._cleared_nodes = set(cutter.behind((self._pairs[value] for value in telling), ()))

    def find(self) -> Culprit:
        last = [value for name in self._case.expected for value in self._recording.outputs[name]]
        reaching = _ancestors(last)
        wrong = [value for value in self._recording.values if value in reaching and value not in self._cleared_values]
        first = [value for value in wrong if value.sources <= self._cleared_values]
        located = [(value, tensor) for value in first if (tensor := self._counterpart(value))]
        if not located:
            tensor = self._cutter.main.tensors[next(iter(self._case.expected))]
            return self._culprit(next(iter(first + last), Value(("",), frozenset())), tensor, "node")
        value, tensor = next((pair for pair in located if pair[0].sources or pair[0] in self._pairs), located[0])
        value = self._past_fused_norm(value, tensor)
        if value not in self._pairs or self._pairs[value] is not tensor:
            return self._culprit(value, tensor, "node")
        # The error may start within the tolerance, and grow beyond it later.
        earlier = _ancestors([value])
        suspects = (v for v in self._pairs if v in earlier and self._errors[v] > self._errors[value] / 100)
        value = max(suspects, key=self._jump)
        return self._culprit(value, self._pairs[value], "node" if self._jump(value) > _JUMP else "drift")

    def _faded(self) -> set[Value]:
        """Return the values whose error has only faded to within the limit, which does not clear their sources."""
        carried: dict[Value, float] = {}
        for value in self._recording.values:
            inherited = min((carried[source] for source in value.sources if source in carried), default=math.inf)
            error = self._errors.get(value, inherited)
            if math.isfinite(error) and (error > self._case.limit or error > inherited / _JUMP):
                carried[value] = error
        return self._right.intersection(carried)

    def _jump(self, value: Value) -> float:
        floor = self._case.limit / 100 if self._case.limit > 1e-3 else _NOISE
        is_apparent = value in self._cleared_values and value not in self._right
        return 0 if is_apparent else self._errors[value] / max(self._true_inherited(value), floor)

    def _right_sources(self, value: Value) -> list[Value]:
        """Return the nearest earlier values that have a tensor which agrees."""
        pending = list(value.sources)
        for source in pending:
            pending += () if source in self._right else source.sources.difference(pending)
        return [source for source in pending if source in self._right]

    def _true_inherited(self, value: Value) -> float:
        return max((self._errors[source] for source in self._right_sources(value)), default=0.0)

    def _keep(self, array: Array) -> Array | None:
        """Return the check's mask if it fits a value's leading axes."""
        masks = (keep for keep in self._case.keeps.values() if keep is not None and keep.any())
        return next((keep for keep in masks if array.ndim == keep.ndim + 1 and array.shape[:-1] == keep.shape), None)

    def _counterpart(self, value: Value) -> Tensor | None:
        """Return the tensor that should have had a wrong value: by scope, else by value, else by its place."""
        array = self._recording.store[value]
        alike = self._index.like(array.shape)
        open_tensors = [tensor for tensor in alike if tensor.producer and tensor.producer not in self._cleared_nodes]
        scoped = [t for t in open_tensors if t.producer and _is_in_scope(t.producer, value.calls)]
        if (paired := self._pairs.get(value)) in (scoped or open_tensors):
            return paired
        if scoped:  # a submodule may be called several times, so take the end of its first run of nodes
            inside = {tensor.producer for tensor in scoped}
            return next((t for t in scoped if t.is_output or inside.isdisjoint(t.readers)), scoped[-1])
        sources = [self._pairs[source] for source in self._right_sources(value)]
        after = set(self._cutter.after(sources) or self._cutter.nodes)
        return next((tensor for tensor in open_tensors if tensor.producer in after), None)

    def _past_fused_norm(self, value: Value, tensor: Tensor) -> Value:
        """Of a layer and the batch norm that was folded into it, return the value of the one at fault.

        A wrong norm leaves each channel a straight line of the layer's true result. So does a factor on the layer's
        weights, but that keeps the lines' offsets.
        """
        following = [other for other in self._recording.values if value in other.sources]
        if len(following) != 1 or not hasattr(self._modules[following[0].calls[-1]], "running_var"):
            return value
        before, after = (self._recording.store[v] for v in (value, following[0]))
        if any(reader.op == "BatchNormalization" for reader in tensor.readers) or before.shape != after.shape:
            return value
        self._pairs.pop(value, None)
        self._errors[value] = relative_error(after, actual := self._trace[tensor].reshape(after.shape))
        x, y, z = (np.moveaxis(a, 1, 0).reshape(a.shape[1], -1).astype(float) for a in (before, after, actual))
        if (bias := getattr(self._modules[value.calls[-1]], "bias", None)) is not None and bias.shape == (len(x),):
            x -= to_array(bias).astype(float)[:, None]
        (_, right_offsets), (residual, offsets) = _fit_lines(x, y), _fit_lines(x, z)
        noise = np.linalg.norm(y - z) / 100
        if residual > noise or np.linalg.norm(offsets - right_offsets) * math.sqrt(x.shape[1]) < noise:
            return value
        self._errors[following[0]] = self._errors[value]
        self._pairs.pop(following[0], None)
        return following[0]

    def _culprit(self, value: Value, tensor: Tensor, kind: Literal["node", "drift"]) -> Culprit:
        name = value.calls[-1]
        right = {self._pairs[v] for v in self._right if v in self._pairs and v is not value} - {tensor}
        behind = self._cutter.behind([tensor], right)
        behind = [node for node in behind if node not in self._cleared_nodes] or behind
        nodes = [node for node in behind if _is_in_scope(node, value.calls)] or behind
        if not nodes:
            raise NotLocatedError("no node computes the output that differs")
        computing = [n for n in nodes if any(is_float(self._trace, t) for t in n.outputs if t in self._trace)] or nodes
        node = next(filter(is_layer, reversed(computing)), computing[-1])
        kind_name, error = type(self._modules[name]).__name__, self._errors.get(value)
        if error is None and value in self._recording.store:
            array = self._recording.store[value]
            actual = self._trace[tensor]
            error = relative_error(array, actual.reshape(array.shape) if actual.size == array.size else actual)
        subject = f"the submodule {name!r} ({kind_name})" if name else f"the code of {kind_name}.forward"
        reason = f"{subject} gives another result in PyTorch, though its inputs agree"
        if any(True for _ in self._modules[name].children()):
            reason += ". Its own code differs, not that of a submodule: tracing may have frozen a branch or a size"
        if kind == "drift":
            reason = f"no single submodule is at fault: small errors accumulate, and grow the most in {subject}"
        return Culprit(
            node=place_of(node).node,
            op_type=node.op_type,
            tensor=original_name(tensor if tensor.producer is node else node.outputs[0]),
            kind=kind,
            reason=reason,
            feed=self._case.number,
            own_error=error,
            inherited_error=self._true_inherited(value),
            path=tuple(place_of(node).path),
            module=name,
            module_class=kind_name,
            module_nodes=tuple(place_of(n).node or node_name(n) for n in nodes),
            layers=self._layers(),
        )

    def _layers(self) -> tuple[LayerError, ...]:
        real = {t: v for v, t in self._pairs.items() if v in self._right or v not in self._cleared_values}
        return tuple(
            layer_error(tensor, self._errors[value], max(self._errors[value] - self._inherited[value], 0))
            for tensor, value in real.items()
            if tensor.producer
        )


def _ancestors(values: list[Value]) -> set[Value]:
    """Return some values and all that they are computed from."""
    found, pending = set(values), list(values)
    for value in pending:
        pending += value.sources - found
        found |= value.sources
    return found


def _fit_lines(x: Array, y: Array) -> tuple[float, Array]:
    """Fit a line to each row. Return the size of what is left over, and the offsets."""
    dx, dy = x - x.mean(1, keepdims=True), y - y.mean(1, keepdims=True)
    slopes = (dx * dy).sum(1) / np.maximum((dx * dx).sum(1), 1e-300)
    return float(np.linalg.norm(dy - slopes[:, None] * dx)), y.mean(1) - slopes * x.mean(1)


def _is_in_scope(node: Node, calls: tuple[str, ...]) -> bool:
    """Return whether the exporter says that a node comes from a submodule's own code. It may have wrapped the root."""
    if scopes := next((entry.value for entry in node.proto.metadata_props if entry.key == _SCOPES_KEY), None):
        return bool(re.search(rf"['.]{re.escape(calls[-1])}', '[^']*'\]$", scopes))
    # TorchScript names a call after the module's attribute and any list indexes, and numbers repeated calls.
    parts = [re.escape(re.sub(r".*\.(?=[^.\d][^.]*(\.\d+)*$)", "", name)) + r"(_\d+)?" for name in calls[1:]]
    return bool(parts and re.search("/" + "/".join(parts) + "/[^/]+$", node.name))
