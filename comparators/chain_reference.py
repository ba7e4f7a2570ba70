"""What a chain of steps is compared with: the models that it starts from, renamed and joined as the chain does."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from onnxchain.errors import InputError, listed
from onnxchain.loaders.base import Loader, Transform
from onnxchain.loaders.compose import Compose
from onnxchain.loaders.evaluation import Upstream, has_own_call_impl
from onnxchain.loaders.frameworks.onnx_from_torch import OnnxFromTorch
from onnxchain.loaders.frameworks.onnx_from_transformers import OnnxFromTransformers
from onnxchain.loaders.frameworks.torch_module import TorchModule, as_reference_module, pretrained_module
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.onnx_from_gs import OnnxFromGs
from onnxchain.loaders.onnx_from_path import OnnxFromPath
from onnxchain.loaders.pretrained.folders import has_weights, needs_export
from onnxchain.loaders.rename_tensors import RenameTensors
from onnxchain.runners.base import Backend
from onnxchain.runners.pytorch.side import TorchSide
from onnxchain.runners.side import ModelSide, Side
from onnxchain.runners.wired_side import Part, WiredSide


@dataclass(frozen=True)
class TakeReference(Transform):
    """An internal step that loads the reference of a `Verify`, and changes nothing."""

    def transform(self, graph: Graph) -> None:
        pass


class Reference:
    """The recipe for a reference."""

    def sources(self) -> tuple[Any, ...]:
        """Return the steps to evaluate for it."""
        raise NotImplementedError

    def side(self, upstream: Upstream, graph: Graph, backend: Backend) -> Side:
        """Return the side that `graph`, a result of the chain, has to agree with."""
        raise NotImplementedError


class Original(Reference):
    """One model or module."""

    def __init__(self, source: Any, export: OnnxFromTorch | None = None) -> None:
        """`export` is the step that has traced the module."""
        self._source, self._export = as_reference_module(source) or TakeReference(source), export

    def sources(self) -> tuple[Any, ...]:
        return (self._source,)

    def side(self, upstream: Upstream, graph: Graph, backend: Backend) -> Side:
        if not isinstance(self._source, TorchModule):
            return ModelSide("the reference", upstream.graph(self._source), backend)
        module = upstream.value(self._source)
        return TorchSide("the module", graph, module, self._export.arguments(module) if self._export else None)


class _Renamed(Reference):
    def __init__(self, step: RenameTensors) -> None:
        self._names, self._inner = step.names, reference_of(step.model)

    def sources(self) -> tuple[Any, ...]:
        return self._inner.sources()

    def side(self, upstream: Upstream, graph: Graph, backend: Backend) -> Side:
        before = _renamed(graph, {new: old for old, new in self._names.items()})
        inner = self._inner.side(upstream, before, backend)
        if isinstance(inner, ModelSide):
            return ModelSide(inner.name, _renamed(inner.graph, dict(self._names)), backend)
        inputs, outputs = ({n: self._names.get(n, n) for n in names} for names in (inner.inputs, inner.outputs))
        return WiredSide(inner.name, graph, [Part(inner, inputs, outputs, {})])


def _renamed(graph: Graph, names: dict[str, str]) -> Graph:
    """Return a copy with the new names for the tensors that it has. A tensor that has such a name gives way."""
    graph = graph.copy()
    known = {name for name, tensor in graph.index.main.tensors.items() if tensor.is_defined}
    names = {old: new for old, new in names.items() if old in known}
    in_the_way = (name for name in names.values() if name in known and name not in names)
    graph.rename_tensors(names | {name: graph.index.fresh_name(name) for name in in_the_way})
    return graph


class _Composed(Reference):
    def __init__(self, step: Compose) -> None:
        self._step, self._first, self._second = step, reference_of(step.model), reference_of(step.other)

    def sources(self) -> tuple[Any, ...]:
        return (*self._first.sources(), *self._second.sources(), self._step.model, self._step.other)

    def side(self, upstream: Upstream, graph: Graph, backend: Backend) -> Side:
        graphs = upstream.graph(self._step.model), upstream.graph(self._step.other)
        wiring = self._step.wiring(*graphs)
        first, second = (
            _with_ports(reference.side(upstream, own, backend), ModelSide("", own, backend))
            for reference, own in zip((self._first, self._second), graphs, strict=True)
        )
        names = [[tensor.name for tensor in own.index.main.outputs] for own in graphs]
        kept = {name: name for name in names[0] if name not in wiring.links.values()}
        parts = [
            Part(first, {name: name for name in first.inputs | first.optional_inputs}, kept, {}),
            Part(second, wiring.inputs, {name: wiring.prefix + name for name in names[1]}, wiring.links),
        ]
        return WiredSide("the two models", graph, parts)


def _with_ports(original: Side, part: Side) -> Side:
    """Return the original of a part, with the outputs that steps have given the part."""
    if new := [name for name in part.inputs if name not in original.inputs]:
        raise InputError(f"{listed(new, 3)} is no input of the model that a part was cut from. Give a reference.")
    return original.exposing(part.outputs)


def reference_of(model: Any) -> Reference:
    """Return the reference for a chain. Raise `InputError` if it cannot be determined."""
    source = first = model
    while isinstance(source, Loader) and source.continues_model and source.sources():
        if isinstance(source, Compose):
            return _Composed(source)
        if isinstance(source, RenameTensors):
            return _Renamed(source)
        first, source = source, source.model if isinstance(source, Transform) else source.sources()[0]
    # Changes made inside a custom `call_impl`, or to a GraphSurgeon graph, are invisible here and would go unchecked.
    if isinstance(first, OnnxFromGs) or (isinstance(source, Loader) and has_own_call_impl(source)):
        raise unknown_origin()
    if isinstance(source, OnnxFromTransformers):
        return Original(pretrained_module(source.name, source.task))
    location = source.path if type(source) is OnnxFromPath else source
    if has_weights(location):  # a folder's own ONNX files are the original, if it has any
        return Original(location if needs_export(location) else OnnxFromPath(location))
    return Original(source.module, source) if isinstance(source, OnnxFromTorch) else Original(source)


def unknown_origin() -> InputError:
    error = InputError("cannot tell which original model this chain starts from. Give a reference.")
    error.step = "Verify"
    return error
