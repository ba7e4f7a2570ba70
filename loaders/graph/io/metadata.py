"""Restoring the doc strings and metadata that other tools drop when they rebuild a model."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any

from onnx import GraphProto, ModelProto

from onnxchain.loaders.graph import protos


def restore_annotations(original: ModelProto, rebuilt: ModelProto) -> None:
    """Copy doc strings and metadata from `original` to the matching parts of `rebuilt` that have none."""
    _copy_missing_fields(original, rebuilt, "doc_string", "metadata_props", "domain", "model_version", "configuration")
    _restore_graph(original.graph, rebuilt.graph)
    _restore_matching(original.functions, rebuilt.functions, lambda function: (function.domain, function.name))


def _restore_graph(original: GraphProto, rebuilt: GraphProto) -> None:
    _copy_missing_fields(original, rebuilt, "doc_string", "metadata_props", "quantization_annotation")
    for field in ("input", "output", "value_info", "initializer"):
        _restore_matching(getattr(original, field), getattr(rebuilt, field), lambda part: part.name)
    nodes = _restore_matching(original.node, rebuilt.node, lambda node: (node.op_type, node.name or tuple(node.output)))
    for old, new in nodes:
        _copy_missing_fields(old, new, "device_configurations")
        bodies = dict(protos.subgraphs(old))
        for attribute, body in protos.subgraphs(new):
            if attribute in bodies:
                _restore_graph(bodies[attribute], body)


def _restore_matching(
    originals: Iterable[Any], rebuilt: Iterable[Any], key: Callable[[Any], Hashable]
) -> list[tuple[Any, Any]]:
    """Restore the doc string and metadata of each part whose key an original has, and return the matched pairs."""
    by_key = {key(part): part for part in originals}
    pairs = [(by_key[key(part)], part) for part in rebuilt if key(part) in by_key]
    for old, new in pairs:
        _copy_missing_fields(old, new, "doc_string", "metadata_props")
    return pairs


def _copy_missing_fields(old: Any, new: Any, *fields: str) -> None:
    for field in fields:
        value = getattr(old, field)
        if value and not getattr(new, field):
            if isinstance(value, str | int):
                setattr(new, field, value)
            else:
                getattr(new, field).extend(value)
