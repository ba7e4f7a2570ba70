"""Feeds made from audio files: their waveforms, or the features that the model's preprocessor makes."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np

from onnxchain.arguments import as_list
from onnxchain.errors import InputError, import_extra, one_line
from onnxchain.loaders.base import FilePath
from onnxchain.loaders.graph import dtypes
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.pretrained.sidecars import find_sidecar, local_file, read_settings
from onnxchain.runners.inputs.feeds import Feed, is_fixed, model_inputs
from onnxchain.runners.inputs.real.files import find_feed_files
from onnxchain.runners.inputs.real.source import FeedContext, FeedLog, FeedSource

_DEFAULT_RATE = 16000
_RATE_NAME = re.compile(r"sr|(sampl(e|ing)_)?rate", re.IGNORECASE)
_LENGTH_NAME = re.compile("len", re.IGNORECASE)


@dataclass(frozen=True)
class Audio(FeedSource):
    """Feeds made from audio files, mixed to one channel. This needs the extra `audio`."""

    files: Sequence[FilePath] | FilePath
    """Audio files, folders or glob patterns."""
    rate: int | None = None
    """The samples a second that the model takes. The default is its preprocessor's, or else 16,000."""
    preprocessor: FilePath | None = None
    """A `preprocessor_config.json` that makes the model's features. The default is the one beside the model. Without
    any, the model gets waveforms from -1 to 1."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "files", tuple(as_list(self.files)))
        if not self.files:
            raise InputError("audio needs at least one file or folder.")
        if self.rate is not None and self.rate < 1:
            raise InputError(f"the rate of audio is a number of samples a second, not {self.rate}.")

    def require_files(self) -> None:
        self._paths(None)

    def feeds(self, context: FeedContext) -> Iterator[tuple[str, Feed]]:
        """Yield a feed for each file. A recording that is longer than the model takes is split into several."""
        inputs, name = model_inputs(context.graph), "preprocessor_config.json"
        config = (
            local_file(self.preprocessor, name)
            if self.preprocessor
            else find_sidecar(context.graph.origin.path, name, fetches=True)
        )
        extractor = config and _feature_extractor(config)
        rate = extractor.sampling_rate if extractor else self.rate or _DEFAULT_RATE
        if self.rate not in (None, rate):
            raise InputError(f"the rate of audio is {self.rate}, but {config} says {rate}.")
        floats = [name for name, spec in inputs.items() if spec.dtype is not None and dtypes.is_float(spec.dtype)]
        if not floats or not (
            extractor or all(size == 1 or not is_fixed(size) for size in (inputs[floats[0]].shape or ())[:-1])
        ):
            raise InputError(f"audio needs a model that takes a waveform, or a {name} that makes its features.")
        signal, shape = floats[0], inputs[floats[0]].shape or (1, None)
        fixed = shape[-1] if isinstance(shape[-1], int) and shape[-1] > 0 else 0
        window: int = getattr(extractor, "n_samples", 0) if extractor else fixed
        for path in self._paths(context.log):
            samples = _read(path, rate)
            for start in range(0, len(samples), window or len(samples)):
                part = samples[start : start + (window or len(samples))]
                if extractor:
                    made = dict(extractor(part, sampling_rate=rate, return_attention_mask=True, return_tensors="np"))
                    made.setdefault(signal, made[extractor.model_input_names[0]])
                else:
                    made = {signal: np.pad(part, (0, max(window - len(part), 0))).reshape(*[1] * (len(shape) - 1), -1)}
                for other in inputs.keys() - made.keys():
                    number = rate if _RATE_NAME.fullmatch(other) else made[signal].shape[-1]
                    if _RATE_NAME.fullmatch(other) or _LENGTH_NAME.search(other):
                        made[other] = np.full([1] * len(inputs[other].shape or ()), number)
                label = f"{path} from {start / rate:.1f} s" if start else str(path)
                yield label, {name: np.asarray(made[name], inputs[name].dtype) for name in inputs if name in made}

    def _paths(self, log: FeedLog | None) -> list[Path]:
        formats = [*import_extra("soundfile", "audio").available_formats(), "aif", "opus"]
        suffixes = {f".{kind.lower()}" for kind in formats} - {".raw"}
        return find_feed_files(as_list(self.files), suffixes, "audio", log)


def _feature_extractor(config: Path) -> Any:
    settings, transformers = read_settings(config), import_extra("transformers", "audio")
    name = settings.get("feature_extractor_type")
    if not name and (model := find_sidecar(config, "config.json", fetches=True)):  # older files leave it to the model
        by_model = import_extra("transformers.models.auto.feature_extraction_auto", "audio")
        name = by_model.FEATURE_EXTRACTOR_MAPPING_NAMES.get(read_settings(model).get("model_type"))
    kind = getattr(transformers, str(name), None)
    if not (isinstance(kind, type) and issubclass(kind, transformers.SequenceFeatureExtractor)):
        raise InputError(f"{config} names no feature extractor for audio that transformers has.")
    return cast("Any", kind).from_dict(settings)


def _read(path: Path, rate: int) -> Array:
    try:
        samples, own_rate = import_extra("soundfile", "audio").read(path, dtype="float32", always_2d=True)
    except RuntimeError as error:
        raise InputError(f"cannot read the audio {path}: {one_line(error)}") from error
    if not len(samples):
        raise InputError(f"{path} has no samples.")
    mono = samples.mean(1)
    return np.asarray(mono if own_rate == rate else import_extra("soxr", "audio").resample(mono, own_rate, rate))
