"""Write a reproducer to disk: the models, the feed, and a config that reproduces the failure."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxchain.comparators.criteria import Criteria
from onnxchain.comparators.diff.alignment import computing_nodes
from onnxchain.comparators.reduce.config_text import config_text, runner_entry
from onnxchain.errors import InputError
from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.analysis import refresh_outputs
from onnxchain.loaders.graph.io import WeightLayout, write_model
from onnxchain.loaders.graph.weights import write_file
from onnxchain.runners.inputs.feeds import Feed
from onnxchain.runners.inputs.real.files import feed_file
from onnxchain.runners.side import ModelSide
from onnxchain.runners.tracing.submodels import Submodel
from onnxchain.runners.tracing.trace import Trace

CONFIG = "config.yaml"
FEED = "feed.npz"
_MODELS = {"reference": "reference.onnx", "candidate": "candidate.onnx"}
_MARK = "# Written by onnxchain reduce. `onnxchain run` on this file shows the failure."


@dataclass(frozen=True)
class Reproducer:
    """The models, backends and feed that reproduce a failure."""

    reference: ModelSide | None
    """None if the candidate does not even build."""
    candidate: ModelSide
    criteria: Criteria
    """The settings of the check, with exactly one feed."""
    reason: str

    @property
    def nodes(self) -> list[str]:
        """The op types of the candidate's nodes, except Constant nodes."""
        return [node.op_type for node in computing_nodes(self.candidate.graph.index.main)]


def can_store(feed: Feed) -> bool:
    """Return whether a feed can be saved as an `.npz` file, which holds only tensors."""
    return all(isinstance(value, np.ndarray) for value in feed.values())


def declare_outputs(submodel: Submodel, values: Trace) -> None:
    """Declare the shapes of a submodel's outputs, which the ONNX checker requires."""
    for port, tensor in zip(submodel.graph.index.main.output_ports, submodel.outputs, strict=True):
        form, shape = values.form(tensor), values.cutter.info(tensor).shape
        if port.info.type.HasField("tensor_type") and (shape := form[1] if form else shape) is not None:
            protos.set_shape(port.info, [None] * len(shape))
    refresh_outputs(submodel.graph.index)


def require_safe_to_write(folder: Path, sides: list[ModelSide]) -> None:
    """Raise `InputError` unless a reproducer can be written to the folder safely.

    Each backend must be one that a config can name. Only the files of an earlier reproducer may be overwritten, and
    never a model that is being reduced.
    """
    for side in sides:
        runner_entry(side.backend)
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. Give a folder for the result.")
    existing = [path for name in (CONFIG, FEED, *_MODELS.values()) if (path := folder / name).exists()]
    sources = {side.graph.origin.path.resolve() for side in sides if side.graph.origin.path}
    is_reproducer = (folder / CONFIG).is_file() and (folder / CONFIG).read_bytes().startswith(_MARK.encode())
    for path in existing:
        if path.resolve() in sources or not is_reproducer:
            raise InputError(f"the result would replace {path}. Give another folder.")


def write_reproducer(reproducer: Reproducer, folder: Path) -> None:
    """Write a reproducer's models, feed and config to a folder, replacing any earlier reproducer."""
    (feed,) = reproducer.criteria.inputs.feeds
    if not can_store(dict(feed)):
        raise InputError("the failure needs an input that is not a tensor, and a feed file holds only tensors.")
    sides = {"reference": reproducer.reference, "candidate": reproducer.candidate}
    models = {role: role for role, side in sides.items() if side is not None}
    if reproducer.reference is not None and reproducer.reference.graph is reproducer.candidate.graph:
        models["reference"] = "candidate"
    # Write a placeholder config first, so that a killed process never leaves a usable config beside mismatched files.
    write_file(folder / CONFIG, [f"{_MARK}\n# Incomplete: reduce was stopped while writing these files.\n".encode()])
    for role, name in _MODELS.items():
        side = sides[role]
        if side is not None and role in models.values():
            write_model(side.graph, folder / name, WeightLayout())
        else:
            (folder / name).unlink(missing_ok=True)
    write_file(folder / FEED, [feed_file(feed)])
    checked = {role: (model, side.backend) for role, model in models.items() if (side := sides[role]) is not None}
    text = config_text({model: _MODELS[model] for model in models.values()}, checked, FEED, reproducer.criteria)
    write_file(folder / CONFIG, [f"{_MARK}\n{text}".encode()])
