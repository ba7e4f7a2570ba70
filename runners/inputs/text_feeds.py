"""Feeds made by tokenizing the lines of a text file."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxchain.errors import InputError, import_extra, listed, one_line
from onnxchain.loaders import hub
from onnxchain.loaders.graph import Graph, dtypes
from onnxchain.loaders.graph.io import require_file
from onnxchain.runners.inputs.decoder import Decoder
from onnxchain.runners.inputs.feeds import Feed, full_batches, is_fixed, model_inputs
from onnxchain.runners.inputs.roles import analyze_for_feeds, find_roles
from onnxchain.runners.inputs.size_constraints import position_limit
from onnxchain.runners.inputs.spec import Text

_DEFAULT_LENGTH = 512


def text_feeds(text: Text, graph: Graph, decoder: Decoder | None, spare: int) -> Iterator[tuple[str, Feed]]:
    """Yield a feed for each line, with the words that name it. A model with a fixed batch gets that many lines."""
    inputs, analysis = model_inputs(graph), analyze_for_feeds(graph)
    roles = find_roles(analysis)
    along = {
        n: s
        for n, s in inputs.items()
        if s.dtype is not None and len(s.shape or (0, 0)) == 2 and n not in (decoder.cache if decoder else ())
    }
    candidates = [
        n for n, s in along.items() if dtypes.is_integer(s.dtype) and not (roles[n].is_mask or roles[n].is_position)
    ]
    if not candidates:
        raise InputError(f"text needs an input for token ids, and the model has only {listed(inputs)}.")
    tokens = max(candidates, key=lambda name: (name.endswith("input_ids"), len(roles[name].rows or ())))
    batch, width = (size if isinstance(size, int) and is_fixed(size) else 0 for size in inputs[tokens].shape or (0, 0))
    settings, vocabulary = _read_settings(text), roles[tokens].rows
    own_limit = (settings.get("truncation") or {}).get("max_length", _DEFAULT_LENGTH)
    room = position_limit(analysis, [name for name, role in roles.items() if role.is_position])
    length = text.max_length or (own_limit if room is None else max(min(own_limit, room - spare), 1))
    tokenizer = _tokenizer(text, settings, min(length, width or length))
    pad_id = (settings.get("padding") or {}).get("pad_id", 0)
    for lines in full_batches(_lines(Path(text.file).expanduser()), batch or 1):
        label, encodings = f"{text.file}:{lines[0][0]}", [tokenizer.encode(line) for _, line in lines]
        ids = _padded([encoding.ids for encoding in encodings], width, pad_id)
        if vocabulary and ids.max(initial=0) >= vocabulary.stop:
            raise InputError(
                f"{label}: the tokenizer gives the id {ids.max()}, and the model knows only {vocabulary.stop} tokens. "
                "Use the model's own tokenizer."
            )
        feed = {tokens: ids}
        for name in along:
            if roles[name].is_position:
                feed[name] = np.broadcast_to(np.arange(ids.shape[1]), ids.shape)
            elif "type" in name.lower() or "segment" in name.lower():
                feed[name] = _padded([encoding.type_ids for encoding in encodings], width)
            elif roles[name].is_mask:
                feed[name] = _padded([encoding.attention_mask for encoding in encodings], width) ^ (
                    "pad" in name.lower()
                )
        if ids.size:
            yield label, {name: value.astype(inputs[name].dtype) for name, value in feed.items()}


def _padded(rows: list[Sequence[int]], width: int, fill: int = 0) -> dtypes.Array:
    width = max(width, *map(len, rows))
    return np.array([[*row, *[fill] * (width - len(row))] for row in rows], np.int64)


def _read_settings(text: Text) -> dict[str, Any]:
    is_remote = hub.is_address(text.tokenizer)
    path = hub.fetch_model(str(text.tokenizer), with_data=False) if is_remote else Path(text.tokenizer).expanduser()
    path = path / "tokenizer.json" if path.is_dir() else path
    require_file(path)
    try:
        return dict(json.loads(path.read_bytes()))
    except (TypeError, ValueError) as error:
        raise InputError(f"{text.tokenizer} is not a tokenizer.json: {one_line(error)}") from error


def _tokenizer(text: Text, settings: dict[str, Any], max_length: int) -> Any:
    """Return a tokenizer that truncates and does not pad. That is set in its JSON, which all versions read alike."""
    tokenizers = import_extra("tokenizers", "text")
    truncation = {"direction": "Right", "max_length": max_length, "strategy": "LongestFirst", "stride": 0}
    try:
        tokenizer = tokenizers.Tokenizer.from_str(json.dumps(settings | {"truncation": truncation, "padding": None}))
        return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from version 1.0 on
    except Exception as error:  # the library raises no narrower type
        raise InputError(f"{text.tokenizer} is not a tokenizer.json: {one_line(error)}") from error


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the lines that are not blank, with their numbers."""
    require_file(path)
    is_empty = True
    try:
        with open(path, encoding="utf-8-sig") as file:
            for number, line in enumerate(file, 1):
                if "\0" in line:
                    raise UnicodeError
                if line.strip():
                    is_empty = False
                    yield number, line.rstrip("\n")
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it in that encoding.") from error
    if is_empty:
        raise InputError(f"{path} has no text.")
