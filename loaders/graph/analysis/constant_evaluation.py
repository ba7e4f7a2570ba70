"""Computing one node whose inputs are all known."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper
from onnx.defs import OpSchema

from onnxchain.errors import one_line
from onnxchain.loaders.graph import dtypes, ort, protos
from onnxchain.loaders.graph.analysis.numpy_kernels import KERNELS
from onnxchain.loaders.graph.analysis.tensor_info import NodeContext, NotKnownError, TensorInfo
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.graph.ir import Tensor


class NotComputedError(Exception):
    """A node with constant inputs could not be computed. The message says why."""


def evaluate_node(ctx: NodeContext, schema: OpSchema) -> list[Array]:
    """The node's outputs, less those left out, as its opset defines them."""
    if kernel := KERNELS.get(ctx.node.op):
        try:
            with np.errstate(all="ignore"):
                return [np.asarray(kernel(ctx), object if ctx.node.op == "Gather" and _holds_text(ctx) else None)]
        except NotKnownError:
            pass
        except (ArithmeticError, IndexError, MemoryError, TypeError, ValueError) as error:
            raise NotComputedError(one_line(error)) from error
    try:
        return _by_backend(ctx, schema)
    except Exception as error:
        raise NotComputedError(ort.error_text(error)) from error


class Fp16Evaluator:
    """Computes a chain of float16 nodes in float32 and rounds each result by itself, as backends do on a CPU."""

    def __init__(self) -> None:
        self._values: dict[Tensor, Array] = {}

    def forget(self, tensor: Tensor) -> None:
        self._values.pop(tensor, None)

    def compute(self, ctx: NodeContext, schema: OpSchema) -> list[Array]:
        inputs = list(ctx.inputs)
        for position, tensor in enumerate(ctx.node.inputs):
            if inputs[position].dtype == TensorProto.FLOAT16:
                inputs[position] = TensorInfo.of(self._values.get(tensor, ctx.value(position)).astype(np.float32))
        ctx = replace(ctx, inputs=inputs)
        results = [ctx.value(0)] if ctx.node.op == "Cast" else evaluate_node(ctx, schema)
        self._values.update(zip(filter(None, ctx.node.outputs), results, strict=True))
        with np.errstate(over="ignore"):
            return [result.astype(np.float16) for result in results]


def _holds_text(ctx: NodeContext) -> bool:
    return ctx.value(0).dtype == object


def with_positional_names(ctx: NodeContext) -> NodeProto:
    """The node with its tensors named by position: `i0`, `i1`, `o0`."""
    proto = protos.clone(ctx.node.proto)
    proto.ClearField("name")
    proto.ClearField("doc_string")
    proto.ClearField("metadata_props")
    proto.domain = ctx.node.domain
    proto.input[:] = [f"i{position}" if tensor else "" for position, tensor in enumerate(ctx.node.inputs)]
    proto.output[:] = [f"o{position}" if tensor else "" for position, tensor in enumerate(ctx.node.outputs)]
    return proto


def single_node_model(node: NodeProto, opsets: dict[str, int]) -> ModelProto:
    """A model of one node, which has yet to be given its inputs."""
    graph = helper.make_graph([node], "node", [], [ValueInfoProto(name=name) for name in node.output if name])
    return ModelProto(ir_version=10, graph=graph, opset_import=[helper.make_opsetid(*item) for item in opsets.items()])


def _by_backend(ctx: NodeContext, schema: OpSchema) -> list[Array]:
    # The oldest opset with this same definition, since a model may be newer than the backend.
    version = max(schema.since_version, min(ctx.opset, 7)) if not schema.domain else schema.since_version
    model = single_node_model(with_positional_names(ctx), {"": 17, schema.domain: version})
    feed = {}
    for position, name in enumerate(model.graph.node[0].input):
        if not name:
            continue
        value = ctx.value(position)
        if value.dtype == object:
            model.graph.initializer.append(numpy_helper.from_array(value, name))
        else:
            model.graph.input.append(helper.make_tensor_value_info(name, dtypes.from_numpy(value.dtype), value.shape))
            feed[name] = np.asarray(value, order="C")
    results = list(ort.run(ort.plain_session(model.SerializeToString()), feed).values())
    if not all(isinstance(result, np.ndarray) for result in results):
        raise ValueError("its result is not a tensor")
    return results
