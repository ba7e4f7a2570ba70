"""Call a PyTorch module with the inputs of an ONNX model, and find that model's outputs in the result."""

from __future__ import annotations

import functools
import inspect
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from onnxchain.errors import InputError, listed
from onnxchain.loaders.cache_names import CACHE_PREFIX, CACHE_SWITCH
from onnxchain.loaders.frameworks.torch_values import leaves

_CACHE_PARAMETERS = ("past_key_values", "past_key_value", "past", "kv_cache", "cache")


def call(module: Any, feed: Mapping[str, Any], constants: Mapping[str, Any] | None = None) -> Any:
    """Call a module with a feed of tensors: by name where `forward` has that name, and otherwise by position.

    Names such as `xs.0` and `xs.1` become one nested argument, and those of a decoder's cache become its cache. The
    `constants` of an export are given with names that are exact, so that any unknown one goes to `**kwargs`.
    """
    declared = list(inspect.signature(module.forward).parameters.values())
    named = {p.name: p for p in declared if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    rest = {name: value for name, value in feed.items() if name not in named and name != CACHE_SWITCH}
    arguments = {name: value for name, value in feed.items() if name in named} | dict(constants or {})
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
    takes_keywords = inspect.Parameter.VAR_KEYWORD in kinds and (arguments or len(declared) == 1)
    if takes_keywords and all(p.default is not p.empty for p in free):
        keyword = functools.partial(_keyword_for, module, [p.name for p in free] if constants is None else [])
        arguments, rest = arguments | {keyword(name): value for name, value in rest.items()}, {}
    arguments |= {p.name: rest.pop(name) for p, name in zip(free, list(rest), strict=False)}
    forward = f"{type(module).__name__}.forward"
    if rest and inspect.Parameter.VAR_POSITIONAL not in kinds:
        raise InputError(f"{forward} has no argument for {listed(rest)}. It takes {listed(named)}.")
    if missing := [p.name for p in free if p.name not in arguments and p.default is p.empty]:
        raise InputError(f"{forward} needs {listed(missing)}, which the model has no input for.")
    leading = [p for p in named.values() if p.kind == p.POSITIONAL_ONLY or (rest and p.kind != p.KEYWORD_ONLY)]
    return module(*(arguments.pop(p.name, p.default) for p in leading), *rest.values(), **arguments)


def _keyword_for(module: Any, free: Sequence[str], name: str) -> str:
    """Return the argument that an input stands for, where `**kwargs` would take any name, and perhaps ignore it."""
    if not free or _reads_keyword(module, name):
        return name
    words = set(name.split("_"))
    alike = [other for other in free if words <= set(other.split("_")) or words >= set(other.split("_"))]
    if len(alike := alike or list(free)) > 1:
        forward = f"{type(module).__name__}.forward"
        raise InputError(f"cannot tell which argument of {forward} is {name!r}. Name it as one of {listed(alike, 6)}.")
    return alike[0]


def _reads_keyword(module: Any, name: str) -> bool:
    """Return whether `forward` has a name as a string, or is part of a library that hands keywords on."""
    is_library = type(module).__module__.startswith("transformers")
    return is_library or name in inspect.unwrap(module.forward).__code__.co_consts


def find_outputs(result: Any, names: Sequence[str]) -> tuple[dict[str, Any], list[str]]:
    """Return the tensor for each output name: the one with that key or field name, or else the next by position.

    Also return the paths of the tensors that are left over, apart from a cache.
    """
    left = dict(leaves(result))
    found = {name: left.pop(name) for name in names if name in left}
    cache, wanted = ([n for n in each if n not in found and CACHE_PREFIX.match(n)] for each in (left, names))
    if len(cache) == len(wanted):
        found |= {n: left.pop(leaf) for n, leaf in zip(_in_cache_order(wanted), _in_cache_order(cache), strict=True)}
    others = [name for name in names if name not in found]
    if len(left) < len(others):
        raise InputError(f"the module returns no tensor for {listed(others[len(left) :])}, which the model outputs.")
    found |= zip(others, left.values(), strict=False)
    unused = [path for path in list(left)[len(others) :] if not CACHE_PREFIX.match(path)]
    return {name: found[name] for name in names}, unused


def _layer(name: str) -> int:
    return int(number[0]) if (number := re.search(r"\d+", name)) else 0


def _in_cache_order(names: Sequence[str]) -> list[str]:
    """Sort by layer, and within a layer the decoder's key and value before the encoder's."""
    return sorted(names, key=lambda n: (_layer(n), "encoder" in n, "val" in CACHE_PREFIX.sub("", n)))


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
