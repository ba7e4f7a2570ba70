"""Write a reproducer's config as the YAML that `onnxchain run` reads.

This package is in a lower layer than the pipeline and cannot import its config reader. Tests keep the two in step by
running each kind of config that is written here.
"""

from __future__ import annotations

import dataclasses
import os
import typing
from collections.abc import Mapping
from typing import Any

import yaml

from onnxchain.arguments import default_of, takes_path
from onnxchain.comparators.criteria import Criteria
from onnxchain.comparators.metrics.tolerance import PRESETS, Tolerance
from onnxchain.errors import InputError
from onnxchain.runner_types import backend_names, backend_type
from onnxchain.runners.base import Backend


def config_text(
    files: Mapping[str, str], sides: Mapping[str, tuple[str, Backend]], feed_file: str, criteria: Criteria
) -> str:
    """Return the YAML of a config with one check.

    `files` maps each model's name to its file. `sides` maps `candidate` and `reference` to a model's name and a
    backend. Without a reference, the check only builds the candidate.
    """
    named = {role: f"{model}@{role}_runner" for role, (model, _) in sides.items()}
    judging = {"tolerance": criteria.tolerances and _tolerances(criteria.tolerances), "mask": criteria.mask}
    check = named | {key: value for key, value in judging.items() if value}
    config = {
        "format": 1,
        "models": files,
        "inputs": {"files": [feed_file], "seed": criteria.inputs.seed}
        | ({} if criteria.inputs.generate is None else {"generate": criteria.inputs.generate}),
        "runners": {f"{role}_runner": runner_entry(backend) for role, (_, backend) in sides.items()},
        "checks": [check if "reference" in sides else {"builds": named["candidate"]}],
    }
    return yaml.safe_dump(_plain(config), sort_keys=False, default_flow_style=None, allow_unicode=True)


def _tolerances(tolerances: Mapping[str, Tolerance]) -> object:
    plain = {name: str(each) if each in PRESETS.values() else each for name, each in tolerances.items()}
    return plain[""] if "" in plain and len(set(tolerances.values())) == 1 else plain


def runner_entry(backend: Backend) -> dict[str, Any]:
    """Return a backend's entry under `runners`. Raise `InputError` if its type is not registered."""
    name = next((name for name in backend_names() if backend_type(name) is type(backend)), None)
    if name is None:
        raise InputError(f"a config cannot name {type(backend).__name__}. Register it as a runner type.")
    options = _non_default_fields(backend)
    paths = [key for key, hint in typing.get_type_hints(type(backend)).items() if takes_path(hint)]
    return {"type": name, **options, **{key: _absolute(options[key]) for key in paths if key in options}}


def _non_default_fields(instance: Any) -> dict[str, Any]:
    """Return the fields of a dataclass that differ from their defaults."""
    defaults = {field.name: default_of(field) for field in dataclasses.fields(instance)}
    return {name: value for name, default in defaults.items() if (value := getattr(instance, name)) != default}


def _absolute(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_absolute, value))
    return os.path.abspath(value) if isinstance(value, str | os.PathLike) and os.path.exists(value) else value


def _plain(value: Any) -> Any:
    """Convert a value to plain YAML data, escaping `${` so that the config reader does not expand it."""
    if dataclasses.is_dataclass(value):
        return _plain(_non_default_fields(value))
    if isinstance(value, Mapping):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return os.fspath(value).replace("${", "$${") if isinstance(value, str | os.PathLike) else value
