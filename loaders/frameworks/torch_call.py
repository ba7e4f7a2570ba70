"""Call a PyTorch module with the inputs of an ONNX model, and find that model's outputs in the result."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from onnxchain.errors import InputError, listed
from onnxchain.loaders.frameworks.torch_values import leaves

_CACHE_PARAMETERS = ("past_key_values", "past_key_value", "past", "kv_cache", "cache")
_CACHE_PREFIX = re.compile(r"^(past|present)s?([._]?key_?values?)?", re.IGNORECASE)
_EXPORT_ONLY = "use_cache_branch"


def call(module: Any, feed: Mapping[str, Any], **constants: Any) -> Any:
    """Call a module with a feed of tensors: by name where `forward` has that name, and otherwise by position.

    Names such as `xs.0` and `xs.1` become one nested argument, and those of a decoder's cache become its cache.
    """
    declared = list(inspect.signature(module.forward).parameters.values())
    named = {p.name: p for p in declared if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    rest = {name: value for name, value in feed.items() if name not in named and name != _EXPORT_ONLY}
    arguments = {name: value for name, value in feed.items() if name in named} | constants
    parameter = next((name for name in _CACHE_PARAMETERS if name in named and name not in arguments), None)
    if parameter and (past := [name for name in rest if name.lower().startswith("past")]):
        arguments[parameter] = _cache(module, {name: rest.pop(name) for name in _in_cache_order(past)})
        arguments |= {"use_cache": True} if "use_cache" in named else {}
    for root in named.keys() - arguments.keys():
        paths = [name for name in rest if name.startswith(f"{root}.")]
        # The TorchScript exporter calls a plain argument `input.1`.
        if len(paths) > 1 or (paths and not re.fullmatch(r"[1-9]\d*", paths[0].partition(".")[2])):
            arguments[root] = _nested({name.partition(".")[2]: rest.pop(name) for name in paths})
    free = [p for p in named.values() if p.name not in arguments]
    kinds = {p.kind for p in declared}
    if (
        inspect.Parameter.VAR_KEYWORD in kinds
        and (arguments or len(declared) == 1)
        and all(p.default is not p.empty for p in free)
    ):
        arguments, rest = arguments | rest, {}
    arguments |= {p.name: rest.pop(name) for p, name in zip(free, list(rest), strict=False)}
    if rest and inspect.Parameter.VAR_POSITIONAL not in kinds:
        raise InputError(
            f"{type(module).__name__}.forward has no argument for {listed(rest)}. It takes {listed(named)}."
        )
    if missing := [p.name for p in free if p.name not in arguments and p.default is p.empty]:
        raise InputError(f"{type(module).__name__}.forward needs {listed(missing)}, which the model has no input for.")
    leading = [p for p in named.values() if p.kind == p.POSITIONAL_ONLY or (rest and p.kind != p.KEYWORD_ONLY)]
    return module(*(arguments.pop(p.name, p.default) for p in leading), *rest.values(), **arguments)


def find_outputs(result: Any, names: Sequence[str]) -> dict[str, Any]:
    """Return the tensor for each output name: the one with that key or field name, or else the next by position."""
    left = dict(leaves(result))
    found = {name: left.pop(name) for name in names if name in left}
    cache, wanted = ([n for n in each if n not in found and _CACHE_PREFIX.match(n)] for each in (left, names))
    if len(cache) == len(wanted):
        found |= {n: left.pop(leaf) for n, leaf in zip(_in_cache_order(wanted), _in_cache_order(cache), strict=True)}
    others = [name for name in names if name not in found]
    if len(left) < len(others):
        raise InputError(f"the module returns no tensor for {listed(others[len(left) :])}, which the model outputs.")
    found |= zip(others, left.values(), strict=False)
    return {name: found[name] for name in names}


def _layer(name: str) -> int:
    return int(number[0]) if (number := re.search(r"\d+", name)) else 0


def _in_cache_order(names: Sequence[str]) -> list[str]:
    """Sort by layer, and within a layer the decoder's key and value before the encoder's."""
    return sorted(names, key=lambda n: (_layer(n), "encoder" in n, "val" in _CACHE_PREFIX.sub("", n)))


def _cache(module: Any, tensors: Mapping[str, Any]) -> Any:
    """Return a transformers cache for a model of that library, and otherwise a tuple with an entry for each layer."""
    layers: dict[int, list[Any]] = {}
    for name, tensor in tensors.items():
        layers.setdefault(_layer(name), []).append(tensor)
    if not any(type(inner).__module__.startswith("transformers") for inner in module.modules()):
        return tuple(tuple(layer) if len(layer) > 1 else layer[0] for layer in layers.values())
    library = sys.modules["transformers"]
    own, cross = library.DynamicCache(), library.DynamicCache()
    for number, layer in enumerate(layers.values()):
        own.update(*layer[:2], number)
        if len(layer) == 4:
            cross.update(*layer[2:], number)
    return library.EncoderDecoderCache(own, cross) if cross.layers else own


def _nested(values: Mapping[str, Any]) -> Any:
    if list(values) == [""]:
        return values[""]
    groups: dict[str, dict[str, Any]] = {}
    for path, value in values.items():
        groups.setdefault(path.partition(".")[0], {})[path.partition(".")[2]] = value
    members = {key: _nested(group) for key, group in groups.items()}
    return [members[key] for key in sorted(members, key=int)] if all(map(str.isdigit, members)) else members
