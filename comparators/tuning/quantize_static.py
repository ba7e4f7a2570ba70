"""The `QuantizeStatic` step."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import get_args

from onnxchain.comparators.latency import Workload, measure_latency
from onnxchain.comparators.tuning.observation import CalibrationFeeds
from onnxchain.errors import InputError, OnnxchainError, counted, listed
from onnxchain.loaders.base import CheckedTransform, immediate
from onnxchain.loaders.graph import Graph, graph_size
from onnxchain.loaders.graph.passes import Raised, quantize
from onnxchain.loaders.graph.passes.quantize import Method
from onnxchain.loaders.graph.target import ActivationType, Target, TargetLike, TargetSource, as_target
from onnxchain.runner_types import load_backend
from onnxchain.runners.base import Backend, BackendLike, as_backend
from onnxchain.runners.inputs.feeds import Feed, adapt_to
from onnxchain.runners.inputs.spec import InputsLike, as_inputs
from onnxchain.runners.side import ModelSide

_SLOWER, _LEAST_SECONDS = 1.05, 1e-4
_MAX_TIMED = 500 * 10**6
"""A larger model is not loaded whole just to be timed."""


@dataclass(frozen=True)
class _Calibrated(quantize.Plan):
    example: Feed


@dataclass(frozen=True)
class QuantizeStatic(CheckedTransform):
    """Quantize weights and activations, as QuantizeLinear and DequantizeLinear nodes that the target fuses.

    This is what makes a convolutional network fast. The step folds constants and batch norms, moves the outliers of
    activations into the weights, measures each range on real feeds, and rounds weights so that their errors cancel.
    Local functions are inlined.
    """

    inputs: InputsLike = None
    """Real feeds to calibrate on. A few dozen are enough."""
    method: Method = "mse"
    """How a range is chosen: `mse` clips where the error is least, `percentile` at 99.999%, and `minmax` not at all."""
    target: TargetLike = "onnxruntime"
    """The runner that the result is for, which decides its form."""
    keep_nodes: Sequence[str] | None = None
    """Nodes to leave unquantized. Each entry is a name or pattern that matches a node or one of its outputs."""
    keep_ops: Sequence[str] | None = None
    """Op types to leave unquantized."""
    reduce_range: bool | None = None
    """Whether weights get only 7 bits, which x86 CPUs without VNNI need. By default they do, if the target may
    be such a CPU."""
    runner: BackendLike = None
    """The runner of the float model, for one that needs custom ops or a GPU. The default is ONNX Runtime on the CPU."""
    activation_type: ActivationType | None = None
    """The type of the activations. The default is the target's: `uint16` for `qnn`. A CPU runs 16 bits in floats."""
    integer_io: bool | None = None
    """Whether the inputs and outputs beside quantized nodes become integers, as an NPU wants them. The default is the
    target's: true for `qnn`."""
    hold_out: bool = False
    """Whether to calibrate on only half of the feeds, as the searches do, so that the others can confirm the result."""
    raise_nodes: Raised | None = None
    """Layers that are calibrated with the others, but keep a higher precision. It maps a node's first output to
    `weights`, for 8-bit weights with float activations, or to `float`. `optimize` writes it into a recipe."""

    def transform(self, graph: Graph) -> None:
        if (plan := self.plan(graph)) is None:
            return
        original, layers = graph.copy(), set(quantize.find_layers(graph))
        graph.notes.append(f"quantized {counted(len(layers & plan.apply(self.raise_nodes).keys()), 'layer')}")
        if slowdown := self._slowdown(original, graph, plan.example):
            graph.warn(
                f"the result takes {slowdown:.1f} times as long as the float model on this machine. "
                "`onnxchain optimize` finds the fastest form"
            )
        if plan.quantizer.target.integer_io:
            quantize.write_integer_io(graph)

    def plan(self, graph: Graph) -> _Calibrated | None:
        """Prepare and calibrate a graph, and return how to quantize it."""
        if self.method not in get_args(Method):
            raise InputError(f"method must be one of {listed(get_args(Method))}, not {self.method!r}.")
        if self.inputs is None:
            raise InputError("give inputs: real feeds to calibrate on, such as {files: calib/} or {images: ...}.")
        quantizer = quantize.Quantizer(graph, self._target())
        kept = quantize.prepare_static(graph, quantizer.target, self.keep_ops, self.keep_nodes)
        if not (covered := quantize.static_nodes(graph, kept, quantizer.target)).keys:
            is_half = any(layer.dtype.itemsize == 2 for layer in quantize.find_layers(graph).values())
            graph.notes.append(
                quantize.nothing_to_quantize(graph) + (". Start from the float32 model" if is_half else "")
            )
            return None
        feeds = CalibrationFeeds.read(graph, as_inputs(self.inputs), as_backend(self.runner), self.hold_out)
        choices = self.method, self.reduce_range
        schemes = quantize.static_schemes(graph, kept, covered, feeds.observe, quantizer, *choices)
        keys = {*schemes, *kept, *covered.keys}
        quantize.warn_of_float_weights(graph, [n for n in graph.nodes() if n.outputs and n.outputs[0].name in keys])
        return _Calibrated(graph, quantizer, schemes, feeds.example)

    def _slowdown(self, original: Graph, result: Graph, feed: Feed) -> float | None:
        """Return how many times as long a result takes, if it is clearly slower on a target that is this CPU."""
        target = load_backend(self.target, TargetSource)
        if (
            not isinstance(target, Backend)
            or target.target().device != "cpu"
            or graph_size(original).bytes > _MAX_TIMED
        ):
            return None
        sides = (ModelSide("the model", graph, target.on_one_thread()) for graph in (original, result))
        before, after = ((side, Workload([adapt_to(feed, side.inputs | side.optional_inputs)])) for side in sides)
        try:
            latency = measure_latency(before, after, _SLOWER, 0, by_cpu_time=not target.is_isolated)
        except OnnxchainError:  # the target need not be installed
            return None
        return latency.ratio if latency.low > _SLOWER and latency.candidate_seconds > _LEAST_SECONDS else None

    def _target(self) -> Target:
        target = as_target(self.target)
        kind = self.activation_type or target.activation_type
        if kind not in get_args(ActivationType):
            raise InputError(f"activation_type must be one of {listed(get_args(ActivationType))}, not {kind!r}.")
        if target.symmetric_activations and kind != target.activation_type:
            raise InputError(f"{target.name} takes only {target.activation_type} activations.")
        integer_io = target.integer_io if self.integer_io is None else self.integer_io
        edits_integers = target.edits_integers and kind.endswith("8") and not integer_io
        return replace(target, activation_type=kind, integer_io=integer_io, edits_integers=edits_integers)


quantize_static = immediate(QuantizeStatic)
