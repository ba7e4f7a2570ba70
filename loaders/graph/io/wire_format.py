"""Just enough of protobuf's wire format to reach the tensors of a serialized model without parsing it."""

from __future__ import annotations

import mmap
from collections.abc import Callable, Iterator
from typing import NamedTuple

from onnxchain.loaders.graph.weights import Span

Buffer = bytes | mmap.mmap
Piece = bytes | Span
"""A part of a serialized message: in memory, or still in a file."""

DELIMITED = 2
_FIXED_SIZES = {1: 8, 5: 4}
_MAX_DEPTH = 100  # protobuf's own limit

# For each kind of message, the fields that can lead to a tensor. The numbers are those of onnx.proto.
_FIELDS_TOWARD_TENSORS = {
    "model": {7: "graph", 25: "function"},
    "function": {7: "node"},
    "graph": {1: "node", 5: "tensor"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 10: "tensor", 11: "graph"},
}


class WireError(ValueError):
    """The bytes are not a protobuf message."""


class Field(NamedTuple):
    """One field of a serialized message. Its tag is at offset `start`, and its value runs from `body` to `end`."""

    number: int
    wire_type: int
    start: int
    body: int
    end: int


def fields(buffer: Buffer, position: int, end: int) -> Iterator[Field]:
    """Yield the fields of the message that lies between two offsets."""
    while position < end:
        tag, body = _read_varint(buffer, position, end)
        wire_type = tag & 7
        if tag < 8 or wire_type not in (0, DELIMITED, *_FIXED_SIZES):  # no field has the number 0
            raise WireError(f"byte {position} does not start a field")
        if wire_type == DELIMITED:
            length, body = _read_varint(buffer, body, end)
            stop = body + length
        elif wire_type == 0:
            stop = _read_varint(buffer, body, end)[1]
        else:
            stop = body + _FIXED_SIZES[wire_type]
        if stop > end:
            raise WireError(f"it ends {stop - end:,} bytes too early")
        yield Field(tag >> 3, wire_type, position, body, stop)
        position = stop


def header(number: int, length: int) -> bytes:
    """Return the tag and length that precede the bytes of a length-delimited field."""
    return _varint(number << 3 | DELIMITED) + _varint(length)


def rewrite_tensors(
    model: Buffer, wanted: Callable[[int, int], bool], rewrite: Callable[[int, int], list[Piece]]
) -> list[Piece]:
    """Return a serialized model with some tensors replaced, and the lengths of the enclosing messages updated.

    Both callbacks take the start and end offsets of a message. `wanted` says whether to descend into a message, and
    `rewrite` returns the replacement for a tensor.
    """

    def descend(kind: str, start: int, end: int, depth: int) -> list[Piece]:
        if kind == "tensor":
            return rewrite(start, end)
        if depth > _MAX_DEPTH:
            raise WireError("its subgraphs are nested too deeply")
        pieces: list[Piece] = []
        children = _FIELDS_TOWARD_TENSORS[kind]
        for field in fields(model, start, end):
            if field.wire_type == DELIMITED and field.number in children and wanted(field.body, field.end):
                inner = descend(children[field.number], field.body, field.end, depth + 1)
                pieces += [model[start : field.start], header(field.number, sum(map(len, inner))), *inner]
                start = field.end
        return [*pieces, model[start:end]]

    return descend("model", 0, len(model), 0)


def _read_varint(buffer: Buffer, position: int, end: int) -> tuple[int, int]:
    value = shift = 0
    while position < end and shift < 70:
        byte = buffer[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
        shift += 7
    raise WireError(f"the number at byte {position} has no end")


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)
