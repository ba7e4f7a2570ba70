"""Extract nodes of a model as a standalone submodel, whose inputs are values recorded in a run of the whole model."""

from __future__ import annotations

import logging
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import ModelProto, TypeProto, ValueInfoProto, helper

from onnxchain.loaders.graph import Graph, dtypes, protos
from onnxchain.loaders.graph.analysis import UNKNOWN, Analysis, TensorInfo, forget_shapes
from onnxchain.loaders.graph.ir import Node, Tensor, constant_node_value, stored_or_default_value
from onnxchain.runners.inputs.feeds import Feed, feed_shapes
from onnxchain.runners.random_ops import seeded
from onnxchain.runners.side import ModelSide

_log = logging.getLogger(__name__)
# Ops whose inputs after the first are shapes, axes or similar parameters.
_TAKES_SIZES = {"CumSum", "Expand", "OneHot", "Pad", "Reshape", "Resize", "Slice", "Split", "Squeeze", "Tile", "TopK"}
_TAKES_SIZES |= {"Trilu", "Unsqueeze", "Upsample"}


@dataclass(frozen=True)
class Submodel:
    """An extracted part of a model, with the feed to run it on."""

    graph: Graph
    feed: Feed
    outputs: dict[Tensor, str]
    """Maps each tensor of the whole model that the submodel outputs to its name in the submodel."""


class SubmodelExtractor:
    """Extracts and runs submodels of one side (a model on a backend), for one feed."""

    def __init__(self, side: ModelSide, feed: Feed, seed: int) -> None:
        self.side = replace(side, graph=seeded(side.graph, seed), backend=side.backend.for_submodels())
        self.feed = feed
        self._seed = seed
        self.main = self.side.graph.index.main
        needed = set(self.main.sorted_nodes(filter(None, (tensor.producer for tensor in self.main.outputs))))
        self.nodes = [node for node in self.main.sorted_nodes() if node in needed and constant_node_value(node) is None]
        """The nodes that an output depends on, in topological order. Constant nodes count as weights, not as nodes."""
        self._consumers: dict[Tensor, list[Node]] = {}
        for node in self.nodes:
            for tensor in node.dependencies():
                self._consumers.setdefault(tensor, []).append(node)
        self._tensor_infos = _infer_tensor_infos(self.side.graph, feed)

    def info(self, tensor: Tensor) -> TensorInfo:
        """Return the type and shape that shape inference finds for a tensor, given the shapes of the feed."""
        return self._tensor_infos.get(tensor.name, UNKNOWN)

    def is_constant(self, tensor: Tensor) -> bool:
        """Return whether a tensor is an initializer or a Constant's output, and is not overridden by the feed."""
        return tensor.name not in self.feed and (tensor.is_stored or stored_or_default_value(tensor) is not None)

    def fed_and_computed(self) -> list[Tensor]:
        """Return the inputs that the feed has, and then the `results` of all nodes."""
        return [tensor for tensor in self.main.inputs if tensor.name in self.feed] + self.results(self.nodes)

    def results(self, nodes: Iterable[Node]) -> list[Tensor]:
        """Return the outputs of `nodes` that have a consumer or are outputs of the model."""
        return [tensor for node in nodes for tensor in node.outputs if tensor.is_output or tensor in self._consumers]

    def exits(self, nodes: Sequence[Node]) -> list[Tensor]:
        """Return the outputs of `nodes` that have a consumer outside `nodes` or are outputs of the model."""
        inside = set(nodes)
        return [t for t in self.results(nodes) if t.is_output or not inside.issuperset(self._consumers[t])]

    def entries(self, nodes: Sequence[Node]) -> list[Tensor]:
        """Return the tensors that `nodes` consume but do not produce, except for constants."""
        inside = set(nodes)
        consumed = dict.fromkeys(tensor for node in nodes for tensor in node.dependencies())
        return [tensor for tensor in consumed if tensor.producer not in inside and not self.is_constant(tensor)]

    def behind(self, tensors: Iterable[Tensor], stops: Container[Tensor]) -> list[Node]:
        """Return the nodes needed to compute `tensors` from `stops`, the model's inputs and the constants."""
        found: set[Node] = set()
        pending = list(tensors)
        for tensor in pending:
            if tensor.producer is not None and tensor.producer not in found:
                found.add(tensor.producer)
                pending += (source for source in tensor.producer.dependencies() if source not in stops)
        return [node for node in self.nodes if node in found]

    def after(self, tensors: Iterable[Tensor]) -> list[Node]:
        """Return the nodes that depend on any of `tensors`, directly or indirectly."""
        reached, found = set(tensors), []
        for node in self.nodes:
            if not reached.isdisjoint(node.dependencies()):
                reached.update(filter(None, node.outputs))
                found.append(node)
        return found

    def windows(
        self, nodes: Sequence[Node], memory: int, returned: Mapping[Tensor, int] | None = None
    ) -> Iterator[Sequence[Node]]:
        """Split `nodes` into consecutive windows whose inputs, weights and outputs fit into `memory` bytes.

        An oversized node gets its own window. If only some tensors are `returned`, each comes with the further bytes
        that it takes to process it.
        """
        start, used, sizes = 0, 0, dict[Tensor, int]()
        for position, node in enumerate(nodes):
            inputs = {tensor: sizes.get(tensor) or self.info(tensor).nbytes or 0 for tensor in node.dependencies()}
            # For an output whose size depends on the data, the best estimate is the largest non-constant input.
            guess = max((size for tensor, size in inputs.items() if not self.is_constant(tensor)), default=0)
            outputs = {tensor: self.info(tensor).nbytes or guess for tensor in node.outputs if tensor}
            held = outputs if returned is None else {t: n + returned[t] for t, n in outputs.items() if t in returned}
            cost = sum(size for tensor, size in inputs.items() if tensor not in sizes) + sum(held.values())
            if position > start and used + cost > memory:
                _log.info("Running nodes %d to %d of %d in %s", start + 1, position, len(nodes), self.side.name)
                yield nodes[start:position]
                start, used = position, 0
            used += cost
            sizes |= outputs
        yield nodes[start:]

    def cut(
        self,
        nodes: Sequence[Node],
        outputs: Sequence[Tensor],
        value: Callable[[Tensor], Any],
        fed: Container[Tensor] = (),
        *,
        dynamic: bool = False,
    ) -> Submodel:
        """Build a submodel that computes `outputs` with `nodes`. `value` supplies the value of each of its inputs.

        A tensor in `fed` becomes an input even if one of the nodes produces it.

        The inputs are declared with the static shapes of their values, unless `dynamic` is set. The choice matters:
        with static shapes, a backend may optimize differently or detect an error earlier.
        """
        model = self._empty_model()
        inside = set(nodes)
        feed = {}
        consumed = dict.fromkeys(tensor for node in nodes for tensor in node.dependencies())
        renamed = {t: f"{t.name}/computed" for t in consumed if t in fed and t.producer in inside}
        for tensor in consumed:
            if self.is_constant(tensor):
                _add_constant(model, tensor)
            elif tensor.producer not in inside or tensor in renamed:
                given = value(tensor)
                if not dynamic and self._is_size(tensor, given, inside):
                    model.graph.initializer.append(self.side.graph.weights.make_tensor(given, tensor.name))
                else:
                    model.graph.input.add(name=tensor.name, type=self._input_type(tensor, given, dynamic))
                    if given is not None:
                        feed[tensor.name] = given
        names = {tensor: renamed.get(tensor, tensor.name) for tensor in outputs}
        for node in nodes:
            model.graph.node.append(node.to_proto())
            model.graph.node[-1].output[:] = [renamed.get(tensor, tensor.name) for tensor in node.outputs]
            if node.domain:  # shape inference cannot recover the output types of custom ops
                inner = (t for t in node.outputs if t not in names and self.info(t).is_typed)
                model.graph.value_info.extend(self._value_info(tensor, tensor.name) for tensor in inner)
        model.graph.output.extend(self._value_info(tensor, name) for tensor, name in names.items())
        return Submodel(Graph(protos.without_links(model), self.side.graph.weights), feed, names)

    def run(self, part: Submodel) -> dict[Tensor, Any]:
        """Run a submodel on this side's backend. The outputs are keyed by the tensors of the whole model."""
        with replace(self.side, graph=part.graph).start([part.feed], self._seed) as runner:
            outputs = runner.infer(part.feed, check_inputs=False)
        return {tensor: outputs[name] for tensor, name in part.outputs.items()}

    def _empty_model(self) -> ModelProto:
        header = self.side.graph.header
        model = ModelProto(ir_version=max(header.ir_version, 4), opset_import=header.opset_import)
        model.functions.extend(header.functions)
        model.graph.name = header.graph.name or "part"
        return model

    def _is_size(self, tensor: Tensor, value: Any, inside: set[Node]) -> bool:
        """Return whether a value is used only as a shape, axes or the like, which many backends need as a constant."""
        if tensor.is_input or not isinstance(value, np.ndarray) or value.ndim > 1 or value.size > 16:
            return False
        consumers = inside.intersection(self._consumers[tensor])
        return all((n.op in _TAKES_SIZES or n.op.startswith("Reduce")) and tensor is not n.inputs[0] for n in consumers)

    def _value_info(self, tensor: Tensor, name: str) -> ValueInfoProto:
        info = self.info(tensor)
        return ValueInfoProto(name=name, type=protos.without_shapes(info.to_type()) if info.is_typed else None)

    def _input_type(self, tensor: Tensor, value: Any, dynamic: bool) -> TypeProto:
        if dynamic and tensor.is_input and (declared := self.main.declared(tensor)):
            return declared.type
        if (container := self.info(tensor).container) is not None:
            return protos.without_shapes(container)
        if isinstance(value, list) and value:
            item = helper.make_tensor_type_proto(dtypes.from_numpy(value[0].dtype), None)
            return helper.make_sequence_type_proto(item)
        shape = [None] * value.ndim if dynamic else value.shape
        return helper.make_tensor_type_proto(dtypes.from_numpy(value.dtype), shape)


def _add_constant(model: ModelProto, tensor: Tensor) -> None:
    if tensor.sparse is not None:
        model.graph.sparse_initializer.append(tensor.sparse)
    elif (message := stored_or_default_value(tensor)) is not None:
        model.graph.initializer.append(message)
        model.graph.initializer[-1].name = tensor.name


def _infer_tensor_infos(graph: Graph, feed: Feed) -> dict[str, TensorInfo]:
    """Infer the type and shape of every tensor from the shapes of the feed, ignoring the model's declared shapes."""
    sized, shapes = graph.copy(), feed_shapes(feed)
    forget_shapes(sized.index)
    for port in sized.index.main.input_ports:
        if port.tensor.name in shapes and port.info.type.HasField("tensor_type"):
            protos.set_shape(port.info, shapes[port.tensor.name])
    analysis = Analysis(sized.index)
    return {name: analysis[tensor].without_value() for name, tensor in sized.index.main.tensors.items()}
