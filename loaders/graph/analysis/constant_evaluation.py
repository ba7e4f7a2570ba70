"""Evaluation of a single node whose inputs are all constant, with numpy or ONNX Runtime."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper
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
    """Compute a node's outputs as its opset defines them, skipping omitted optional outputs.

    Uses a numpy kernel if one covers the case, and ONNX Runtime otherwise. Raises `NotComputedError` on failure.
    """
    if kernel := KERNELS.get(ctx.node.op):
        try:
            is_string = ctx.node.op == "Gather" and ctx.value(0).dtype == object
            with np.errstate(all="ignore"):
                return [np.asarray(kernel(ctx), object if is_string else None)]
        except NotKnownError:
            pass
        except (ArithmeticError, IndexError, MemoryError, TypeError, ValueError) as error:
            raise NotComputedError(one_line(error)) from error
    try:
        return _evaluate_with_onnxruntime(ctx, schema)
    except Exception as error:
        raise NotComputedError(ort.error_text(error)) from error


class Fp16Evaluator:
    """Evaluates float16 nodes in float32, as backends do on a CPU.

    Each result is returned rounded to float16, but the next node of a chain reads the unrounded value.
    """

    def __init__(self) -> None:
        self._unrounded_values: dict[Tensor, Array] = {}

    def forget(self, tensor: Tensor) -> None:
        self._unrounded_values.pop(tensor, None)

    def compute(self, ctx: NodeContext, schema: OpSchema) -> list[Array]:
        inputs = list(ctx.inputs)
        for position, tensor in enumerate(ctx.node.inputs):
            if inputs[position].dtype == TensorProto.FLOAT16:
                unrounded = self._unrounded_values.get(tensor, ctx.value(position))
                inputs[position] = TensorInfo.of(unrounded.astype(np.float32))
        ctx = replace(ctx, inputs=inputs)
        results = [ctx.value(0)] if ctx.node.op == "Cast" else evaluate_node(ctx, schema)
        self._unrounded_values.update(zip(filter(None, ctx.node.outputs), results, strict=True))
        with np.errstate(over="ignore"):
            return [result.astype(np.float16) for result in results]


def with_positional_names(ctx: NodeContext) -> NodeProto:
    """Return a copy of the node without name or metadata, and with tensors named by position: `i0`, `i1`, `o0`."""
    proto = protos.clone(ctx.node.proto)
    proto.ClearField("name")
    proto.ClearField("doc_string")
    proto.ClearField("metadata_props")
    proto.domain = ctx.node.domain
    proto.input[:] = [f"i{position}" if tensor else "" for position, tensor in enumerate(ctx.node.inputs)]
    proto.output[:] = [f"o{position}" if tensor else "" for position, tensor in enumerate(ctx.node.outputs)]
    return proto


def _evaluate_with_onnxruntime(ctx: NodeContext, schema: OpSchema) -> list[Array]:
    # Use the oldest opset that defines the op the same way, since the model may be newer than ONNX Runtime.
    version = max(schema.since_version, min(ctx.opset, 7)) if not schema.domain else schema.since_version
    model = protos.single_node_model(with_positional_names(ctx), {"": 17, schema.domain: version})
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
