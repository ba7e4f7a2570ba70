"""Turning token ids into text, by the files beside a model."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from onnxchain.errors import InputError, import_extra, one_line
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.pretrained.sidecars import local_file, model_settings, sidecar_settings
from onnxchain.loaders.pretrained.tokenizers import find_tokenizer
from onnxchain.runners.inputs.spec import Inputs

Decode: TypeAlias = Callable[[Sequence[int]], str]
_NO_CHARACTERS = 0x4E00
"""Where the code points start that stand for classes without a name. All 20,000 of them count as letters."""


def tokenizer_of(graphs: Sequence[Graph], inputs: Inputs) -> Decode | None:
    """Return the decoding of the tokenizer that made the feeds, or else of the one beside a model."""
    given = inputs.text and inputs.text.tokenizer
    beside = (find_tokenizer(graph.origin.path) for graph in graphs)
    if (path := local_file(given, "tokenizer.json") if given else next(filter(None, beside), None)) is None:
        return None
    tokenizers = import_extra("tokenizers", "text")
    try:
        tokenizer = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises no narrower type
        raise InputError(f"{path} is not a tokenizer.json: {one_line(error)}") from error
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
    return lambda ids: str(tokenizer.decode(list(ids), skip_special_tokens=True)).strip()


def as_words(ids: Sequence[int]) -> str:
    """Without a tokenizer, each token counts as a word."""
    return " ".join(map(str, ids))


def ctc_classes(graphs: Sequence[Graph]) -> tuple[int | None, Decode]:
    """Return the blank of a CTC head, if it is stated, and the decoding of its other classes."""
    names: dict[int, str] = {}
    blank = None
    for graph in graphs:
        settings = model_settings(graph)
        if "character" in settings:  # PaddleOCR: the blank, a line for each character, and a space
            names, blank = dict(enumerate(["", *str(settings["character"][0]).splitlines(), " "])), 0
        elif vocabulary := sidecar_settings(graph.origin.path, "vocab.json"):  # wav2vec 2.0
            names = {number: name.replace("|", " ") for name, number in vocabulary.items() if isinstance(number, int)}
            blank = settings.get("pad_token_id", [None])[0]
    return blank, lambda ids: "".join(names.get(each, chr(_NO_CHARACTERS + each)) for each in ids).strip()
