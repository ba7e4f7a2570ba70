"""`QuantizeDynamic`: dynamic quantization with ONNX Runtime's quantizer."""

from __future__ import annotations

import logging
import tempfile
from collections import Counter
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from onnx import TensorProto

from onnxchain.arguments import as_list
from onnxchain.errors import InputError, StepError, did_you_mean, listed
from onnxchain.loaders.base import Transform, immediate
from onnxchain.loaders.graph import Graph, ort, protos
from onnxchain.loaders.graph.io import WeightLayout, read_model, write_model
from onnxchain.loaders.graph.ir import edits
from onnxchain.loaders.graph.passes import new_type_conflict, select_nodes


@dataclass(frozen=True)
class QuantizeDynamic(Transform):
    """Apply dynamic quantization: store weights in 8 bits, and quantize activations at run time.

    The step uses ONNX Runtime's quantizer, which loads all weights into memory. Run `FoldConstants` first, because the
    quantizer only finds weights that are direct inputs of a node.
    """

    weight_type: Literal["int8", "uint8"] | None = None
    """The type of the quantized weights, `int8` or `uint8`. The default is `int8`."""
    per_channel: bool | None = None
    """If True, use one scale per output channel instead of one per tensor, which is more accurate."""
    reduce_range: bool | None = None
    """If True, quantize weights to 7 bits, which avoids saturation on CPUs without VNNI."""
    op_types: Sequence[str] | None = None
    """The op types to quantize. The default is all that the quantizer supports."""
    keep_nodes: Sequence[str] | None = None
    """The names of nodes to leave unquantized."""

    def transform(self, graph: Graph) -> None:
        graph.validate()
        ort.runtime()
        from onnxruntime.quantization import QuantType, quantize_dynamic, registry

        self._check_arguments(graph, registry.IntegerOpsRegistry)
        edits.allow_unlisted_initializers(graph.index)
        defaults = [tensor.name for tensor in graph.index.main.inputs if tensor.is_stored]
        with tempfile.TemporaryDirectory(prefix="onnxchain-") as folder, _silence_root_logger():
            source, target = Path(folder, "float.onnx"), Path(folder, "quantized.onnx")
            write_model(graph, source, WeightLayout(data_name=""))
            quantize_dynamic(
                source,
                target,
                op_types_to_quantize=as_list(self.op_types) or None,
                per_channel=bool(self.per_channel),
                reduce_range=bool(self.reduce_range),
                weight_type=QuantType.QUInt8 if self.weight_type == "uint8" else QuantType.QInt8,
                nodes_to_exclude=as_list(self.keep_nodes),
                use_external_data_format=True,
                extra_options={"EnableSubgraph": True, "DefaultTensorType": TensorProto.FLOAT},
            )
            result = read_model(target)  # its files stay open, so they are readable after the folder is deleted
        edits.sort_nodes(result.index)  # the quantizer puts the producers of a subgraph's inputs after the subgraph
        if _op_counts(result) == _op_counts(graph):
            graph.notes.append("found nothing to quantize")
        elif conflict := new_type_conflict(graph, result):
            raise StepError(f"the quantizer made an invalid model, which happens with float16 weights: {conflict}")
        else:
            graph.weights = result.weights
            graph.adopt(result.skeleton())
            inputs = {tensor.name for tensor in graph.index.main.inputs}
            if fixed := [name for name in defaults if name not in inputs]:
                graph.notes.append(f"quantized the defaults of {listed(fixed, 4)}, which can no longer be fed")

    def _check_arguments(self, graph: Graph, known_ops: Container[str]) -> None:
        if self.weight_type not in (None, "int8", "uint8"):
            raise InputError(f"weight_type must be 'int8' or 'uint8', not {self.weight_type!r}.")
        select_nodes(graph, [op for op in as_list(self.op_types) if op not in known_ops], None)
        names = [node.name for node in graph.nodes() if node.name]
        for name in set(as_list(self.keep_nodes)).difference(names):
            raise InputError(f"unknown node {name!r}.{did_you_mean(name, names)}")


quantize_dynamic = immediate(QuantizeDynamic)


def _op_counts(graph: Graph) -> Counter[str]:
    """Count nodes by op type, to detect whether anything was quantized.

    Gemm, MatMul and Add are left out, because the quantizer expands a Gemm even if it does not then quantize it.
    """
    ops = (node.op_type for node in protos.all_nodes(graph.snapshot()))
    return Counter(op for op in ops if op not in ("Gemm", "MatMul", "Add"))


@contextmanager
def _silence_root_logger() -> Iterator[None]:
    """Silence the quantizer's advice to use its own tools.

    The quantizer logs through the root logger, and configures that logger if it has no handler yet.
    """
    root, silence = logging.getLogger(), logging.NullHandler()
    root.addHandler(silence)
    try:
        yield
    finally:
        root.removeHandler(silence)
