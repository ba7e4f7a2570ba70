"""A model of the library transformers, whose weights stay in its safetensors files."""

from __future__ import annotations

import json
import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from onnxchain.errors import InputError, did_you_mean, import_extra, one_line
from onnxchain.loaders.graph.weights import SourceFile, Span

_log = logging.getLogger(__name__)
TASKS = {
    "feature-extraction": "AutoModel",
    "fill-mask": "AutoModelForMaskedLM",
    "text-classification": "AutoModelForSequenceClassification",
    "token-classification": "AutoModelForTokenClassification",
    "question-answering": "AutoModelForQuestionAnswering",
    "text-generation": "AutoModelForCausalLM",
    "text2text-generation": "AutoModelForSeq2SeqLM",
    "automatic-speech-recognition": "AutoModelForSpeechSeq2Seq",
    "image-classification": "AutoModelForImageClassification",
    "audio-classification": "AutoModelForAudioClassification",
}
_SAMPLE_BYTES = 64


def load_module(folder: Path, task: str | None, dtype: str = "float32") -> Any:
    """Return the module. With the `dtype` `auto`, its weights are the mapped files themselves, and take no memory."""
    if task not in (None, *TASKS):
        raise InputError(f"unknown task {task!r}.{did_you_mean(str(task), TASKS)}")
    import_extra("torch", "transformers")
    library = import_extra("transformers", "transformers")
    _log.info("Loading the module")
    with quiet(library):
        try:
            config = library.AutoConfig.from_pretrained(folder, trust_remote_code=False)
            own = getattr(library, next(iter(config.architectures or ()), ""), None)
            is_own_task = task == "automatic-speech-recognition" and not config.is_encoder_decoder
            kind = (
                own if own and (task is None or is_own_task) else getattr(library, TASKS[task or "feature-extraction"])
            )
            options = {"attn_implementation": "eager", "use_safetensors": True, "output_loading_info": True}
            module, report = kind.from_pretrained(folder, config=config, dtype=dtype, **options)
        except Exception as error:  # the library raises no narrower type
            raise InputError(f"transformers cannot load {folder}: {one_line(error)}") from error
    missing = sorted(report["missing_keys"])
    if missing and all(name.startswith("pooler.") for name in missing):
        module.pooler = None
    elif missing:
        raise InputError(
            f"{type(module).__name__} would get a random {missing[0]!r}, which {folder} lacks. Check task."
        )
    return module.eval()


@contextmanager
def quiet(library: Any) -> Iterator[None]:
    """Turn off the progress bars and the advice of transformers."""
    level, has_bars = library.logging.get_verbosity(), library.logging.is_progress_bar_enabled()
    library.logging.set_verbosity_error()
    library.logging.disable_progress_bar()
    try:
        yield
    finally:
        library.logging.set_verbosity(level)
        if has_bars:
            library.logging.enable_progress_bar()


def find_spans(folder: Path, tensors: Mapping[str, Any]) -> dict[str, Span]:
    """Return the place of each tensor that is a mapped part of a safetensors file.

    transformers renames weights as it loads them. So they are found by their addresses, which lie as in the file.
    """
    import torch

    by_size: dict[int, list[str]] = defaultdict(list)
    for name, tensor in tensors.items():
        by_size[tensor.nbytes] += [name] if tensor.is_contiguous() else []

    def is_same(name: str, span: Span) -> bool:
        start = tensors[name].detach().reshape(-1).view(torch.uint8)[:_SAMPLE_BYTES].numpy().tobytes()
        return bool(start == span.slice(0, len(start)).read())

    found: dict[str, Span] = {}
    for spans in map(_stored_spans, sorted(folder.glob("*.safetensors"))):
        pairs = [(tensors[name].data_ptr() - span.offset, name, span) for span in spans for name in by_size[len(span)]]
        for address, _ in Counter(address for address, _, _ in pairs).most_common(len(spans)):
            own = {name: span for each, name, span in pairs if each == address}
            if all(map(is_same, own, own.values())):
                found |= own
                break
    return found


def _stored_spans(path: Path) -> list[Span]:
    file = SourceFile(path)
    length = int.from_bytes(Span(file, 0, 8).read(), "little")
    entries = json.loads(Span(file, 8, length).read())
    ranges = (entry["data_offsets"] for name, entry in entries.items() if name != "__metadata__")
    return [Span(file, 8 + length + start, end - start) for start, end in ranges]
