"""The `QuantizeStatic` step."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from onnxchain.comparators.tuning.calibration import calibrate
from onnxchain.comparators.tuning.observation import calibration_feeds
from onnxchain.comparators.tuning.quantize_weights import is_small_table
from onnxchain.errors import InputError, listed
from onnxchain.loaders.base import Transform, immediate
from onnxchain.loaders.graph import Graph, passes
from onnxchain.loaders.graph.passes import Method, Quantizer, Scheme, Static, Target
from onnxchain.runners.inputs.spec import InputsLike, as_inputs, has_real_feeds
from onnxchain.runners.inputs.spool import Spool


@dataclass(frozen=True)
class QuantizeStatic(Transform):
    """Quantize weights and activations to 8 bits, as QuantizeLinear and DequantizeLinear nodes that the target fuses.

    This is what makes a convolutional network fast. The step folds constants and batch norms, moves the outliers of
    activations into the weights, measures each range on real feeds, and rounds weights so that their errors cancel.
    Local functions are inlined.
    """

    inputs: InputsLike = None
    """Real feeds to calibrate on. A few dozen are enough."""
    method: Method = "mse"
    """How a range is chosen: `mse` clips where the error is least, `percentile` at 99.999%, and `minmax` not at all."""
    target: Target = "onnxruntime"
    """The backend that the result is for, which decides its form."""
    keep_nodes: Sequence[str] | None = None
    """Nodes to leave unquantized. Each entry is a name or pattern that matches a node or one of its outputs."""
    keep_ops: Sequence[str] | None = None
    """Op types to leave unquantized."""
    reduce_range: bool | None = None
    """Whether weights get only 7 bits, which x86 CPUs without VNNI need. The default suits this CPU."""

    def transform(self, graph: Graph) -> None:
        if self.method not in passes.METHODS:
            raise InputError(f"method must be one of {listed(passes.METHODS)}, not {self.method!r}.")
        if self.inputs is None:
            raise InputError("give inputs: real feeds to calibrate on, such as {files: calib/} or {images: ...}.")
        kept = prepare_static(graph, self.target, self.keep_ops, self.keep_nodes)
        if not (keys := static_keys(graph, kept, self.target)):
            is_half = any(layer.dtype.itemsize == 2 for layer in passes.find_layers(graph).values())
            graph.notes.append(passes.nothing_to_quantize(graph) + ". Start from the float32 model" * is_half)
            return
        if not has_real_feeds(inputs := as_inputs(self.inputs)):
            graph.notes.append("warns: the ranges come from generated feeds, and will not suit real data")
        wanted = dict.fromkeys(keys, Static(passes.reduces_range(graph, self.reduce_range, self.target)))
        quantizer, schemes = calibrated(graph, calibration_feeds(graph, inputs), wanted, self.method, self.target)
        layers = passes.find_layers(graph)
        schemes |= {key: passes.Grid() for key in table_keys(graph, kept)}
        quantizer.apply(graph, schemes)
        graph.notes.append(f"quantized {len(layers.keys() & schemes)} layers")


quantize_static = immediate(QuantizeStatic)


def prepare_static(
    graph: Graph, target: str, keep_ops: Sequence[str] | None, keep_nodes: Sequence[str] | None
) -> set[str]:
    """Fold what would come between a layer and its quantization. Return the keys of the nodes that the user keeps."""
    passes.prepare_for_quantizing(graph, target)
    kept = passes.select_nodes(graph, keep_ops, keep_nodes)
    for node in kept:  # a layer keeps its name as it absorbs a batch norm, but not that of its output
        node.name = node.name or graph.index.fresh_node_name(node.op_type)
    names = {node.name for node in kept}
    if any(layer.dtype.itemsize == 4 for layer in passes.find_layers(graph).values()):
        passes.raise_opset(graph, 13, "which a scale for each channel needs")
        notes, wanted = len(graph.notes), ("drop_identity", "fold_batch_norm", "fold_pad")
        passes.simplify_model(graph, [name for name in (*passes.RULES, *passes.PASSES) if name not in wanted])
        del graph.notes[notes:]
    return {node.outputs[0].name for node in graph.nodes() if node.name in names and node.outputs}


def static_keys(graph: Graph, kept: Collection[str], target: str) -> list[str]:
    """Return the keys of the nodes that static quantization covers."""
    layers = [
        layer
        for key, layer in passes.find_layers(graph).items()
        if key not in kept and layer.kind != "table" and layer.dtype.itemsize == 4
    ]
    between = (node.outputs[0].name for node in passes.nodes_between(graph, layers, target))
    return [*(layer.key for layer in layers), *(key for key in between if key not in kept)]


def table_keys(graph: Graph, kept: Collection[str]) -> list[str]:
    """Return the keys of the embeddings that are worth storing in 8 bits beside statically quantized layers."""
    tables = (layer for key, layer in passes.find_layers(graph).items() if layer.kind == "table" and key not in kept)
    return [layer.key for layer in tables if layer.dtype.itemsize == 4 and not is_small_table(layer)]


def calibrated(
    graph: Graph, feeds: Spool, wanted: Mapping[str, Static], method: Method, target: str
) -> tuple[Quantizer, dict[str, Scheme]]:
    """Smooth and calibrate a graph. Return its quantizer, and the `wanted` schemes of the nodes that a feed reached."""
    quantizer = calibrate(graph, feeds, wanted, method, target)
    nodes, ranges = (
        [n for n in graph.nodes() if n.outputs and n.outputs[0].name in wanted],
        quantizer.calibration.ranges,
    )
    missed = [node for node in nodes if any(t.name not in ranges for t in passes.activations([node], target))]
    if missed:
        names = [node.name or node.outputs[0].name for node in missed]
        graph.notes.append(f"left {listed(names, 3)} in floats, since no feed ran there")
    return quantizer, {node.outputs[0].name: wanted[node.outputs[0].name] for node in nodes if node not in missed}
