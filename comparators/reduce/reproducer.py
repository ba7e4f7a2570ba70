"""A failure on disk: the models, the feed, and a config that shows it again."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from onnxchain.comparators.compare import Criteria
from onnxchain.comparators.diff.alignment import computing_nodes
from onnxchain.comparators.metrics.tolerance import PRESETS, Tolerance
from onnxchain.errors import InputError
from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.analysis.value_info import refresh_outputs
from onnxchain.loaders.graph.io.writer import Layout, write_model
from onnxchain.loaders.graph.weights.atomic_write import write_file
from onnxchain.runners.base import Backend
from onnxchain.runners.inputs.feeds import Feed, feed_file
from onnxchain.runners.registry import backend_names, backend_type
from onnxchain.runners.side import Side
from onnxchain.runners.tracing.submodels import Part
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


def declare_outputs(part: Part, values: Trace) -> None:
    """State the outputs' shapes, without which a model does not pass the checker."""
    for port, tensor in zip(part.graph.index.main.output_ports, part.outputs, strict=True):
        form, shape = values.form(tensor), values.cutter.fact(tensor).shape
        if port.info.type.HasField("tensor_type") and (shape := form[1] if form else shape) is not None:
            protos.set_shape(port.info, [None] * len(shape))
    refresh_outputs(part.graph.index)


def require_room(folder: Path, sides: list[Side]) -> None:
    """Raise unless all can be written, and all that it would replace is an earlier result."""
    for side in sides:
        _runner(side.backend)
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
            write_model(side.graph, folder / name, Layout())
        else:
            (folder / name).unlink(missing_ok=True)
    write_file(folder / FEED, [feed_file(feed)])
    targets = {role: f"{model}@{role}_runner" for role, model in models.items()}
    judging = {"tolerance": _tolerances(found.criteria.tolerances), "mask": found.criteria.mask}
    config = {
        "format": 1,
        "models": {model: _MODELS[model] for model in models.values()},
        "inputs": {"files": [FEED], "seed": found.criteria.inputs.seed},
        "runners": {f"{role}_runner": _runner(side.backend) for role, side in sides.items() if side is not None},
        "checks": [
            targets | {key: value for key, value in judging.items() if value}
            if found.reference
            else {"builds": targets["candidate"]}
        ],
    }
    text = yaml.safe_dump(_plain(config), sort_keys=False, default_flow_style=None, allow_unicode=True)
    write_file(folder / CONFIG, [f"{_MARK}\n{text}".encode()])


def _tolerances(tolerances: Mapping[str, Tolerance]) -> object:
    plain = {name: str(one) if one in PRESETS.values() else one for name, one in tolerances.items()}
    return plain[""] if len(set(tolerances.values())) == 1 else plain


def _runner(backend: Backend) -> dict[str, Any]:
    name = next((name for name in backend_names() if backend_type(name) is type(backend)), None)
    if name is None:
        raise InputError(f"a config cannot name {type(backend).__name__}. Register it as a runner type.")
    options = _given(backend)
    paths = [field.name for field in dataclasses.fields(backend) if "FilePath" in str(field.type)]
    return {"type": name, **options, **{key: _absolute(options[key]) for key in paths if key in options}}


def _given(instance: Any) -> dict[str, Any]:
    """The fields that do not have their defaults."""
    defaults = {
        field.name: field.default if field.default_factory is dataclasses.MISSING else field.default_factory()
        for field in dataclasses.fields(instance)
    }
    return {name: value for name, default in defaults.items() if (value := getattr(instance, name)) != default}


def _absolute(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_absolute, value))
    return os.path.abspath(value) if isinstance(value, str | os.PathLike) and os.path.exists(value) else value


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return _plain(_given(value))
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return os.fspath(value).replace("${", "$${") if isinstance(value, str | os.PathLike) else value
