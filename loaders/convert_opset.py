"""`ConvertOpset`: convert a model to another opset version."""

from __future__ import annotations

import re
from dataclasses import dataclass

from onnx import GraphProto, ModelProto, defs, helper, version_converter

from onnxchain.errors import InputError, StepError, one_line
from onnxchain.loaders.base import Transform, immediate
from onnxchain.loaders.graph import Graph, protos
from onnxchain.loaders.graph.analysis import TRUST_DECLARATIONS, Analysis, declare_all
from onnxchain.loaders.graph.io import restore_annotations
from onnxchain.loaders.graph.ir import edits
from onnxchain.loaders.graph.passes import checker_error, fix_after_conversion, fix_before_conversion, inline_functions


@dataclass(frozen=True)
class ConvertOpset(Transform):
    """Convert a model to another opset version with ONNX's version converter. Local functions are inlined."""

    opset: int
    """The target opset version of the default ONNX domain."""

    def transform(self, graph: Graph) -> None:
        if not 1 <= self.opset <= defs.onnx_opset_version():
            raise InputError(f"opset must be from 1 to {defs.onnx_opset_version()}, not {self.opset}.")
        graph.validate()
        old = graph.opsets.get("", self.opset)
        if old == self.opset:
            return
        inline_functions(graph)
        was_valid, original = checker_error(graph) is None, graph.skeleton()
        fix_before_conversion(graph, old, self.opset)
        # The converter relies on declared shapes, so they must be correct.
        declare_all(Analysis(graph.index, TRUST_DECLARATIONS))
        min_ir_version = helper.find_min_ir_version_for([helper.make_opsetid("", self.opset)])
        if min_ir_version >= 4:
            edits.allow_unlisted_initializers(graph.index)
        graph.index.edited = True
        model = graph.skeleton()
        try:
            converted = version_converter.convert_version(model, self.opset)
        except Exception as error:
            reason = re.sub(r".*Assertion `.*?` failed: ", "", one_line(error))
            raise StepError(f"cannot go from opset {old} to {self.opset}: {reason}") from error
        model.ir_version = max(model.ir_version, min_ir_version)
        graph.adopt(_merge_converted(original, model, converted))
        fix_after_conversion(graph, old, self.opset)
        if was_valid and (problem := checker_error(graph)):
            raise StepError(f"cannot go from opset {old} to {self.opset}: {problem}")


convert_opset = immediate(ConvertOpset)


def _merge_converted(original: ModelProto, model: ModelProto, converted: ModelProto) -> ModelProto:
    """Copy the converted nodes, initializers and opset imports into `model`, and return it.

    The converter's own result cannot be used, because it drops much of the rest of the model.
    """
    for field in ("node", "initializer", "input"):
        if field != "input" or model.ir_version < 4:
            model.graph.ClearField(field)
            getattr(model.graph, field).extend(getattr(converted.graph, field))
    model.graph.ClearField("output")
    model.graph.output.extend(original.graph.output)
    _prune_value_info(model.graph, {info.name for info in original.graph.value_info})
    for node in protos.walk_nodes(model.graph.node):
        for _, body in protos.subgraphs(node):
            _prune_value_info(body, set())
    model.ClearField("opset_import")
    model.opset_import.extend(converted.opset_import)
    restore_annotations(original, model)
    return model


def _prune_value_info(graph: GraphProto, names: set[str]) -> None:
    """Drop the `value_info` that was added only for the converter. Keep that of `names` and of custom ops' outputs."""
    custom = {name for node in graph.node if node.domain for name in node.output}
    kept = [info for info in graph.value_info if info.name in names or info.name in custom]
    graph.ClearField("value_info")
    graph.value_info.extend(kept)
