"""Telling the noise of float arithmetic from a fault.

Two backends add in another order, and approximate a sigmoid in other ways. That is tiny, unless the model amplifies it
or an output is near zero. So the reference is run with such noise after each node, to see how far each value moves.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from onnx import TensorProto, helper

from onnxchain.comparators.reference.baseline import Outputs
from onnxchain.comparators.rounding.disturbance import uniform_noise
from onnxchain.errors import BackendError, InputError
from onnxchain.loaders.graph import Graph, dtypes
from onnxchain.loaders.graph.analysis import TRUST_DECLARATIONS, Analysis
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.graph.ir import Node, Port, Tensor, edits, op_traits, stored_value
from onnxchain.loaders.graph.passes import NodeBuilder, inline_functions
from onnxchain.runners.base import BaseRunner
from onnxchain.runners.inputs.feeds import Feed, adapt_to
from onnxchain.runners.onnxrt import OnnxrtBackend
from onnxchain.runners.precision import Precision
from onnxchain.runners.random_ops import seeded
from onnxchain.runners.side import ModelSide

_UNIT = {Precision.FP32: 2.0**-23, Precision.FP16: 2.0**-11, Precision.BF16: 2.0**-8}
"""The largest relative error of one operation. In float32, sums and approximations make that two roundings."""
_SATURATING = {"Sigmoid", "Tanh", "Erf", "HardSigmoid", "Sin", "Cos"}
"""Ops that backends compute with an absolute error, however small the result is."""
_EXACT = op_traits.SELECTIONS | {
    "Abs",
    "Cast",
    "Ceil",
    "Clip",
    "Concat",
    "Floor",
    "Max",
    "MaxPool",
    "Min",
    "Neg",
    "Pad",
    "Relu",
    "Round",
    "Sign",
    "Where",
}
_GAINS = (1.0, -1.0, 0.8, -0.8)
"""One for each draw. They differ because a model with random ops has to start anew, which repeats the noise."""
_SLACK = 8
"""A value may be off by this many times the most that it has moved in a draw."""
GAIN = "noise_gain"


def data_tensors(graph: Graph) -> set[Tensor]:
    """Return the tensors that follow from float inputs or weights, as opposed to sizes, positions and masks."""
    ports = (port for scope in graph.index.main.walk() for port in scope.input_ports)
    types = {port.tensor: port.info.type.tensor_type.elem_type for port in ports if "mask" not in port.tensor.name}
    found = {t for t, kind in types.items() if dtypes.is_known(kind) and dtypes.is_float(dtypes.to_numpy(kind))}
    for node in graph.index.main.running_order():
        has_weight = op_traits.layer_kind(node.op_type) and (node.op != "Gather" or _is_table(node.inputs[0]))
        if has_weight or node.subgraphs or (node.op not in ("Shape", "Size") and not found.isdisjoint(node.inputs)):
            found.update(filter(None, node.outputs))
    return found


def _is_table(tensor: Tensor) -> bool:
    return (stored := stored_value(tensor)) is not None and len(stored.dims) > 1


def add_noise(graph: Graph, precision: Precision, random: np.random.Generator, short_sums: bool = False) -> None:
    """Disturb what each node computes, and what each layer reads. The new input `GAIN` scales the noise.

    With `short_sums`, a layer rounds after each product that it adds, so its error grows with the root of their number.
    """
    analysis, data, main = Analysis(graph.index, TRUST_DECLARATIONS), data_tensors(graph), graph.index.main
    data = {tensor for tensor in data if analysis[tensor].dtype == TensorProto.FLOAT and not analysis[tensor].container}
    gain = edits.new_tensor(main, GAIN)
    edits.set_inputs(main, [*main.input_ports, Port(gain, helper.make_tensor_value_info(GAIN, TensorProto.FLOAT, []))])

    def disturbed(new: NodeBuilder, tensor: Tensor, is_absolute: bool = False, roundings: float = 1) -> Tensor:
        def noise(unit: float) -> Tensor:
            return new.op("Mul", uniform_noise(new, tensor, unit, random), gain)

        # A factor near 1 could not hold so small a change. The limit keeps infinities what they are.
        size = new.op("Min", new.op("Abs", tensor), new.constant(1e30, np.float32))
        result = new.op("Add", tensor, new.op("Mul", size, noise(_UNIT[precision] * math.sqrt(roundings))))
        return new.op("Add", result, noise(_UNIT[Precision.FP32])) if is_absolute else result

    nodes = [node for node in graph.nodes() if node.op not in _EXACT and not node.subgraphs]
    terms = {node: _terms_of_sum(node, analysis) for node in nodes} if short_sums else {}
    for node in nodes:
        new = NodeBuilder(node.scope, "noise")
        if op_traits.layer_kind(node.op_type) and node.inputs[0] in data:
            edits.set_input(node, 0, disturbed(new, node.inputs[0]))
        if (result := node.outputs[0]) in data:
            edits.set_output(node, 0, edits.new_tensor(node.scope, f"{result.name}_exact"))
            noisy = disturbed(new, node.outputs[0], node.op in _SATURATING, 1 + terms.get(node, 0) / 2)
            # Noise must not give a result a sign that it cannot have, which would make a root or a logarithm NaN.
            edits.add_node(node.scope, "Abs" if node.op.endswith("Sigmoid") else "Identity", [noisy], [result])


def _terms_of_sum(node: Node, analysis: Analysis) -> int:
    """Return how many products a layer adds up for each result, or 0 if that is not known."""
    if (kind := op_traits.layer_kind(node.op_type)) not in ("conv", "matrix"):
        return 0
    first, second = (analysis[tensor].shape or (None, None) for tensor in node.inputs[:2])
    sizes = [node.attribute("K", None), first[0 if node.attribute("transA") else -1]]
    sizes.append(second[-1 if node.attribute("transB") or len(second) < 2 else -2])
    if kind == "conv":
        return math.prod(size if isinstance(size, int) else 0 for size in second[1:])
    return next((size for size in sizes if isinstance(size, int)), 0)


def measuring_backend(side: ModelSide) -> OnnxrtBackend:
    """Return ONNX Runtime's CPU provider, with the custom ops that a side needs, and without fusions that round."""
    libraries = side.backend.custom_op_libraries if isinstance(side.backend, OnnxrtBackend) else None
    return OnnxrtBackend(optimization_level="basic", custom_op_libraries=libraries)


class FloatNoise:
    """Measures how far noise of one precision moves a model's outputs. Close it after use."""

    def __init__(self, model: ModelSide, precision: Precision, seed: int) -> None:
        self._model, self._precision, self._seed = model, precision, seed
        self._runner: BaseRunner | None = None

    def close(self) -> None:
        if self._runner is not None:
            self._runner.deactivate()
        self._runner = None

    def spreads(self, feed: Feed) -> Iterator[dict[str, Array]]:
        """After each draw, yield how far each value of the float outputs has moved. Stop if the model does not run."""
        with suppress(BackendError, InputError):
            exact, found = self._run(feed, 0.0), dict[str, Array]()
            for outputs in (self._run(feed, gain) for gain in _GAINS):
                for name, value in outputs.items():
                    if isinstance(value, np.ndarray) and value.dtype.kind == "f" and value.shape == exact[name].shape:
                        with np.errstate(invalid="ignore"):
                            moved = np.nan_to_num(np.abs(value - exact[name]), posinf=0)
                        found[name] = np.maximum(found.get(name, 0), moved)
                yield dict(found)

    @functools.cached_property
    def _noisy(self) -> ModelSide:
        graph = seeded(self._model.graph, self._seed).copy()
        inline_functions(graph)
        add_noise(graph, self._precision, np.random.default_rng(self._seed))
        return ModelSide("the reference with noise", graph, measuring_backend(self._model))

    def _run(self, feed: Feed, gain: float) -> Outputs:
        if len(self._model.noise) > 1:
            self.close()
        self._runner = self._runner or self._noisy.start([], self._seed)
        inputs = self._noisy.inputs | self._noisy.optional_inputs
        return self._runner.infer(adapt_to(feed | {GAIN: np.array(gain, np.float32)}, inputs), check_inputs=False)


def without_noise(reference: Array, candidate: Array, spread: Array) -> Array:
    """Return the candidate with each value moved towards the reference, by as much as noise explains."""
    if spread.ndim > 1:  # a few draws leave some values unmoved by chance, unlike their row and their column
        by_row, by_column = (np.sqrt(np.square(spread, dtype=float).mean(axis, keepdims=True)) for axis in (-1, -2))
        spread = np.maximum(spread, np.minimum(by_row, by_column) / 2)
    with np.errstate(invalid="ignore"):
        gap = np.nan_to_num(candidate.astype(float) - reference, posinf=0, neginf=0)
    return np.asarray(
        candidate - np.clip(gap, -_SLACK * spread, _SLACK * spread), np.result_type(reference, np.float32)
    )
