"""The JSON Schema of config files, generated from the dataclasses of the installed steps and runners."""

from __future__ import annotations

import dataclasses
import os
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from onnx import ModelProto

from onnxchain._lazy import is_built_in
from onnxchain.arguments import members
from onnxchain.comparators.criteria import OutputsLike
from onnxchain.comparators.metrics.detections import Detections
from onnxchain.comparators.metrics.tolerance import PRESETS, Tolerance
from onnxchain.loaders.frameworks.torch_module import TorchModule
from onnxchain.loaders.graph.target import TargetSource
from onnxchain.pipeline.config.checks import KINDS
from onnxchain.pipeline.config.declarations import (
    dataclasses_in,
    field_docs,
    find_step,
    paragraphs,
    parameters,
    step_names,
)
from onnxchain.pipeline.config.files import FORMAT
from onnxchain.pipeline.config.matrix import EXCLUDE
from onnxchain.runner_types import DEFAULT, backend_names, backend_type
from onnxchain.runners.base import Backend
from onnxchain.runners.inputs.spec import Inputs
from onnxchain.runners.roles.role import RolesLike

Schema = dict[str, Any]
_VARIABLE: Schema = {"type": "string", "pattern": r"\$\{[^{}]+\}"}
_NULL: Schema = {"type": "null"}
# An editor's YAML parser reads some names as numbers or booleans, and YAML 1.1 reads 1e-5 as a string.
_TEXT: Schema = {"type": ["string", "number", "boolean"]}
_NUMBER: Schema = {"type": ["number", "string"], "pattern": r"^[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?$"}
_SCALARS: dict[Any, Schema] = {
    bool: {"type": "boolean"},
    int: {"type": "integer"},
    float: _NUMBER,
    str: _TEXT,
    os.PathLike: _TEXT,
    type(None): _NULL,
    Any: {},
}


def config_schema() -> Schema:
    runners = {name: _runner(name) for name in backend_names()}
    origin = _described("The model to start from: another model's name, or a path.", _TEXT)
    model = _object({"from": origin, "steps": _ref("steps")})
    module = _dataclass_schema(TorchModule) | {"required": ["script"]}
    steps = {"type": "array", "items": _ref("steps")}
    exclude = _described("Combinations to leave out. A value may be a glob pattern.", _list({"type": "object"}))
    matrix = {"type": ["object", "null"], "properties": {EXCLUDE: exclude}}
    sections = {
        "format": _described("The version of the config format.", {"const": FORMAT}),
        "vars": _described(
            "Variables, used as ${name} elsewhere in the config. --set overrides them.", {"type": ["object", "null"]}
        ),
        "matrix": _described("Variables with several values. The config runs once for each combination.", matrix),
        "models": _described(
            "The models, by name. Each is a path, a list of steps, or {from, steps}.",
            _mapping_of(_any_of(_TEXT, model, _ref("module"), steps)),
        ),
        "inputs": _described("The input data for the checks: how to generate it, or files to read.", _ref("inputs")),
        "runners": _described(
            "Backends with their options, by name.",
            _mapping_of(_ref("runner"))
            | {"properties": {name: _any_of(_ref("runner"), runners[name], _NULL) for name in runners}},
        ),
        "checks": _described(
            "The checks to run. Each has a `reference`, a `golden` or `builds`.", _any_of(_list(_check()), _NULL)
        ),
    }
    typed = [schema | {"required": [] if name == DEFAULT else ["type"]} for name, schema in runners.items()]
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "onnxchain pipeline",
        **_object(sections),
        "definitions": {
            "step": _step(),
            "module": _any_of(module, _object({"TorchModule": module}, ["TorchModule"])),
            "steps": _any_of(_ref("step"), steps, _NULL),
            "inputs": _any_of(_dataclass_schema(Inputs), _NULL),
            "runner": _any_of({"enum": backend_names()}, *typed),
            "tolerance": _any_of({"enum": list(PRESETS)}, _NUMBER, _dataclass_schema(Tolerance)),
        },
    }


def _any_of(*choices: Schema) -> Schema:
    """Return a schema that accepts any of the choices, or a `${variable}`."""
    flat: list[Schema] = []
    for choice in (*choices, _VARIABLE):
        flat += choice["anyOf"] if list(choice) == ["anyOf"] else [choice]
    return {"anyOf": [option for position, option in enumerate(flat) if option not in flat[:position]]}


def _ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _described(description: str, schema: Schema) -> Schema:
    return {"description": description, **({"allOf": [schema]} if "$ref" in schema else schema)}


def _object(properties: Mapping[str, Schema], required: Sequence[str] = ()) -> Schema:
    needs = {"required": list(required)} if required else {}
    return {"type": "object", "properties": dict(properties), "additionalProperties": False, **needs}


def _mapping_of(value: Schema) -> Schema:
    return {"type": ["object", "null"], "additionalProperties": value}


def _list(item: Schema) -> Schema:
    """Return the schema of a list, which also accepts a single item."""
    return _any_of({"type": "array", "items": _any_of(item)}, item)


def _check() -> Schema:
    keys = {
        "reference": _described(
            "The MODEL@RUNNER, or the PyTorch module, whose outputs the candidates must agree with.",
            _any_of(_TEXT, _ref("module")),
        ),
        "golden": _described("A folder of stored inputs and outputs that the candidates must agree with.", _TEXT),
        "builds": _described("One or more MODEL@RUNNER that only have to build. They are not run.", _list(_TEXT)),
        "candidate": _described("One or more MODEL@RUNNER to check. The runner defaults to onnxruntime.", _list(_TEXT)),
        "tolerance": _described(
            "The allowed error: a preset such as fp16, a relative L2 error, limits such as {atol: 1e-3}, "
            "or one of these for each output.",
            _type_schema(Tolerance),
        ),
        "outputs": _described(
            "The names or patterns of the outputs to judge. By default, all are.", _type_schema(OutputsLike)
        ),
        "detections": _described("For a detector, the outputs to match as sets.", _type_schema(Detections | None)),
        "roles": _described("What some inputs or outputs mean, by name.", _type_schema(RolesLike)),
        "mask": _described("An input whose zeros mark the output positions to ignore.", _type_schema(str | None)),
        "inputs": _described("The input data for this check, instead of the top-level `inputs`.", _ref("inputs")),
        "max_slowdown": _described(
            "The highest allowed ratio of a candidate's run time to the reference's.", _type_schema(float | None)
        ),
        "locate": _described(
            "Whether to find the node that causes a mismatch. The default is true.", _type_schema(bool | None)
        ),
    }
    needs = [{"required": [kind, *({"candidate"} & set(others))]} for kind, others in KINDS.items()]
    return _object(keys) | {"anyOf": needs}


def _step() -> Schema:
    bare, with_arguments = [], {}
    for name in step_names():
        step = find_step(name)
        summary = paragraphs(step)[0]
        declared = list(parameters(step).values())
        forms = [_dataclass_schema(step)]
        if declared and bool not in members(declared[0].hint):  # a scalar or a list is the first argument
            forms.append({"allOf": [_type_schema(declared[0].hint), {"not": {"type": ["object", "null", "boolean"]}}]})
        if not any(parameter.is_required for parameter in declared):
            bare.append({"const": name, "description": summary})
            forms.append(_NULL)
        with_arguments[name] = _described(summary, _any_of(*forms))
    return _any_of(*bare, _object(with_arguments) | {"minProperties": 1, "maxProperties": 1})


def _runner(name: str) -> Schema:
    declaration = backend_type(name)
    schema = _dataclass_schema(declaration)
    kind = _described(paragraphs(declaration)[0], _any_of({"const": name}))
    return schema | {"properties": {"type": kind, **schema["properties"]}}


def _dataclass_schema(declaration: type) -> Schema:
    docs: dict[str, str] = {}
    with suppress(OSError):  # a package may come without its source
        docs = field_docs(declaration)
    declared, properties = parameters(declaration), {}
    for name, parameter in declared.items():
        properties[name] = _described(docs.get(name, ""), _type_schema(parameter.hint))
        if isinstance(parameter.default, bool | int | float | str):
            properties[name]["default"] = parameter.default
    previous = getattr(declaration, "source_keyword", None)
    return _object(properties, [name for name, p in declared.items() if p.is_required and name != previous])


def _type_schema(hint: Any) -> Schema:
    """Return the schema of the values that a config may give for a type hint. It mirrors `Binder.convert`."""
    kinds = list(members(hint))
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if ModelProto in kinds or TorchModule in kinds:
        return _any_of(_TEXT, _ref("module"), _NULL)
    if Backend in kinds or TargetSource in kinds:
        return _any_of(_list(_any_of(_TEXT, _ref("runner"))), _NULL)
    if Tolerance in kinds:
        return _any_of(_ref("tolerance"), _mapping_of(_ref("tolerance")))
    if origin in (typing.Union, types.UnionType):
        # If the union includes a dataclass, a mapping is always read as that dataclass.
        nested = dataclasses_in(hint)
        others = _any_of(*(_type_schema(argument) for argument in arguments if argument not in nested))
        not_a_mapping = {"allOf": [others, {"not": {"type": "object"}}]}
        return _any_of(_dataclass_schema(nested[0]), not_a_mapping) if nested else others
    if origin is typing.Literal:
        return _any_of({"enum": list(arguments)})
    if origin in (Mapping, dict):
        return _any_of({"type": "object", "additionalProperties": _type_schema(arguments[1]) if arguments else {}})
    if origin in (Sequence, list, tuple, set, frozenset):
        return _list(_any_of(*(_type_schema(argument) for argument in arguments or [Any] if argument is not Ellipsis)))
    if isinstance(origin, type) and dataclasses.is_dataclass(origin):
        return _any_of(_dataclass_schema(origin))
    if origin in _SCALARS:
        return _any_of(_SCALARS[origin])
    is_python_only = origin in (Callable, Iterable) or (isinstance(origin, type) and is_built_in(origin))
    return _any_of() if is_python_only else {}
