"""Storing models in the cache, and loading them back.

A stored model is its skeleton (the model without weight data) and, for each weight, a byte range in a file that is
identified by its hash. A weight that no step has changed stays in the user's file. That is safe because the whole file
is verified against its hash before any of it is used.
"""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Iterable, Iterator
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
from onnxchain.loaders.pretrained.sidecars import sidecar_files
from onnxchain.pipeline.cache.hashing import FileDigests, digest_of, digest_of_bytes
from onnxchain.pipeline.cache.store import PendingEntry, Store

Manifest = dict[str, Any]


def make_manifest(
    graph: Graph, files: FileDigests, draft: PendingEntry | None = None, copy_all: bool = False
) -> Manifest:
    """Return a model's manifest: the digest of its skeleton, the location of each weight and its overall digest.

    The skeleton and any weights that are not in a reusable file are added to `draft`, or only hashed if there is no
    draft. `copy_all` adds every weight.
    """
    add = draft.add if draft else digest_of_bytes
    skeleton = graph.skeleton()
    stubs = [(n, t, w) for n, (t, _) in enumerate(protos.all_tensors(skeleton)) if (w := graph.weights.find(t))]
    places: dict[str, str | None] = {}
    digests: dict[DataFile, str] = {}
    for file in dict.fromkeys(weight.span.file for _, _, weight in stubs):
        # A deleted or replaced file, such as a step's temporary file, cannot be reopened, so its weights are copied.
        if isinstance(file, SourceFile) and file.current_path() and not copy_all:
            digest = digests[file] = files.digest(file)
            is_blob = draft is not None and file.path == draft.store.blob(digest).resolve()
            places[digest] = None if is_blob else os.fspath(file.path)
            if draft and is_blob:
                draft.blobs.setdefault(digest, None)
    offsets: dict[Span, int] = {}
    new_spans = dict.fromkeys(weight.span for _, _, weight in stubs if weight.span.file not in digests)
    if packed := add(_packed(new_spans, offsets)) if new_spans else "":
        places[packed] = None
    file_numbers = {digest: number for number, digest in enumerate(places)}
    weights = []
    for position, tensor, weight in stubs:
        tensor.ClearField("external_data")
        span = weight.span
        file_number = file_numbers[digests.get(weight.span.file, packed)]
        offset = offsets.get(span, span.offset)
        weights.append([position, file_number, offset, span.length, weight.field, weight.states_location])
    origin = {name: value for name, value in dataclasses.asdict(graph.origin).items() if name != "path"}
    content = {
        "skeleton": add([skeleton.SerializeToString(deterministic=True)]),
        "files": list(places),
        "weights": weights,
        "origin": {name: sorted(value) if isinstance(value, frozenset) else value for name, value in origin.items()},
        # Roles and feeds depend on these. One that cannot be read is of no use to them either.
        "sidecars": {p.name: files.content(p) for p in sidecar_files(graph.origin.path) if os.access(p, os.R_OK)},
    }
    return {**content, "digest": digest_of(content), "places": list(places.values())}


def assemble(manifest: Manifest, store: Store, files: FileDigests, path: Path | None) -> Graph:
    """Rebuild a model from its manifest, as if it had been read from `path`.

    Raise OSError or ValueError if one of its files is missing or has changed.
    """
    skeleton = ModelProto.FromString(store.read_blob(manifest["skeleton"]))
    weights = WeightStore()
    opened = [
        files.find(digest, Path(place) if place else store.blob(digest), hold=number < MAX_OPEN_FILES)
        for number, (digest, place) in enumerate(zip(manifest["files"], manifest["places"], strict=True))
    ]
    tensors = [tensor for tensor, _ in protos.all_tensors(skeleton)]
    for position, file, offset, length, field, states_location in manifest["weights"]:
        weights.attach(tensors[position], Weight(Span(opened[file], offset, length), field, states_location))
    origin: dict[str, Any] = {k: frozenset(v) if isinstance(v, list) else v for k, v in manifest["origin"].items()}
    return Graph(skeleton, weights, Origin(path, **origin))


def _packed(spans: Iterable[Span], offsets: dict[Span, int]) -> Iterator[bytes | memoryview]:
    """Yield the data of the spans, page-aligned so that a backend can memory-map it, and fill in `offsets`."""
    end = 0
    for span in spans:
        yield bytes(-end % LARGE_TENSOR_BYTES)
        offsets[span] = end + -end % LARGE_TENSOR_BYTES
        end = offsets[span] + span.length
        yield from span.chunks() if span.length else ()
