"""The JSON Schema of a config, made from the declarations of the steps and runners that are installed."""

from __future__ import annotations

import dataclasses
import inspect
import os
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from onnx import ModelProto

from onnxchain._lazy import is_built_in
from onnxchain.arguments import members
from onnxchain.comparators.metrics.tolerance import PRESETS, Tolerance
from onnxchain.pipeline.config.checks import KINDS
from onnxchain.pipeline.config.declarations import dataclasses_in, field_docs, find_step, parameters, step_names
from onnxchain.pipeline.config.files import FORMAT
from onnxchain.pipeline.config.matrix import EXCLUDE
from onnxchain.runners.base import Backend
from onnxchain.runners.inputs.spec import Inputs
from onnxchain.runners.registry import DEFAULT, backend_names, backend_type

Schema = dict[str, Any]
_VARIABLE: Schema = {"type": "string", "pattern": r"\$\{[^{}]+\}"}
_NULL: Schema = {"type": "null"}
# YAML takes some names for numbers or booleans, and its older version takes 1e-5 for text.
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
    model = _record({"from": _about("Another model's name, or a path.", _TEXT), "steps": _ref("steps")})
    sections = {
        "format": _about("The version of the config format.", {"const": FORMAT}),
        "vars": _about("Values for ${name}. --set overrides them.", {"type": ["object", "null"]}),
        "matrix": _about("Variables with several values. The config runs once for each combination.", _matrix()),
        "models": _about(
            "Each is a path, a list of steps, or {from, steps}.", _each(_any(_TEXT, model, _steps_list()))
        ),
        "inputs": _about("What the checks are fed.", _ref("inputs")),
        "runners": _about(
            "Backends with their options, by name.",
            _each(_ref("runner"))
            | {"properties": {name: _any(_ref("runner"), runners[name], _NULL) for name in runners}},
        ),
        "checks": _about("What has to agree with what.", _any(_list(_check()), _NULL)),
    }
    typed = [schema | {"required": [] if name == DEFAULT else ["type"]} for name, schema in runners.items()]
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "onnxchain pipeline",
        **_record(sections),
        "definitions": {
            "step": _step(),
            "steps": _any(_ref("step"), _steps_list(), _NULL),
            "inputs": _any(_declared(Inputs), _NULL),
            "runner": _any({"enum": backend_names()}, *typed),
            "tolerance": _any({"enum": list(PRESETS)}, _NUMBER, _declared(Tolerance)),
        },
    }


def _any(*choices: Schema) -> Schema:
    """One of the choices, or a variable."""
    flat = [
        one for choice in (*choices, _VARIABLE) for one in (choice["anyOf"] if [*choice] == ["anyOf"] else [choice])
    ]
    return {"anyOf": [one for position, one in enumerate(flat) if one not in flat[:position]]}


def _ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _about(description: str, schema: Schema) -> Schema:
    return {"description": description, **({"allOf": [schema]} if "$ref" in schema else schema)}


def _record(properties: Mapping[str, Schema], required: Sequence[str] = ()) -> Schema:
    needs = {"required": list(required)} if required else {}
    return {"type": "object", "properties": dict(properties), "additionalProperties": False, **needs}


def _each(value: Schema) -> Schema:
    return {"type": ["object", "null"], "additionalProperties": value}


def _list(item: Schema) -> Schema:
    """A lone value is a list of one."""
    return _any({"type": "array", "items": _any(item)}, item)


def _steps_list() -> Schema:
    return {"type": "array", "items": _ref("steps")}


def _matrix() -> Schema:
    exclude = _about("Combinations to leave out. A value may be a pattern.", _list({"type": "object"}))
    return {"type": ["object", "null"], "properties": {EXCLUDE: exclude}}


def _check() -> Schema:
    keys = {
        "reference": _about("MODEL@RUNNER, which the candidates must agree with.", _TEXT),
        "golden": _about("A folder of stored feeds and outputs, which the candidates must agree with.", _TEXT),
        "builds": _about("MODEL@RUNNER that only has to build.", _list(_TEXT)),
        "candidate": _about("MODEL@RUNNER, or several. The runner defaults to onnxruntime.", _list(_TEXT)),
        "tolerance": _about("A preset, a relative L2 error, limits, or one of these for each output.", _of(Tolerance)),
        "mask": _about("An input whose zeros mark positions to ignore.", _of(str | None)),
        "inputs": _about("In place of the config's inputs.", _ref("inputs")),
        "max_slowdown": _about("How many times as long as the reference a candidate may take.", _of(float | None)),
        "locate": _about("Whether a mismatch is traced to its node. The default is true.", _of(bool | None)),
    }
    needs = [{"required": [kind, *({"candidate"} & set(others))]} for kind, others in KINDS.items()]
    return _record(keys) | {"anyOf": needs}


def _step() -> Schema:
    bare, with_arguments = [], {}
    for name in step_names():
        step = find_step(name)
        declared = list(parameters(step).values())
        forms = [_declared(step)]
        if declared and bool not in members(declared[0].hint):  # a lone value or a list is the first argument
            forms.append({"allOf": [_of(declared[0].hint), {"not": {"type": ["object", "null", "boolean"]}}]})
        if not any(parameter.is_required for parameter in declared):
            bare.append({"const": name, "description": _summary(step)})
            forms.append(_NULL)
        with_arguments[name] = _about(_summary(step), _any(*forms))
    return _any(*bare, _record(with_arguments) | {"minProperties": 1, "maxProperties": 1})


def _runner(name: str) -> Schema:
    schema = _declared(backend_type(name))
    schema["properties"] = {"type": _about(_summary(backend_type(name)), _any({"const": name})), **schema["properties"]}
    return schema


def _summary(declaration: type) -> str:
    return " ".join((inspect.getdoc(declaration) or "").split("\n\n")[0].split())


def _declared(declaration: type) -> Schema:
    docs: dict[str, str] = {}
    with suppress(OSError):  # a package may come without its source
        docs = field_docs(declaration)
    declared, properties = parameters(declaration), {}
    for name, parameter in declared.items():
        properties[name] = _about(docs.get(name, ""), _of(parameter.hint))
        if isinstance(parameter.default, bool | int | float | str):
            properties[name]["default"] = parameter.default
    return _record(properties, [name for name, parameter in declared.items() if parameter.is_required])


def _of(hint: Any) -> Schema:
    """What a config may give for a type. This follows `Binder.convert`."""
    kinds = list(members(hint))
    origin, arguments = typing.get_origin(hint) or hint, typing.get_args(hint)
    if ModelProto in kinds:
        return _any(_TEXT, _NULL)
    if Backend in kinds:
        return _any(_list(_any(_TEXT, _ref("runner"))), _NULL)
    if Tolerance in kinds:
        return _any(_ref("tolerance"), _each(_ref("tolerance")))
    if origin in (typing.Union, types.UnionType):
        # Beside a dataclass, a mapping is read as that.
        nested = dataclasses_in(hint)
        others = _any(*(_of(one) for one in arguments if one not in nested))
        return _any(_declared(nested[0]), {"allOf": [others, {"not": {"type": "object"}}]}) if nested else others
    if origin is typing.Literal:
        return _any({"enum": list(arguments)})
    if origin in (Mapping, dict):
        return _any({"type": "object", "additionalProperties": _of(arguments[1]) if arguments else {}})
    if origin in (Sequence, list, tuple, set, frozenset):
        return _list(_any(*(_of(one) for one in arguments or [Any] if one is not Ellipsis)))
    if isinstance(origin, type) and dataclasses.is_dataclass(origin):
        return _any(_declared(origin))
    if origin in _SCALARS:
        return _any(_SCALARS[origin])
    is_python_only = origin in (Callable, Iterable) or (isinstance(origin, type) and is_built_in(origin))
    return _any() if is_python_only else {}
