"""Writing a model as a folder, with the configs and the tokenizer that were beside its source."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, TypeAlias

from onnxchain.errors import InputError, listed
from onnxchain.loaders.cache_names import CACHE_SWITCH, DECODER_TOKENS
from onnxchain.loaders.graph import Graph, graph_size, passes
from onnxchain.loaders.graph.io import WeightLayout, write_model
from onnxchain.loaders.graph.weights import write_file
from onnxchain.loaders.pretrained import folders
from onnxchain.loaders.pretrained.genai_config import NotForGenaiError, genai_config
from onnxchain.loaders.pretrained.sidecars import sidecar_files, sidecar_settings
from onnxchain.loaders.pretrained.tokenizers import TOKENIZER, find_tokenizer

Layout: TypeAlias = Literal["optimum", "genai"]
_MAX_FILE_BYTES = 2 * 10**9


def write_folder(graph: Graph, folder: Path, layout: Layout | None, weights: WeightLayout) -> None:
    """Save each part. Without a `layout`, the folder has optimum's, and a config for genai too if that runs it."""
    parts = {folders.SINGLE: graph} if layout == "genai" else {f"onnx/{n}": part for n, part in _parts(graph).items()}
    paths = {path.name: path for path in sidecar_files(graph.origin.path) if path.name != folders.GENAI_CONFIG}
    if tokenizer := find_tokenizer(graph.origin.path):
        paths[TOKENIZER] = tokenizer
    texts = {name: path.read_bytes() for name, path in paths.items()}
    try:
        if layout != "optimum":
            texts[folders.GENAI_CONFIG] = _json(genai_config(graph, next(iter(parts))))
    except NotForGenaiError as error:
        if layout:
            raise InputError(f"onnxruntime-genai cannot run this model: {error}.") from error
    _require_no_other_model(folder, [*parts, *texts])
    apart = [name for name, part in parts.items() if weights.data_name is not None or _is_large(part)]
    if "config.json" in texts and layout != "genai":
        texts["config.json"] = _with_data_files(texts["config.json"], graph, [Path(name).name for name in apart])
    for name, part in parts.items():
        part = part.copy()
        part.origin = replace(part.origin, external_data=False)
        write_model(
            part, folder / name, replace(weights, data_name=f"{Path(name).name}_data" if name in apart else None)
        )
    for name, text in texts.items():
        write_file(folder / name, [text])
    graph.notes.append(f"wrote {listed([*parts, *texts], 4)}")


def _parts(graph: Graph) -> dict[str, Graph]:
    if not passes.has_parts(graph):
        return {folders.MERGED if CACHE_SWITCH in graph.index.main.tensors else folders.SINGLE: graph}
    parts = passes.split_parts(graph)
    names = {DECODER_TOKENS: "input_ids", "decoder_attention_mask": "attention_mask"}
    parts.decoder.rename_tensors({old: new for old, new in names.items() if old in parts.decoder.index.main.tensors})
    return {folders.ENCODER: parts.encoder, folders.MERGED: parts.decoder}


def _is_large(graph: Graph) -> bool:
    return graph_size(graph).bytes > _MAX_FILE_BYTES


def _require_no_other_model(folder: Path, written: list[str]) -> None:
    """An older model in the folder could be read in place of the new one."""
    found = folders.model_files({*(folders.file_names(folder) if folder.is_dir() else ()), *written})
    if others := [name for name in found if name not in written]:
        raise InputError(f"{folder} has another model, {listed(others)}. Remove that, or save to another folder.")


def _with_data_files(text: bytes, graph: Graph, models: list[str]) -> bytes:
    """transformers.js fetches external data only for the models that the config lists."""
    config, key = sidecar_settings(graph.origin.path, "config.json"), "transformers.js_config"
    if not (models or "use_external_data_format" in config.get(key, ())):
        return text
    own = config.get(key, {}) | {"use_external_data_format": dict.fromkeys(models, 1)}
    return _json(json.loads(text) | {key: own})


def _json(settings: dict[str, Any]) -> bytes:
    return json.dumps(settings, indent=2).encode() + b"\n"
