"""Parsing a model into a TensorRT network."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

from onnxchain.arguments import as_list
from onnxchain.errors import BackendError, InputError, one_line
from onnxchain.loaders.base import FilePath, Loader, ModelSource, immediate
from onnxchain.loaders.evaluation import Evaluation, Upstream
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.io import hand_off
from onnxchain.runners.trt import cuda, library

Network: TypeAlias = tuple[Any, Any, Any]
"""A builder, its network, and the parser, which owns the network's weights."""

_MAX_ERRORS = 3


@dataclass(frozen=True)
class LoadPlugins(Loader[Any]):
    """Load TensorRT plugin libraries, which runs their code, and then return the result of `obj`."""

    plugins: Sequence[FilePath] | None = None
    """The shared libraries."""
    obj: Any = None
    """A value, or a loader that is called after the plugins are loaded."""

    def load(self, upstream: Upstream) -> Any:
        library.tensorrt()  # plugins link against TensorRT's libraries, so load those first
        for path in plugin_paths(self.plugins):
            try:
                # A bare name is looked for among the system's libraries, and never in the working folder.
                ctypes.CDLL(os.fspath(path.absolute() if path.is_file() else path))
            except OSError as error:
                raise InputError(f"cannot load the plugin library: {one_line(error)}") from error
        return Evaluation([self.obj]).result(self.obj)


@dataclass(frozen=True)
class NetworkFromOnnxBytes(Loader[Network]):
    """Parse a model with TensorRT, and return `(builder, network, parser)`."""

    model_bytes: ModelSource
    """The model, in any form."""
    flags: Sequence[Any] | None = None
    """Members of `trt.OnnxParserFlag` to set."""
    plugin_instancenorm: bool | None = None
    """Use the plugin for InstanceNormalization."""
    strongly_typed: bool | None = None
    """Compute in the model's types. Only TensorRT 10 also has weakly typed networks, which are its default."""

    def sources(self) -> tuple[Any, ...]:
        return (self.model_bytes,)

    def load(self, upstream: Upstream) -> Network:
        return _parse(upstream.graph(self.model_bytes), self)


@dataclass(frozen=True)
class NetworkFromOnnxPath(Loader[Network]):
    """Parse a model file with TensorRT. The options are those of `NetworkFromOnnxBytes`."""

    path: ModelSource
    flags: Sequence[Any] | None = None
    plugin_instancenorm: bool | None = None
    strongly_typed: bool | None = None

    def sources(self) -> tuple[Any, ...]:
        return (self.path,)

    def load(self, upstream: Upstream) -> Network:
        return _parse(upstream.graph(self.path), self)


load_plugins = immediate(LoadPlugins)
network_from_onnx_bytes = immediate(NetworkFromOnnxBytes)
network_from_onnx_path = immediate(NetworkFromOnnxPath)


def plugin_paths(plugins: FilePath | Sequence[FilePath] | None) -> list[Path]:
    """Return the plugin libraries as a list of paths, with `~` expanded."""
    return [Path(path).expanduser() for path in as_list(plugins)]


def _parse(graph: Graph, options: NetworkFromOnnxBytes | NetworkFromOnnxPath) -> Network:
    trt = library.tensorrt()
    if not library.is_rtx():
        cuda.require_gpu("build an engine (TensorRT-RTX does not)")
    trt.init_libnvinfer_plugins(library.logger(), "")
    with library.explained("cannot start"):
        builder = trt.Builder(library.logger())
    typed = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
    network = builder.create_network(typed if options.strongly_typed else 0)
    parser = trt.OnnxParser(network, library.logger())
    for flag in options.flags or ():
        parser.set_flag(flag)
    if options.plugin_instancenorm:
        parser.clear_flag(trt.OnnxParserFlag.NATIVE_INSTANCENORM)
    library.forget_errors()
    with hand_off(graph) as files:
        # Only the folder of this path is used.
        if not parser.parse(files.model, str(files.folder / "model.onnx")):
            errors = list(dict.fromkeys(_describe(parser.get_error(i), graph) for i in range(parser.num_errors)))
            if not errors:
                raise library.failure("cannot parse the model")
            more = f"; and {len(errors) - _MAX_ERRORS} more" if len(errors) > _MAX_ERRORS else ""
            raise BackendError(f"TensorRT cannot parse the model: {'; '.join(errors[:_MAX_ERRORS])}{more}")
    _allow_plain_attention(network)
    return builder, network, parser


def _allow_plain_attention(network: Any) -> None:
    """Without this, an Attention builds only in the types and sizes that a fused kernel has."""
    trt = library.tensorrt()
    for layer in map(network.get_layer, range(network.num_layers)):
        if layer.type.name == "ATTENTION_INPUT":
            layer.__class__ = trt.IAttentionInputLayer  # the bindings' way to cast a layer
            layer.attention.decomposable = True


def _describe(error: Any, graph: Graph) -> str:
    """Return the message for a parser error, with the node that it concerns."""
    reason = " ".join(error.desc().split())
    if reason in ("", "false") or "Plugin not found" in reason:
        reason = "the op is not supported, and no plugin provides it"
    if error.node() < 0 or not error.node_operator():
        return reason
    # An unnamed node is identified by its output. Inside a subgraph or a function, the parser reports the index of the
    # enclosing node in the main graph.
    nodes = list(graph.index.main.nodes)
    if not error.node_name() and error.node() < len(nodes):
        node = nodes[error.node()]
        inner = "" if node.op_type == error.node_operator() else f"{error.node_operator()} within "
        return f"{inner}{node}: {reason}"
    return f"{error.node_operator()} node {error.node_name()!r}: {reason}"
