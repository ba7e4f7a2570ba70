"""`ConvertOpset`: convert a model to another opset version."""

from __future__ import annotations

from dataclasses import dataclass

import onnx

from onnxchain.errors import InputError
from onnxchain.loaders.base import CheckedTransform, immediate
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.passes import change_opset, lost_kernel, lowest_ir_version, set_ir_version


@dataclass(frozen=True)
class ConvertOpset(CheckedTransform):
    """Convert a model to a higher or a lower opset. Local functions are inlined.

    Ops that the target lacks, such as LayerNormalization, Gelu or Attention, are spelt out with simpler ones. If a node
    cannot be expressed at all, the step fails and names it.
    """

    opset: int
    """The target opset version of the default ONNX domain."""
    ir_version: int | None = None
    """The IR version to declare. The default is the lowest that fits, since a runtime refuses one newer than itself."""

    def transform(self, graph: Graph) -> None:
        if not 1 <= self.opset <= onnx.defs.onnx_opset_version():
            raise InputError(f"opset must be from 1 to {onnx.defs.onnx_opset_version()}, not {self.opset}.")
        graph.validate()
        if loss := lost_kernel(graph, self.opset):
            graph.warn(loss)
        change_opset(graph, self.opset)
        lowest = lowest_ir_version(graph.snapshot())
        if self.ir_version is not None and not lowest <= self.ir_version <= onnx.IR_VERSION:
            raise InputError(
                f"for this model, ir_version must be from {lowest} to {onnx.IR_VERSION}, not {self.ir_version}."
            )
        set_ir_version(graph, self.ir_version or lowest)


convert_opset = immediate(ConvertOpset)
