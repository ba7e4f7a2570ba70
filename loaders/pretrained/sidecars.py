"""The files that a publisher puts beside a model: its config, tokenizer and preprocessor."""

from __future__ import annotations

import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from onnxchain.errors import InputError, one_line
from onnxchain.loaders import hub
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.io import require_file

SIDECARS = (
    *(
        "config.json",
        "genai_config.json",
        "generation_config.json",
        "preprocessor_config.json",
        "processor_config.json",
    ),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"),
    *("vocab.json", "vocab.txt", "merges.txt", "normalizer.json", "tokenizer.model", "spiece.model"),
)
_USUAL_CONTEXT = 8192


def find_sidecar(model: Path | None, name: str, *, fetches: bool = False) -> Path | None:
    """Return the file beside a model or, if that is in a folder `onnx`, one level up. It may be on the Hub too."""
    if model is None:
        return None
    folders = model.parents[: 2 if model.parent.name == "onnx" else 1]
    found = next((folder / name for folder in folders if (folder / name).is_file()), None)
    inner = f"onnx/{name}" if name.endswith(".onnx") and len(folders) > 1 else name
    if found is None and fetches and (address := hub.address_in_same_repo(model, inner)):
        with suppress(InputError):
            return hub.fetch_model(address, with_data=False)
    return found


def sidecar_files(model: Path | None) -> list[Path]:
    return [path for name in SIDECARS if (path := find_sidecar(model, name))]


def local_file(location: str | os.PathLike[str], name: str) -> Path:
    """Return the file at a path or an `hf://` address. A folder stands for its file of this `name`."""
    path = hub.fetch_model(str(location), with_data=False) if hub.is_address(location) else Path(location).expanduser()
    require_file(path := path / name if path.is_dir() else path)
    return path


def read_settings(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise InputError(f"{path} is not a JSON file of settings: {one_line(error)}") from error


def sidecar_settings(model: Path | None, *names: str) -> dict[str, Any]:
    """Return the settings in some files beside a model, where a later file wins. Those that are null are left out."""
    found: dict[str, Any] = {}
    for path in filter(None, (find_sidecar(model, name) for name in names)):
        with suppress(InputError):  # a file of so common a name may belong to anything
            found |= {key: value for key, value in read_settings(path).items() if value is not None}
    return found


def model_settings(graph: Graph) -> dict[str, tuple[Any, str]]:
    """Return what a model's metadata and configs say, by key, each value with its source."""
    found: dict[str, tuple[Any, str]] = {e.key: (e.value, "the model's metadata") for e in graph.header.metadata_props}
    for name in ("genai_config.json", "config.json"):
        with suppress(InputError):  # a file of so common a name may belong to anything
            settings = read_settings(path) if (path := find_sidecar(graph.origin.path, name)) else {}
            inner = settings.get("model")
            found |= {key: (value, name) for key, value in (inner if isinstance(inner, dict) else settings).items()}
    return found


def context_length(model: Path | None) -> int:
    """Return the most tokens that a decoder is meant for, by its configs."""
    own = sidecar_settings(model, "config.json") | sidecar_settings(model, "genai_config.json").get("model", {})
    lengths = (own.get(key) for key in ("context_length", "max_position_embeddings", "n_positions"))
    return next((length for length in lengths if isinstance(length, int) and length > 0), _USUAL_CONTEXT)
