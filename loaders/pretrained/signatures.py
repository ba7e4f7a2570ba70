"""The inputs and outputs that an encoder, a decoder and an encoder-decoder of transformers are exported with."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from onnxchain.errors import InputError
from onnxchain.loaders.cache_names import DECODER_TOKENS, STATES, STATES_MASK

_SIZES = {
    "batch_size": 2,
    "sequence_length": 3,
    "past_sequence_length": 4,
    "total_sequence_length": 7,
    "encoder_sequence_length": 5,
    "samples": 16_000,
}
"""The sizes to trace with. None is 1 or equal to another, which the exporter would take for a rule."""
_BATCH, _NEW, _PAST, _TOTAL, _SOURCE, _SAMPLES = _SIZES
_IMAGE_SIZE = 224
ENCODED = "last_hidden_state"
_Shape = tuple[int | str, ...]
_Tensors = dict[str, Any]


@dataclass(frozen=True)
class Signature:
    """A function of a module and of named tensors, with the shapes of those."""

    inputs: Mapping[str, _Shape]
    run: Callable[[Any, _Tensors], _Tensors]

    def example(self) -> _Tensors:
        import torch

        shapes = {name: [_SIZES.get(str(size), size) for size in shape] for name, shape in self.inputs.items()}
        is_integer = ("_ids", "_mask")
        return {n: torch.ones(s, dtype=torch.int64 if n.endswith(is_integer) else None) for n, s in shapes.items()}


def signature_of(module: Any) -> Signature:
    """Return what to export. That of an encoder-decoder has three parts, which `pretrained.export` connects."""
    if not module.can_generate():
        return Signature(_source_inputs(module, _NEW), _encode)
    return _encoder_decoder(module) if module.config.is_encoder_decoder else _decoder(module)


def _source_inputs(module: Any, length: str) -> dict[str, _Shape]:
    config, main = module.config, module.main_input_name
    if main == "input_ids":
        has_types = getattr(config, "type_vocab_size", 0) > 1 and _takes(module, "token_type_ids")
        return dict.fromkeys([main, "attention_mask", *["token_type_ids"][:has_types]], (_BATCH, length))
    if main == "input_values":
        return {main: (_BATCH, _SAMPLES)}
    if main == "input_features" and hasattr(config, "num_mel_bins"):
        return {main: (_BATCH, config.num_mel_bins, 2 * config.max_source_positions)}
    if main == "pixel_values":
        side = getattr(getattr(config, "encoder", config), "image_size", _IMAGE_SIZE)
        sizes = (side, side) if isinstance(side, int) else tuple(side)
        return {main: (_BATCH, getattr(config, "num_channels", 3), *sizes)}
    raise InputError(f"{type(module).__name__} takes {main!r}, for which no example is known. Use OnnxFromTorch.")


def _takes(module: Any, name: str) -> bool:
    return name in inspect.signature(module.forward).parameters


def _encode(module: Any, given: _Tensors) -> _Tensors:
    options = {"use_cache": False} if _takes(module, "use_cache") else {}
    return {name: value for name, value in module(**given, **options).items() if hasattr(value, "dtype")}


def _decoder(module: Any) -> Signature:
    inputs: dict[str, _Shape] = {"input_ids": (_BATCH, _NEW), "attention_mask": (_BATCH, _TOTAL)}
    inputs |= {"position_ids": (_BATCH, _NEW)} if _takes(module, "position_ids") else {}
    cache = _trial(module, Signature({"input_ids": (_BATCH, _NEW)}, _encode), use_cache=True).past_key_values

    def run(module: Any, given: _Tensors) -> _Tensors:
        plain = {name: given[name] for name in inputs}
        result = module(**plain, past_key_values=_filled(given, ""), use_cache=True)
        return {"logits": result.logits} | _slots(result.past_key_values, "present", "")

    return Signature(inputs | _shapes(cache, "", _PAST), run)


def _encoder_decoder(module: Any) -> Signature:
    import transformers

    source = _source_inputs(module, _SOURCE)
    tokens: dict[str, _Shape] = {DECODER_TOKENS: (_BATCH, _NEW)}
    trial = _trial(module, Signature(source | tokens, _encode), use_cache=True)
    cache, (_, _, width) = trial.past_key_values, trial.encoder_last_hidden_state.shape
    inputs = source | tokens | {STATES: (_BATCH, _SOURCE, width)}
    inputs |= {STATES_MASK: (_BATCH, _SOURCE)} if "attention_mask" in source else {}
    inputs |= _shapes(cache.self_attention_cache, ".decoder", _PAST)
    inputs |= _shapes(cache.cross_attention_cache, ".encoder", _SOURCE)

    def decode(module: Any, given: _Tensors, *caches: Any) -> Any:
        options = {"attention_mask": given[STATES_MASK]} if STATES_MASK in given else {}
        options["encoder_outputs"] = transformers.modeling_outputs.BaseModelOutput(given[STATES])
        options["past_key_values"] = transformers.EncoderDecoderCache(*caches)
        return module(decoder_input_ids=given[DECODER_TOKENS], use_cache=True, **options)

    def run(module: Any, given: _Tensors) -> _Tensors:
        outputs = {ENCODED: module.get_encoder()(**{name: given[name] for name in source})[0]}
        first = decode(module, given, transformers.DynamicCache(), transformers.DynamicCache()).past_key_values
        later = decode(module, given, _filled(given, ".decoder"), _filled(given, ".encoder"))
        outputs |= {"logits": later.logits} | _slots(later.past_key_values.self_attention_cache, "present", ".decoder")
        return outputs | _slots(first.cross_attention_cache, "present", ".encoder")

    return Signature(inputs, run)


def _trial(module: Any, signature: Signature, **options: Any) -> Any:
    """Run a module for the shapes of its results alone, without reading a weight."""
    from torch._subclasses import FakeTensorMode

    with FakeTensorMode(allow_non_fake_inputs=True):
        return module(**signature.example(), **options)


def _slots(cache: Any, stem: str, part: str) -> _Tensors:
    if odd := [type(layer).__name__ for layer in cache.layers if not hasattr(layer, "keys")]:
        raise InputError(f"its cache has a {odd[0]}, and only keys and values can be exported")
    layers = ((n, layer) for n, layer in enumerate(cache.layers) if layer.keys is not None)
    pairs = ((n, {"key": layer.keys, "value": layer.values}) for n, layer in layers)
    return {f"{stem}.{number}{part}.{kind}": value for number, pair in pairs for kind, value in pair.items()}


def _shapes(cache: Any, part: str, length: str) -> dict[str, _Shape]:
    return {n: (_BATCH, t.shape[1], length, t.shape[3]) for n, t in _slots(cache, "past_key_values", part).items()}


def _filled(given: _Tensors, part: str) -> Any:
    """Return a cache whose layers all keep every token. A sliding window then lies in the mask alone."""
    import transformers

    cache = transformers.DynamicCache()
    keys = [name for name in given if name.startswith("past_key_values") and name.endswith(f"{part}.key")]
    for number, name in enumerate(keys):
        cache.update(given[name], given[f"{name.removesuffix('key')}value"], number)
    return cache
