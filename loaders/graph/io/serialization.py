"""Serializing a model as a list of pieces, which can be written without loading the weights into memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from onnx import ModelProto, TensorProto

from onnxchain.loaders.graph.io import wire_format
from onnxchain.loaders.graph.io.wire_format import Piece
from onnxchain.loaders.graph.weights import TOKEN_PREFIX, WeightStore, clear_stub

PROTOBUF_LIMIT = 2**31 - 1
"""The size in bytes of the largest message that protobuf can parse."""


def serialize(skeleton: ModelProto, weights: WeightStore) -> list[Piece]:
    """Serialize a model exactly as protobuf would, with each stub's data as a span that has not been read yet."""
    data, token = skeleton.SerializeToString(), TOKEN_PREFIX.encode()

    def splice(start: int, end: int) -> list[Piece]:
        tensor = TensorProto.FromString(data[start:end])
        weight = weights.find(tensor)
        assert weight is not None, f"the stub {tensor.name!r} belongs to another graph"
        clear_stub(tensor, weight)
        rest = tensor.SerializeToString()
        cut = next((f.start for f in wire_format.fields(rest, 0, len(rest)) if f.number > weight.field), len(rest))
        return [rest[:cut] + wire_format.header(weight.field, weight.span.length), weight.span, rest[cut:]]

    return wire_format.rewrite_tensors(data, lambda start, end: data.find(token, start, end) >= 0, splice)


def serialized_size(pieces: Iterable[Piece]) -> int:
    return sum(map(len, pieces))


def iter_bytes(pieces: Iterable[Piece]) -> Iterator[bytes | memoryview]:
    """Yield the bytes of the pieces in chunks. Buffers are reused, so consume each chunk before taking the next."""
    for piece in pieces:
        if isinstance(piece, bytes):
            yield piece
        else:
            yield from piece.chunks()
