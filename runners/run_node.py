"""Run a single node on a backend."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, checker, defs, helper, shape_inference

from onnxchain.errors import BackendError, InputError, listed, one_line
from onnxchain.loaders.graph import Graph, dtypes, protos
from onnxchain.runner_types import DEFAULT
from onnxchain.runners.base import Backend, BaseRunner, as_backend
from onnxchain.runners.inputs.feeds import Feed
from onnxchain.runners.isolation.isolated import make_runner
from onnxchain.runners.isolation.process import WorkerLostError

RunnerLike: TypeAlias = str | Backend | Callable[[ModelProto], BaseRunner]
"""A runner type's name, a `Backend`, or a runner class or other callable that takes a model."""


def run_node(
    node: NodeProto, inputs: Sequence[Any] | Mapping[str, Any], runner: RunnerLike = DEFAULT, opset: int | None = None
) -> list[Any]:
    """Run one node and return its outputs.

    `inputs` is a mapping by name, or a list in the order of the node's inputs. A list of arrays is an ONNX sequence.
    `opset` is the version of the node's domain. The default is the newest version in which the node is valid and which
    the runner accepts.
    """
    feed = _feed_for(node, inputs)
    load_errors = []
    for model in _valid_models(node, feed, opset):
        active = runner_for(runner, model, [feed])
        try:
            active.activate()
        except WorkerLostError:
            raise
        except BackendError as error:
            load_errors.append((model.opset_import[0].version, error))
            continue
        with active:
            outputs = active.infer(feed, check_inputs=False)
        return [outputs[name] for name in node.output if name]
    # A runner may reject the newest opsets just for their version number, so prefer an error about something else.
    version, cause = next((pair for pair in load_errors if "opset" not in str(pair[1]).lower()), load_errors[-1])
    raise BackendError(f"{node.op_type} at opset {version}: {cause}") from cause


def runner_for(runner: RunnerLike, model: ModelProto, feeds: list[Feed]) -> BaseRunner:
    """Create an inactive runner for a model from any `RunnerLike`."""
    return runner(model) if callable(runner) else make_runner(as_backend(runner), Graph.from_onnx(model), feeds)


def as_value(value: Any) -> Any:
    """Convert an input to the form that runners take: numpy arrays, with strings as objects."""
    if isinstance(value, list) and all(isinstance(item, np.ndarray) for item in value):
        return [as_value(item) for item in value]
    if value is None or isinstance(value, Mapping):
        return value
    array = np.asarray(value)
    return array.astype(str).astype(object) if array.dtype.kind in "US" else array


def _feed_for(node: NodeProto, inputs: Sequence[Any] | Mapping[str, Any]) -> Feed:
    named = [name for name in node.input if name]
    if not isinstance(inputs, Mapping):
        for names in (list(node.input), named, list(dict.fromkeys(named))):
            if len(names) == len(inputs):
                break
        else:
            raise InputError(f"{node.op_type} has {len(named)} inputs ({listed(named)}), but {len(inputs)} are given.")
        inputs = dict(zip(names, inputs, strict=True))
    if missing := [name for name in named if inputs.get(name) is None]:
        raise InputError(f"{node.op_type} needs a value for {listed(missing)}.")
    # Keep the values that are not inputs of the node, since its subgraphs may read them.
    return {name: as_value(value) for name, value in inputs.items() if name}


def _valid_models(node: NodeProto, feed: Feed, opset: int | None) -> Iterator[ModelProto]:
    """Yield a single-node model for each opset in which the node is valid, newest first. Raise if there is none."""
    domain = "" if node.domain == "ai.onnx" else node.domain
    newest = {"": defs.onnx_opset_version(), "ai.onnx.ml": defs.onnx_ml_opset_version()}.get(domain, 1)
    errors: list[str] = []
    versions = range(newest, 0, -1) if opset is None else [opset]
    for version in versions:
        try:
            model = _model(node, feed, domain, version)
        except (checker.ValidationError, shape_inference.InferenceError) as error:
            errors.append(one_line(error))
        else:
            yield model
    if len(errors) == len(versions):
        where = "any opset" if opset is None else f"opset {opset}"
        raise InputError(f"this {node.op_type} node is not valid in {where}: {errors[0]}")


def _model(node: NodeProto, feed: Feed, domain: str, version: int) -> ModelProto:
    opsets: dict[str, int] = {domain: version}
    opsets.setdefault("", 18)
    imports = [helper.make_opsetid(*pair) for pair in opsets.items()]
    inputs = [_declare(name, value) for name, value in feed.items()]
    model = protos.single_node_model(node, opsets, inputs, helper.find_min_ir_version_for(imports, ignore_unknown=True))
    context, scope = checker.C.CheckerContext(), checker.C.LexicalScopeContext()
    context.ir_version, context.opset_imports = model.ir_version, opsets
    # A subgraph may read outer-scope names, which the checker would report as undefined.
    if not any(attribute.HasField("g") for attribute in node.attribute):
        checker.check_node(node, context, scope)
    return shape_inference.infer_shapes(model, check_type=True, strict_mode=True)


def _declare(name: str, value: Any) -> ValueInfoProto:
    if isinstance(value, list):
        dtype = dtypes.from_numpy(value[0].dtype if value else np.dtype(np.float32))
        return helper.make_tensor_sequence_value_info(name, dtype, None)
    if not isinstance(value, np.ndarray):
        raise InputError(f"input {name!r} must be an array or a list of arrays, not {type(value).__name__}.")
    return helper.make_tensor_value_info(name, dtypes.from_numpy(value.dtype), value.shape)
