"""Passing a model to a backend as external data, so that the backend reads the weights from disk itself."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from onnx import TensorProto

from onnxchain import _system
from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.weights import LARGE_TENSOR_BYTES, DataFile, Span, set_external_data, writing_to_tmpdir


@dataclass(frozen=True)
class Handoff:
    """A serialized model whose weights are external data."""

    model: bytes
    folder: Path
    """The folder that the external data locations are relative to. No location leaves it or goes through a symlink."""


@contextmanager
def hand_off(graph: Graph, fills_subgraphs: bool = False) -> Iterator[Handoff]:
    """Yield the model in a form that a backend can load within the `with` block.

    Weights that are not in a file with a path are copied to a temporary file. With `fills_subgraphs`, those of
    subgraphs are put into the model.
    """
    skeleton = protos.without_links(graph.skeleton())
    graph.weights.require_present(skeleton)
    bodies = (body for node in skeleton.graph.node if fills_subgraphs for _, body in protos.subgraphs(node))
    for tensor, _ in (each for body in bodies for each in protos.graph_tensors(body)):
        graph.weights.fill(tensor)
    spans: dict[DataFile, list[tuple[TensorProto, Span]]] = {}
    for tensor, holder in protos.all_tensors(skeleton):
        weight = graph.weights.find(tensor)
        if weight and weight.span.length >= LARGE_TENSOR_BYTES and protos.may_be_external(tensor, holder):
            spans.setdefault(weight.span.file, []).append((tensor, weight.span))
        else:
            graph.weights.fill(tensor)

    paths = {file: file.current_path() for file in spans}
    drive = Path(tempfile.gettempdir()).resolve().anchor
    if len({path.anchor if path else drive for path in paths.values()}) > 1:  # no folder holds files of two drives
        paths = {file: path if path and path.anchor == drive else None for file, path in paths.items()}

    with ExitStack() as stack:
        locations: list[tuple[TensorProto, Path, int, int]] = []
        for file, stubs in spans.items():
            if path := paths[file]:
                locations += [(tensor, path, span.offset, span.length) for tensor, span in stubs]
                continue
            with writing_to_tmpdir(), tempfile.NamedTemporaryFile(prefix="onnxchain-", delete=False) as copy:
                path = Path(copy.name).resolve()
                stack.callback(_system.remove_when_unused, path)
                for tensor, span in stubs:
                    copy.write(bytes(-copy.tell() % LARGE_TENSOR_BYTES))
                    locations.append((tensor, path, copy.tell(), span.length))
                    copy.writelines(span.chunks())
        folder = Path(os.path.commonpath({path.parent for _, path, _, _ in locations} or [tempfile.gettempdir()]))
        for tensor, path, offset, length in locations:
            set_external_data(tensor, path.relative_to(folder).as_posix(), offset=offset, length=length)
        yield Handoff(skeleton.SerializeToString(), folder)
    for file in spans:
        file.current_path()  # raises if the file changed while the backend read it
