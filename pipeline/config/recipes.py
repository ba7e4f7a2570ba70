"""Writing the chain that `optimize` has chosen as an ordinary config."""

from __future__ import annotations

import dataclasses
import inspect
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from onnxchain.arguments import default_of
from onnxchain.comparators.tuning.optimize import Optimize
from onnxchain.errors import InputError
from onnxchain.loaders import hub
from onnxchain.loaders.evaluation import StepRecord
from onnxchain.pipeline.config.chains import Model
from onnxchain.pipeline.config.declarations import find_step
from onnxchain.pipeline.config.files import FORMAT
from onnxchain.pipeline.reports.files import write_text
from onnxchain.runner_types import DEFAULT
from onnxchain.runners.inputs.spec import as_inputs

_CRITERIA = ("tolerance", "mask", "outputs", "detections", "roles")


def require_path(path: str, *models: str) -> None:
    if not path.endswith((".yaml", ".yml")) or path in models:
        raise InputError(f"--recipe takes the name of a .yaml file to write, not {path!r}.")


def write_recipe(
    path: str, source: str, output: str, model: Model, records: Sequence[StepRecord], options: Mapping[str, Any]
) -> None:
    """Write the steps, their check and the saving. Paths are relative to the recipe, as in any config."""
    folder, search = Path(path).parent, next(step for step in model.steps if isinstance(step, Optimize))
    target = {} if options["target"] == DEFAULT else {"runner": options["target"]}
    steps: list[Any] = []
    for call in next(record.recipe for record in records if record.recipe):
        arguments = {key: _escaped(value) for key, value in call.arguments.items()}
        if "target" in inspect.signature(find_step(call.step)).parameters:
            arguments = {"target": options["target"]} | arguments
        if call.step == "Verify":
            given = {key: value for key in _CRITERIA if (value := _plain(getattr(search, key), folder))}
            if list(given.get("tolerance", ())) == [""]:
                given["tolerance"] = given["tolerance"][""]
            arguments = target | given | arguments
            arguments |= {} if steps else {"reference": _path(source, folder)}
        steps.append({call.step: arguments} if arguments else call.step)
    steps.append({"SaveOnnx": {"path": _path(output, folder)}})
    inputs = _plain(as_inputs(search.inputs), folder)
    config = {"format": FORMAT} | ({"inputs": inputs} if inputs else {})
    config |= {"models": {"optimized": {"from": _path(source, folder), "steps": steps}}}
    write_text(path, yaml.safe_dump(config, sort_keys=False, allow_unicode=True, default_flow_style=None, width=120))


def _plain(value: Any, folder: Path, is_path: bool = False) -> Any:
    """Return settings as YAML takes them, without those that have their default."""
    if dataclasses.is_dataclass(value):
        fields = (field for field in dataclasses.fields(value) if not field.metadata.get("python_only"))
        changed = ((field, own) for field in fields if (own := getattr(value, field.name)) != default_of(field))
        return {field.name: _plain(own, folder, "FilePath" in str(field.type)) for field, own in changed}
    if isinstance(value, Mapping):
        return {_escaped(key): _plain(item, folder) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item, folder, is_path) for item in value]
    return _path(value, folder) if is_path and isinstance(value, str | os.PathLike) else _escaped(value)


def _path(path: str | os.PathLike[str], folder: Path) -> Any:
    text = os.fspath(path)
    if not (hub.is_address(text) or os.path.isabs(text)):
        text = Path(os.path.relpath(text, folder)).as_posix() + ("/" if text.endswith("/") else "")
    return _escaped(text)


def _escaped(value: Any) -> Any:
    """Keep a name from being read as a variable."""
    if isinstance(value, Mapping):
        return {_escaped(key): _escaped(item) for key, item in value.items()}
    return value.replace("${", "$${") if isinstance(value, str) else value
