"""Finding the `tokenizer.json` of a model. Where there is only a vocabulary, transformers makes one."""

from __future__ import annotations

import atexit
import functools
import importlib.util
import shutil
import tempfile
from pathlib import Path

from onnxchain.errors import import_extra
from onnxchain.loaders.pretrained.checkpoint import quiet
from onnxchain.loaders.pretrained.sidecars import find_sidecar

TOKENIZER = "tokenizer.json"
_VOCABULARIES = ("vocab.txt", "merges.txt", "spiece.model", "tokenizer.model")


def find_tokenizer(model: Path | None, *, fetches: bool = False) -> Path | None:
    if path := find_sidecar(model, TOKENIZER, fetches=fetches):
        return path
    vocabulary = next(filter(None, (find_sidecar(model, name) for name in _VOCABULARIES)), None)
    is_possible = vocabulary and find_sidecar(model, "config.json") and importlib.util.find_spec("transformers")
    return _converted(vocabulary, vocabulary.stat().st_mtime_ns) if vocabulary and is_possible else None


@functools.cache
def _converted(vocabulary: Path, version: int) -> Path | None:
    library, folder = import_extra("transformers", "transformers"), Path(tempfile.mkdtemp(prefix="onnxchain-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    with quiet(library):
        try:
            library.AutoTokenizer.from_pretrained(vocabulary.parent, trust_remote_code=False).save_pretrained(folder)
        except Exception:  # the library raises no narrower type, and the caller says that a tokenizer is missing
            return None
    return folder / TOKENIZER if (folder / TOKENIZER).is_file() else None
