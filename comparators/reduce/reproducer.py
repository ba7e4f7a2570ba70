"""A failure on disk: the models, the feed, and a config that shows it again."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxchain.comparators.compare import Criteria
from onnxchain.comparators.diff.alignment import computing_nodes
from onnxchain.comparators.reduce.config_text import config_text, runner_entry
from onnxchain.errors import InputError
from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.analysis import refresh_outputs
from onnxchain.loaders.graph.io import WeightLayout, write_model
from onnxchain.loaders.graph.weights import write_file
from onnxchain.runners.inputs.feeds import Feed, feed_file
from onnxchain.runners.side import Side
from onnxchain.runners.tracing.submodels import Submodel
from onnxchain.runners.tracing.trace import Trace

CONFIG, FEED = "config.yaml", "feed.npz"
_MODELS = {"reference": "reference.onnx", "candidate": "candidate.onnx"}
_MARK = "# Written by onnxchain reduce. `onnxchain run` on this file shows the failure."


@dataclass(frozen=True)
class Reproducer:
    reference: Side | None
    """None if the candidate does not even build."""
    candidate: Side
    criteria: Criteria
    """With the one feed."""
    reason: str

    @property
    def nodes(self) -> list[str]:
        return [node.op_type for node in computing_nodes(self.candidate.graph.index.main)]


def can_store(feed: Feed) -> bool:
    return all(isinstance(value, np.ndarray) for value in feed.values())


def declare_outputs(part: Submodel, values: Trace) -> None:
    """State the outputs' shapes, without which a model does not pass the checker."""
    for port, tensor in zip(part.graph.index.main.output_ports, part.outputs, strict=True):
        form, shape = values.form(tensor), values.cutter.info(tensor).shape
        if port.info.type.HasField("tensor_type") and (shape := form[1] if form else shape) is not None:
            protos.set_shape(port.info, [None] * len(shape))
    refresh_outputs(part.graph.index)


def require_room(folder: Path, sides: list[Side]) -> None:
    """Raise unless all can be written, and all that it would replace is an earlier result."""
    for side in sides:
        runner_entry(side.backend)
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give a folder for the result.")
    there = [path for name in (CONFIG, FEED, *_MODELS.values()) if (path := folder / name).exists()]
    sources = {side.graph.origin.path.resolve() for side in sides if side.graph.origin.path}
    is_ours = (folder / CONFIG).is_file() and (folder / CONFIG).read_bytes().startswith(_MARK.encode())
    for path in there:
        if path.resolve() in sources or not is_ours:
            raise InputError(f"the result would replace {path}. Give another folder.")


def write_reproducer(found: Reproducer, folder: Path) -> None:
    (feed,) = found.criteria.inputs.feeds
    if not can_store(dict(feed)):
        raise InputError("the failure needs an input that is no tensor, which a feed file cannot hold.")
    sides = {"reference": found.reference, "candidate": found.candidate}
    models = {role: role for role, side in sides.items() if side is not None}
    if found.reference is not None and found.reference.graph is found.candidate.graph:
        models["reference"] = "candidate"
    # Until the end this names no model, so that a kill leaves no config beside files that do not belong together.
    write_file(folder / CONFIG, [f"{_MARK}\n# It was stopped while it wrote.\n".encode()])
    for role, name in _MODELS.items():
        side = sides[role]
        if side is not None and role in models.values():
            write_model(side.graph, folder / name, WeightLayout())
        else:
            (folder / name).unlink(missing_ok=True)
    write_file(folder / FEED, [feed_file(feed)])
    targets = {role: (model, side.backend) for role, model in models.items() if (side := sides[role]) is not None}
    text = config_text({model: _MODELS[model] for model in models.values()}, targets, FEED, found.criteria)
    write_file(folder / CONFIG, [f"{_MARK}\n{text}".encode()])
