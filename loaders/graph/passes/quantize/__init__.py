"""Quantization of a graph: finding its layers, rounding their weights, and writing the form that a backend fuses."""

from typing import TYPE_CHECKING

from onnxchain import _lazy

if TYPE_CHECKING:
    from onnxchain.loaders.graph.passes.quantize.calibration import (
        Watcher as Watcher,
        compensate_weights as compensate_weights,
    )
    from onnxchain.loaders.graph.passes.quantize.dynamic import FUSED_OPS as FUSED_OPS, Dynamic as Dynamic
    from onnxchain.loaders.graph.passes.quantize.float_layers import (
        kept_nodes as kept_nodes,
        warn_of_float_weights as warn_of_float_weights,
    )
    from onnxchain.loaders.graph.passes.quantize.integer_io import (
        integer_ports as integer_ports,
        with_float_io as with_float_io,
        write_integer_io as write_integer_io,
    )
    from onnxchain.loaders.graph.passes.quantize.layers import (
        Layer as Layer,
        find_layers as find_layers,
        nothing_to_quantize as nothing_to_quantize,
        prepare_for_quantizing as prepare_for_quantizing,
    )
    from onnxchain.loaders.graph.passes.quantize.outliers import separate_outliers as separate_outliers
    from onnxchain.loaders.graph.passes.quantize.plan import Plan as Plan
    from onnxchain.loaders.graph.passes.quantize.quantizer import Quantizer as Quantizer
    from onnxchain.loaders.graph.passes.quantize.rounding import Grid as Grid
    from onnxchain.loaders.graph.passes.quantize.scheme import Scheme as Scheme, weight_bits as weight_bits
    from onnxchain.loaders.graph.passes.quantize.static import (
        prepare_static as prepare_static,
        static_nodes as static_nodes,
        static_schemes as static_schemes,
    )
    from onnxchain.loaders.graph.passes.quantize.statistics import Method as Method
    from onnxchain.loaders.graph.passes.quantize.weight_only import weight_schemes as weight_schemes
else:
    __getattr__, __dir__ = _lazy.attach(__name__)
