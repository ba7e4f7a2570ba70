"""ONNX's text formats, which a file's suffix selects. onnx reads and writes them, with all weights in memory."""

from __future__ import annotations

import warnings
from pathlib import Path

from onnx import ModelProto, numpy_helper, serialization

from onnxchain.errors import InputError, StepError, one_line
from onnxchain.loaders.graph import protos


def text_format(path: Path) -> str | None:
    """Return onnx's name of the text format for a file's suffix, or None for a binary file."""
    name = serialization.registry.get_format_from_file_extension(path.suffix.lower())
    return None if name == "protobuf" else name


def parse_text(path: Path, name: str) -> ModelProto:
    try:
        with warnings.catch_warnings(action="ignore"):  # that a format is experimental
            model = serialization.registry.get(name).deserialize_proto(path.read_text("utf-8-sig"), ModelProto())
    except Exception as error:  # each format has errors of its own
        raise InputError(f"{path} is not an ONNX model in the {name} format: {one_line(error)[:300]}") from error
    if not model.HasField("graph"):
        raise InputError(f"{path} is not an ONNX model in the {name} format: it holds no graph.")
    return model


def to_text(model: ModelProto, name: str) -> bytes:
    """Serialize a model. Raise `StepError` if the text would not give the same weights and nodes back."""
    serializer = serialization.registry.get(name)
    with warnings.catch_warnings(action="ignore"):
        text: bytes = serializer.serialize_proto(model)
        if name == "onnxtxt" and not _survives(model, text):
            raise StepError("ONNX's text syntax cannot hold this model exactly. Save it as .textproto or .onnx.")
    return text


def _survives(model: ModelProto, text: bytes) -> bool:
    try:
        again = serialization.registry.get("onnxtxt").deserialize_proto(text, ModelProto())
    except Exception:  # the parser lacks some of what the printer writes
        return False

    def values(each: ModelProto) -> list[object]:
        return [tensor.string_data or numpy_helper.to_array(tensor).tobytes() for tensor, _ in protos.all_tensors(each)]

    def floats(each: ModelProto) -> list[object]:
        return [(a.name, a.f, list(a.floats)) for node in protos.all_nodes(each) for a in node.attribute]

    return values(again) == values(model) and floats(again) == floats(model)
