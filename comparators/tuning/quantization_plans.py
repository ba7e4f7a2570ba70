"""The schemes that `AutoQuantize` tries for a model, the most promising first."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Mapping

from onnxchain.comparators.tuning.calibration import compensate_weights
from onnxchain.comparators.tuning.quantization_search import Plan
from onnxchain.comparators.tuning.quantize_static import calibrated, static_keys, table_keys
from onnxchain.comparators.tuning.quantize_weights import is_small_table
from onnxchain.loaders.graph import Graph, passes
from onnxchain.loaders.graph.passes import Dynamic, Grid, QuantizedWeights, Quantizer, Scheme, Static
from onnxchain.runners.inputs.spool import Spool


class Planner:
    """Makes the plans for one prepared graph. Each is made only when it is needed, since it takes a calibration."""

    def __init__(
        self, graph: Graph, kept: Collection[str], feeds: Spool, target: str, for_size: bool, reduce_range: bool | None
    ) -> None:
        self._reduce_range = reduce_range
        self._graph, self._kept, self._feeds, self._target, self._for_size = graph, kept, feeds, target, for_size
        layers = [layer for key, layer in passes.find_layers(graph).items() if key not in kept]
        self._layers = [layer for layer in layers if not is_small_table(layer)]
        # Convolutions with quantized weights alone are smaller, but slower.
        self._weighted = [layer for layer in self._layers if for_size or layer.kind != "conv"]
        self._exact = passes.weight_grids(self._weighted, 8, 32, target)

    def plans(self, is_decoder: bool) -> list[Callable[[], Plan]]:
        sizes = {
            kind: sum(each.shape[0] * each.shape[1] for each in self._layers if each.kind == kind)
            for kind in ("conv", "matrix")
        }
        four, eight = (functools.partial(self._weights, bits) for bits in (4, 8))
        static = [self._static] if static_keys(self._graph, self._kept, self._target) else []
        if is_decoder:  # one token at a time is bound by reading the weights
            return [four, eight]
        if sizes["conv"] > sizes["matrix"]:
            return [*static, *[eight] * self._for_size]
        if self._for_size:
            return [four, eight]
        return [*static, *[self._dynamic] * (self._target == "onnxruntime"), eight]

    def _copy(self, schemes: dict[str, Scheme]) -> Graph:
        graph = self._graph.copy()
        least = max(passes.least_opset(self._layers, each, self._target) for each in (schemes, self._exact))
        passes.raise_opset(graph, least, "which the quantized layers need")
        return graph

    def _weights(self, bits: int) -> Plan:
        grids = passes.weight_grids(self._weighted, bits, 32 if bits == 4 else 128, self._target)
        graph = self._copy(dict(grids))
        weights = QuantizedWeights(graph.weights)
        compensate_weights(graph, self._feeds, grids, weights)
        return Plan(f"{bits}-bit weights", graph, Quantizer(self._target, weights), grids, self._fallbacks(grids))

    def _dynamic(self) -> Plan:
        graph = self._copy({})
        scheme = Dynamic(reduce_range=passes.reduces_range(graph, self._reduce_range, self._target))
        schemes: dict[str, Scheme] = {layer.key: scheme for layer in self._layers if layer.kind != "conv"}
        return Plan(
            "dynamic int8",
            graph,
            Quantizer(self._target, QuantizedWeights(graph.weights)),
            schemes,
            self._fallbacks(schemes),
        )

    def _static(self) -> Plan:
        graph = self._copy({})
        scheme = Static(passes.reduces_range(graph, self._reduce_range, self._target))
        wanted = dict.fromkeys(static_keys(graph, self._kept, self._target), scheme)
        quantizer, schemes = calibrated(graph, self._feeds, wanted, "mse", self._target)
        schemes |= dict.fromkeys(table_keys(graph, self._kept), Grid())
        keys = (node.outputs[0].name for node in graph.index.main.running_order() if node.outputs)
        ordered = {key: schemes[key] for key in keys if key in schemes}
        return Plan("static int8", graph, quantizer, ordered, self._fallbacks(ordered))

    def _fallbacks(self, schemes: Mapping[str, Scheme]) -> dict[str, Scheme]:
        return {key: grid for key, grid in self._exact.items() if key in schemes and schemes[key] != grid}
