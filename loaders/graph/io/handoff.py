"""Handing a model to a backend, which then reads the weights from the files itself."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from onnx import TensorProto

from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.graph import Graph
from onnxchain.loaders.graph.weights import LARGE_TENSOR_BYTES, DataFile, Span, set_external_data, writing_to_tmpdir


@dataclass(frozen=True)
class Handoff:
    """A serialized model whose weights are external data."""

    model: bytes
    folder: Path
    """What the locations of the data are relative to. None of them climbs out of it or passes a link."""


@contextmanager
def hand_off(graph: Graph) -> Iterator[Handoff]:
    """The model for a backend to load within the block. Weights in no named file are put in a temporary one."""
    skeleton = graph.skeleton()
    graph.weights.require_present(skeleton)
    spans: dict[DataFile, list[tuple[TensorProto, Span]]] = {}
    for tensor, holder in protos.all_tensors(skeleton):
        weight = graph.weights.find(tensor)
        if weight and weight.span.length >= LARGE_TENSOR_BYTES and protos.may_be_external(tensor, holder):
            spans.setdefault(weight.span.file, []).append((tensor, weight.span))
        else:
            graph.weights.fill(tensor)

    with ExitStack() as stack:
        as_pipeline_check: list[tuple[TensorProto, Path, int, int]] = []
        for file, held in spans.items():
            if path := file.current_path():
                as_pipeline_check += [(tensor, path, span.offset, span.length) for tensor, span in held]
                continue
            with writing_to_tmpdir():
                path = Path(stack.enter_context(tempfile.NamedTemporaryFile(prefix="onnxchain-")).name).resolve()
                with open(path, "wb") as copy:
                    for tensor, span in held:
                        copy.write(bytes(-copy.tell() % LARGE_TENSOR_BYTES))
                        as_pipeline_check.append((tensor, path, copy.tell(), span.length))
                        copy.writelines(span.chunks())
        folder = Path(
            os.path.commonpath({path.parent for _, path, _, _ in as_pipeline_check} or [tempfile.gettempdir()])
        )
        for tensor, path, offset, length in as_pipeline_check:
            set_external_data(tensor, path.relative_to(folder).as_posix(), offset=offset, length=length)
        yield Handoff(skeleton.SerializeToString(), folder)
    for file in spans:
        file.current_path()  # raises if the file changed while the backend read it
