"""Reading a model from a folder or a repository, in the layouts of optimum, transformers.js and onnxruntime-genai."""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from onnxchain.errors import InputError, listed
from onnxchain.loaders import hub
from onnxchain.loaders.cache_names import CACHE_SWITCH, DECODER_TOKENS, STATES, STATES_MASK
from onnxchain.loaders.graph import Graph, passes
from onnxchain.loaders.graph.io import read_model
from onnxchain.loaders.graph.ir import edits
from onnxchain.loaders.pretrained.sidecars import SIDECARS, read_settings

GENAI_CONFIG = "genai_config.json"
ENCODER, MERGED, SINGLE = "encoder_model.onnx", "decoder_model_merged.onnx", "model.onnx"
_FIRST, _LATER = "decoder_model.onnx", "decoder_with_past_model.onnx"
_LAYOUTS = ((ENCODER, MERGED), (ENCODER, _FIRST, _LATER), (SINGLE,), (MERGED,), (_FIRST, _LATER))
"""The sets of files that make a model, in the order of preference. Each may lie in `onnx/`."""


def is_folder(location: object) -> bool:
    """Return whether a location is a folder or a whole repository."""
    return hub.is_repo(location) or (isinstance(location, str | os.PathLike) and Path(location).expanduser().is_dir())


def file_names(location: str | os.PathLike[str]) -> list[str]:
    if hub.is_repo(location):
        return hub.repo_files(str(location))
    folder = Path(location).expanduser()
    return [path.relative_to(folder).as_posix() for pattern in ("*", "onnx/*") for path in folder.glob(pattern)]


def has_weights(location: object) -> bool:
    """Return whether a location holds a model of transformers."""
    names = file_names(str(location)) if is_folder(location) else []
    return "config.json" in names and any(map(_is_weights, names))


def needs_export(location: object) -> bool:
    """Return whether a location stands for an export. A local folder's own ONNX files come before its weights."""
    return has_weights(location) and (hub.is_repo(location) or not model_files(file_names(str(location))))


def fetch_weights(location: str | os.PathLike[str]) -> Path:
    """Return the folder with the weights and the configs of a model of transformers."""
    if not has_weights(location):
        raise InputError(f"{location} is no folder or repository with a config.json and .safetensors weights.")
    if not hub.is_repo(location):
        return Path(location).expanduser()
    names = file_names(location)
    return hub.fetch_files(str(location), [name for name in names if name in SIDECARS or _is_weights(name)])


def _is_weights(name: str) -> bool:
    return name.startswith("model") and name.endswith((".safetensors", ".safetensors.index.json"))


def model_files(names: Collection[str]) -> list[str]:
    """Return which of a folder's files are its model, or else its `genai_config.json`, which names that."""
    if GENAI_CONFIG in names:
        return [GENAI_CONFIG]
    layouts = ([folder + name for name in layout] for folder in ("onnx/", "") for layout in _LAYOUTS)
    alone = [name for name in names if name.endswith(".onnx")]
    return next((files for files in layouts if set(files) <= set(names)), alone if len(alone) == 1 else [])


def read_folder(location: str | os.PathLike[str], with_data: bool = True) -> Graph:
    """Return the model in a folder. An encoder and a decoder become one graph with links."""
    names = file_names(location)
    if not (files := model_files(names)):
        found = listed([name for name in sorted(names) if name.endswith(".onnx")], 4)
        raise InputError(
            f"{location} is a folder with {f'several models: {found}. Name one' if found else 'no model'}."
        )
    folder = Path(location).expanduser()
    if hub.is_repo(location):
        folder = hub.fetch_files(str(location), [*files, *(name for name in names if name in SIDECARS)])
    files = _genai_files(folder) if files == [GENAI_CONFIG] else files
    for name in files if hub.is_repo(location) else ():
        hub.fetch_model(str(hub.address_in_same_repo(folder / name, name)), with_data)
    graphs = {Path(name).name: read_model(folder / name, None, not with_data) for name in files}
    if len(graphs) == 1:
        return graphs.popitem()[1]
    decoder = graphs.get(MERGED) or passes.merge_decoders(graphs[_FIRST], graphs[_LATER], CACHE_SWITCH)
    return with_encoder(graphs[ENCODER], decoder) if ENCODER in graphs else decoder


def _genai_files(folder: Path) -> list[str]:
    try:
        settings = read_settings(folder / GENAI_CONFIG)["model"]
        name = str(settings["decoder"]["filename"])
    except (KeyError, TypeError) as error:
        raise InputError(f"{folder / GENAI_CONFIG} does not name the file of its decoder.") from error
    if others := [key for key in ("encoder", "embedding", "vision", "speech") if key in settings]:
        raise InputError(f"{folder / GENAI_CONFIG} has a part {others[0]!r}, and only decoders are read. Name a file.")
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise InputError(f"{folder / GENAI_CONFIG} names {name}, which is outside its folder.")
    return [name]


def with_encoder(encoder: Graph, decoder: Graph) -> Graph:
    """Return one graph that takes the encoder's inputs, and the decoder's tokens as `decoder_input_ids`."""
    encoder, decoder = encoder.copy(), decoder.copy()
    taken, given = ({tensor.name for tensor in each.index.main.inputs} for each in (decoder, encoder))
    if STATES not in taken:
        raise InputError(f"{decoder.origin.path} has no input {STATES!r}, so it is not the decoder of an encoder.")
    names = {"input_ids": DECODER_TOKENS, "attention_mask": "decoder_attention_mask"}
    edits.rename_all(decoder.index, {old: new for old, new in names.items() if old in taken})
    links = {STATES: encoder.index.main.outputs[0].name}
    links |= {STATES_MASK: "attention_mask"} if STATES_MASK in taken and "attention_mask" in given else {}
    notes = list(encoder.notes)
    passes.append_model(encoder, decoder, passes.plan_wiring(encoder, decoder, {}, ""))
    passes.link_parts(encoder, links)
    encoder.notes, encoder.origin = notes, replace(decoder.origin, external_data=False)
    return encoder
