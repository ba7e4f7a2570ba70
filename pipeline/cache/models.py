"""A model in the cache: its skeleton, and for each weight a range of a file that is known by its hash.

A weight that no step has changed stays in the user's file. That is safe because the file's whole content is held
against the hash before a byte of it is used.
"""

from __future__ import annotations

import dataclasses
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from onnx import ModelProto

from onnxchain.loaders.graph import Graph, Origin, protos
from onnxchain.loaders.graph.weights import (
    LARGE_TENSOR_BYTES,
    MAX_OPEN_FILES,
    DataFile,
    SourceFile,
    Span,
    Weight,
    WeightStore,
)
from onnxchain.pipeline.cache.hashing import FileDigests, digest_of
from onnxchain.pipeline.cache.store import PendingEntry, Store

Manifest = dict[str, Any]


def make_manifest(
    graph: Graph, files: FileDigests, draft: PendingEntry | None = None, copy_all: bool = False
) -> Manifest:
    """What the model is made of. The parts that are in no file yet go into the draft, if there is one."""
    add: Callable[[Iterable[bytes | memoryview]], str] = draft.add if draft else _hash
    skeleton = graph.skeleton()
    stubs = [(n, t, w) for n, (t, _) in enumerate(protos.all_tensors(skeleton)) if (w := graph.weights.find(t))]
    places: dict[str, str | None] = {}
    digests: dict[DataFile, str] = {}
    for file in dict.fromkeys(weight.span.file for _, _, weight in stubs):
        # A file that has lost its name, such as a step's temporary one, cannot be found again.
        if isinstance(file, SourceFile) and file.current_path() and not copy_all:
            digest = digests[file] = files.digest(file)
            is_blob = draft is not None and file.path == draft.store.blob(digest).resolve()
            places[digest] = None if is_blob else os.fspath(file.path)
            if draft and is_blob:
                draft.blobs.setdefault(digest, None)
    offsets: dict[Span, int] = {}
    new = dict.fromkeys(weight.span for _, _, weight in stubs if weight.span.file not in digests)
    if packed := add(_packed(new, offsets)) if new else "":
        places[packed] = None
    numbers = {digest: number for number, digest in enumerate(places)}
    weights = []
    for position, tensor, weight in stubs:
        tensor.ClearField("external_data")
        span, file_number = weight.span, numbers[digests.get(weight.span.file, packed)]
        offset = offsets.get(span, span.offset)
        weights.append([position, file_number, offset, span.length, weight.field, weight.states_location])
    past = {name: value for name, value in dataclasses.asdict(graph.origin).items() if name != "path"}
    content = {
        "skeleton": add([skeleton.SerializeToString(deterministic=True)]),
        "files": list(places),
        "weights": weights,
        "origin": {name: sorted(value) if isinstance(value, frozenset) else value for name, value in past.items()},
    }
    return {**content, "digest": digest_of(content), "places": list(places.values())}


def assemble(manifest: Manifest, store: Store, files: FileDigests, path: Path | None) -> Graph:
    """The model again, as if read from `path`. It raises OSError or ValueError if a part is gone or has changed."""
    skeleton, weights = ModelProto.FromString(store.read_blob(manifest["skeleton"])), WeightStore()
    opened = [
        files.find(digest, Path(place) if place else store.blob(digest), hold=number < MAX_OPEN_FILES)
        for number, (digest, place) in enumerate(zip(manifest["files"], manifest["places"], strict=True))
    ]
    tensors = [tensor for tensor, _ in protos.all_tensors(skeleton)]
    for position, file, offset, length, field, states_location in manifest["weights"]:
        weights.attach(tensors[position], Weight(Span(opened[file], offset, length), field, states_location))
    past: dict[str, Any] = {k: frozenset(v) if isinstance(v, list) else v for k, v in manifest["origin"].items()}
    return Graph(skeleton, weights, Origin(path, **past))


def _packed(spans: Iterable[Span], offsets: dict[Span, int]) -> Iterator[bytes | memoryview]:
    """The spans one after another, each on a page of its own so that a backend can map it. It notes where."""
    end = 0
    for span in spans:
        yield bytes(-end % LARGE_TENSOR_BYTES)
        offsets[span] = end + -end % LARGE_TENSOR_BYTES
        end = offsets[span] + span.length
        yield from span.chunks() if span.length else ()


def _hash(parts: Iterable[bytes | memoryview]) -> str:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return digest.hexdigest()
