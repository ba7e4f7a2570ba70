"""A calibrated way to quantize a model, from which some layers can still be raised to a higher precision."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.passes.node_selection import Raised, require_raisable
from onnxchain.loaders.graph.passes.quantize.layers import find_layers
from onnxchain.loaders.graph.passes.quantize.quantizer import Quantizer
from onnxchain.loaders.graph.passes.quantize.scheme import Scheme
from onnxchain.loaders.graph.passes.quantize.weight_only import weight_schemes

_BLOCK_SIZE = 32


@dataclass(frozen=True)
class Plan:
    """A quantizing step makes one and applies it. A search tries it with several sets of raised layers."""

    graph: Graph
    """The prepared graph, still in floats."""
    quantizer: Quantizer
    schemes: Mapping[str, Scheme]
    """The scheme of each node, by key."""

    def fallbacks(self, with_convolutions: bool) -> dict[str, Scheme]:
        """Return 8-bit weights with float activations for the layers that have another scheme."""
        layers = (layer for key, layer in find_layers(self.graph).items() if key in self.schemes)
        chosen = [layer for layer in layers if with_convolutions or layer.kind != "conv"]
        exact = weight_schemes(chosen, 8, _BLOCK_SIZE, self.quantizer.target)
        return {key: scheme for key, scheme in exact.items() if scheme != self.schemes[key]}

    def raising(self, raised: Raised) -> dict[str, Scheme]:
        require_raisable(raised, self.schemes)
        exact = self.fallbacks(True) if "weights" in raised.values() else {}
        kept = {key: scheme for key, scheme in self.schemes.items() if raised.get(key) != "float"}
        return {key: exact.get(key, scheme) if key in raised else scheme for key, scheme in kept.items()}

    def quantized(self, schemes: Mapping[str, Scheme]) -> Graph:
        graph = self.graph.copy()
        self.quantizer.raise_opset(graph, schemes)
        self.quantizer.apply(graph, schemes)
        return graph

    def apply(self, raised: Raised | None) -> dict[str, Scheme]:
        """Quantize the plan's own graph, and return the schemes that it has got."""
        result = self.quantized(schemes := self.raising(raised or {}))
        self.graph.adopt(result.skeleton())
        self.graph.notes += result.notes
        return schemes
