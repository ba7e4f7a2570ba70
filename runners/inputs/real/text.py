"""Feeds made by tokenizing the lines of a text file."""

from __future__ import annotations

import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxchain.errors import InputError, counted, import_extra, one_line
from onnxchain.loaders.base import FilePath
from onnxchain.loaders.graph import Graph, dtypes
from onnxchain.loaders.graph.io import require_file
from onnxchain.loaders.pretrained.sidecars import local_file, read_settings
from onnxchain.loaders.pretrained.tokenizers import find_tokenizer
from onnxchain.loaders.tensor_metadata import TensorSpec
from onnxchain.runners.inputs.feeds import Feed, is_fixed, model_inputs
from onnxchain.runners.inputs.input_uses import InputUse, analyze_for_feeds, find_uses
from onnxchain.runners.inputs.real.source import FeedContext, FeedSource, full_batches
from onnxchain.runners.inputs.size_constraints import position_limit
from onnxchain.runners.roles.role import Role

_DEFAULT_LENGTH = 512
_TYPE_NAME = re.compile("type|segment", re.IGNORECASE)


@dataclass(frozen=True)
class Text(FeedSource):
    """Feeds made from a text file, with one sample on each line. This needs the extra `text`."""

    file: FilePath
    """A file in UTF-8. Blank lines are skipped. In a `.jsonl` file, each line has a `text` or a chat's `messages`."""
    tokenizer: FilePath | None = None
    """A `tokenizer.json`, as a path or as `hf://owner/repo/tokenizer.json`. The default is the one beside the model."""
    max_length: int | None = None
    """The most tokens of a line to use. The default is the tokenizer's own limit, or else 512, or less if the model
    takes fewer. A warning then says how many lines were cut."""

    def __post_init__(self) -> None:
        if self.max_length is not None and self.max_length < 1:
            raise InputError(f"max_length must be at least 1, not {self.max_length}.")

    def require_files(self) -> None:
        require_file(Path(self.file).expanduser())

    def feeds(self, context: FeedContext) -> Iterator[tuple[str, Feed]]:
        """Yield a feed for each line, with the words that name it. A model with a fixed batch gets that many lines.

        If a mask may be either way round, there is a feed for each way.
        """
        inputs, analysis = model_inputs(context.graph), analyze_for_feeds(context.graph)
        uses = find_uses(analysis, context.roles)
        along = {name: s for name, s in inputs.items() if s.dtype is not None and len(s.shape or (0, 0)) == 2}
        along = {name: spec for name, spec in along.items() if not name.startswith("decoder_")} or along
        tokens = _token_input(along, uses, context.roles)
        batch, width = (
            size if isinstance(size, int) and is_fixed(size) else 0 for size in inputs[tokens].shape or (0, 0)
        )
        path = self._tokenizer_file(context.graph)
        settings, vocabulary = read_settings(path), uses[tokens].rows
        own_limit = (settings.get("truncation") or {}).get("max_length", _DEFAULT_LENGTH)
        room = position_limit(analysis, [name for name, use in uses.items() if use.is_position])
        length = self.max_length or (own_limit if room is None else max(min(own_limit, room - context.spare), 1))
        encode = _Encoder(path, settings, min(length, width or length))
        masks = {name: uses[name].masks for name in along if uses[name].is_mask and not _TYPE_NAME.search(name)}
        context.log.roles.update({name: readings[0] for name, readings in masks.items()})
        pad_id = (settings.get("padding") or {}).get("pad_id", 0)
        for lines in full_batches(_lines(Path(self.file).expanduser()), batch or 1):
            label, encodings = f"{self.file}:{lines[0][0]}", [encode(f"{self.file}:{n}", line) for n, line in lines]
            ids = _padded([encoding.ids for encoding in encodings], width, pad_id)
            if vocabulary and ids.max(initial=0) >= vocabulary.stop:
                raise InputError(
                    f"{label}: the tokenizer gives the id {ids.max()}, and the model knows only {vocabulary.stop} "
                    "tokens. Use the model's own tokenizer."
                )
            if encode.cut and not self.max_length:
                cut = f"{counted(len(encode.cut), 'line')} to {encode.length:,} tokens, first {next(iter(encode.cut))}"
                context.log.warnings["cut"] = f"cut {cut}. Give max_length to choose the length"
            feed, types = {tokens: ids}, _padded([encoding.type_ids for encoding in encodings], width)
            feed |= {name: types for name in along if name != tokens and _TYPE_NAME.search(name)}
            feed |= {
                name: np.broadcast_to(np.arange(ids.shape[1]), ids.shape) for name in along if uses[name].is_position
            }
            is_token = _padded([encoding.attention_mask for encoding in encodings], width)
            for readings in itertools.product(*masks.values()) if ids.size else ():
                feed |= {
                    n: is_token if role.kind == "mask" else 1 - is_token
                    for n, role in zip(masks, readings, strict=True)
                }
                yield label, {name: value.astype(inputs[name].dtype) for name, value in feed.items()}

    def _tokenizer_file(self, graph: Graph) -> Path:
        if self.tokenizer:
            return local_file(self.tokenizer, "tokenizer.json")
        if path := find_tokenizer(graph.origin.path, fetches=True):
            return path
        raise InputError("text needs a tokenizer, and there is no tokenizer.json beside the model. Give --tokenizer.")


def _padded(rows: list[Sequence[int]], width: int, fill: int = 0) -> dtypes.Array:
    width = max(width, *map(len, rows))
    return np.array([[*row, *[fill] * (width - len(row))] for row in rows], np.int64)


def _token_input(inputs: Mapping[str, TensorSpec], uses: Mapping[str, InputUse], roles: Mapping[str, Role]) -> str:
    integers = (name for name, spec in inputs.items() if dtypes.is_integer(spec.dtype))
    if not (names := [name for name in integers if not (uses[name].is_mask or uses[name].is_position)]):
        raise InputError("text needs an input for token ids, of integers and with two axes, and the model has none.")
    given = [name for name in names if name in roles and roles[name].kind == "tokens"]
    return max(given or names, key=lambda name: (name.endswith("input_ids"), len(uses[name].rows or ())))


class _Encoder:
    """Tokenizes a text or a chat, up to a length and without padding."""

    def __init__(self, path: Path, settings: dict[str, Any], length: int) -> None:
        self._path, self.length = path, length
        self.cut: dict[str, None] = {}
        """The lines that were longer."""
        tokenizers = import_extra("tokenizers", "text")
        truncation = {"direction": "Right", "max_length": length, "strategy": "LongestFirst", "stride": 0}
        try:  # all versions of the library read these settings alike
            made = [
                tokenizers.Tokenizer.from_str(json.dumps(settings | {"truncation": t, "padding": None}))
                for t in (truncation, None)
            ]
            self._cutting, self._whole = (each.compile() if hasattr(each, "compile") else each for each in made)
        except Exception as error:  # the library raises no narrower type
            raise InputError(f"{path} is not a tokenizer.json: {one_line(error)}") from error

    def __call__(self, label: str, sample: str | list[Any]) -> Any:
        is_plain = isinstance(sample, str)  # a chat's template has the special tokens already
        if isinstance(sample, str):
            text = sample
        else:
            from onnxchain.runners.inputs.real.chats import render_chat  # Jinja is slow to import

            text = render_chat(sample, self._path, label)
        encoding = self._whole.encode(text, add_special_tokens=is_plain)
        if len(encoding.ids) <= self.length:
            return encoding
        self.cut[label] = None
        return self._cutting.encode(text, add_special_tokens=is_plain)


def _lines(path: Path) -> Iterator[tuple[int, str | list[Any]]]:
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
                    yield (
                        number,
                        _sample(line, f"{path}:{number}")
                        if path.suffix.lower() in (".jsonl", ".ndjson")
                        else line.rstrip("\n"),
                    )
    except UnicodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it in that encoding.") from error
    if is_empty:
        raise InputError(f"{path} has no text.")


def _sample(line: str, label: str) -> str | list[Any]:
    """Return the text or the messages on a line of JSON."""
    try:
        match json.loads(line):
            case {"messages": list(sample)} | {"text": str(sample)} | str(sample):
                return sample
    except ValueError as error:
        raise InputError(f"{label} is not JSON: {one_line(error)}") from error
    raise InputError(f"{label} has neither a `text` nor a list of `messages`.")
