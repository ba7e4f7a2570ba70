"""The runner and backend for onnxruntime-genai's generator. They need the extra `genai`."""

from __future__ import annotations

import hashlib
import json
import os
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from onnxchain.errors import BackendError, import_extra, one_line
from onnxchain.loaders.graph import Graph, graph_size
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.graph.io import WeightLayout, graph_fingerprint, write_model
from onnxchain.loaders.graph.target import Target
from onnxchain.loaders.pretrained import folders
from onnxchain.loaders.pretrained.genai_config import NotForGenaiError, genai_config
from onnxchain.loaders.pretrained.sidecars import context_length, find_sidecar, read_settings
from onnxchain.runners.base import Backend, BaseRunner, needs_no_copies, require_threads
from onnxchain.runners.inputs.feeds import Feed
from onnxchain.runners.inputs.generated.reach import Reach
from onnxchain.runners.model_runner import ModelRunner
from onnxchain.runners.providers.targets import CPU

_SPARE_TOKENS = 64
_KEPT_RUNS = 1024
"""A feed may continue any of so many latest runs."""


@dataclass(frozen=True)
class GenaiBackend(Backend):
    """onnxruntime-genai's generator on the CPU. It makes the mask, the positions and the cache from the tokens itself.

    A model that is unchanged runs with the `genai_config.json` of its folder, and any other with the one that
    `SaveOnnx` would write.
    """

    cacheable: ClassVar[bool] = False
    """The folder's config is not part of a key."""

    threads: int | None = None
    """The threads that one op may use. The default is genai's."""

    def __post_init__(self) -> None:
        super().__post_init__()
        require_threads(self.threads)

    def target(self) -> Target:
        return replace(CPU, name="genai")

    def reach(self, model: Graph) -> Reach:
        return super().reach(model) | Reach(takes_any_padding=False, longest=context_length(model.origin.path))

    def for_submodels(self) -> Backend:
        """genai runs only whole decoders, and does so with ONNX Runtime."""
        from onnxchain.runners.onnxrt import OnnxrtBackend

        return OnnxrtBackend(threads=self.threads)

    def runner(self, model: Graph, feeds: Sequence[Feed]) -> BaseRunner:
        return _GenaiRunner(model, self.threads)


@dataclass
class _Row:
    """A generator for one row of a batch."""

    generator: Any
    room: int
    tokens: list[int]


class _GenaiRunner(ModelRunner):
    """A feed's cache only tells which earlier run it continues."""

    def __init__(self, model: Graph, threads: int | None) -> None:
        super().__init__(model, None, "genai")
        self._threads = threads

    def load_impl(self, graph: Graph) -> None:
        os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
        self._library = import_extra("onnxruntime_genai", "genai")
        with ExitStack() as stack:
            folder = _own_folder(graph) or _written(graph, Path(stack.enter_context(tempfile.TemporaryDirectory())))
            self._settings = read_settings(folder / folders.GENAI_CONFIG)["model"]
            try:
                config = self._library.Config(str(folder))
                config.clear_providers()
                options = {"log_severity_level": 4} | ({"intra_op_num_threads": self._threads} if self._threads else {})
                config.overlay(json.dumps({"model": {"decoder": {"session_options": options}}}))
                self._model = self._library.Model(config)
            except RuntimeError as error:
                raise BackendError(f"onnxruntime-genai cannot load the model: {one_line(error)}") from error
            self._files = stack.pop_all()
        self._outputs = [tensor.name for tensor in graph.index.main.outputs]
        self._rows: dict[int, _Row] = {}
        self._histories: dict[tuple[int, bytes], list[int]] = {}

    def deactivate_impl(self) -> None:
        del self._rows, self._model
        self._files.close()

    def reset(self) -> None:
        self._histories.clear()

    @needs_no_copies
    def infer_impl(self, feed_dict: dict[str, Any]) -> dict[str, Any]:
        past_name = self._settings["decoder"]["inputs"]["past_value_names"] % 0
        tokens, cache = feed_dict["input_ids"], feed_dict[past_name]
        is_real = feed_dict.get("attention_mask", np.ones_like(tokens))[:, -tokens.shape[1] :] != 0
        if not is_real[:, 0].all() or np.any(is_real[:, 1:] > is_real[:, :-1]):
            raise BackendError("onnxruntime-genai takes no left padding.")
        self.inference_time, results = 0.0, []
        for number, row in enumerate(tokens):
            earlier = self._histories.get((number, _mark(cache[number]))) if cache.shape[2] else []
            if earlier is None:
                raise BackendError("onnxruntime-genai keeps its own cache, so it takes no feed that brings one.")
            results.append(self._run(number, earlier, row[is_real[number]].tolist()))
        outputs = {}
        for name in self._outputs:
            axis, length = (1, tokens.shape[1]) if name == "logits" else (2, cache.shape[2] + tokens.shape[1])
            outputs[name] = np.concatenate([_fitted(result[name], axis, length) for result in results])
        present = outputs[self._settings["decoder"]["outputs"]["present_value_names"] % 0]
        self._histories |= {(number, _mark(row)): self._rows[number].tokens for number, row in enumerate(present)}
        for old in list(self._histories)[:-_KEPT_RUNS]:
            del self._histories[old]
        return outputs

    def _run(self, number: int, earlier: list[int], new: list[int]) -> dict[str, Array]:
        row, length = self._rows.get(number), len(earlier) + len(new)
        if row is None or length >= row.room or not earlier or row.tokens[: len(earlier)] != earlier:
            room = min(length + length // 4 + _SPARE_TOKENS, self._settings["context_length"])
            options = self._library.GeneratorParams(self._model)
            options.set_search_options(max_length=room, do_sample=False, num_beams=1)
            row = self._rows[number] = _Row(self._library.Generator(self._model, options), room, earlier)
            if earlier:
                row.generator.append_tokens(np.array(earlier, np.int32))
        elif len(row.tokens) > len(earlier):
            row.generator.rewind_to(len(earlier))
        started = time.perf_counter()
        row.generator.append_tokens(np.array(new, np.int32))
        self.inference_time = (self.inference_time or 0) + time.perf_counter() - started
        row.tokens = earlier + new
        outputs = {name: row.generator.get_output(name) for name in self._outputs}
        return {name: value if name == "logits" else value[:, :, :length] for name, value in outputs.items()}

    def library_version(self) -> str:
        return f"onnxruntime-genai {self._library.__version__}"


def _mark(cache: Array) -> bytes:
    """Return what tells a row's cache from others: the first layer's values follow from the tokens one by one."""
    return hashlib.blake2b(cache.tobytes()).digest()


def _fitted(value: Array, axis: int, length: int) -> Array:
    """Add zeros in the place of a row's padding."""
    missing = length - value.shape[axis]
    return np.pad(value, [(0, missing if i == axis else 0) for i in range(value.ndim)]) if missing > 0 else value


def _own_folder(graph: Graph) -> Path | None:
    if (config := find_sidecar(graph.origin.path, folders.GENAI_CONFIG)) is None:
        return None
    saved = folders.read_folder(config.parent)
    # A fingerprint reads every weight, and a search loads many changed models.
    is_same = graph_size(saved).nodes == graph_size(graph).nodes and graph_fingerprint(saved) == graph_fingerprint(
        graph
    )
    return config.parent if is_same else None


def _written(graph: Graph, folder: Path) -> Path:
    try:
        settings = genai_config(graph, folders.SINGLE)
    except NotForGenaiError as error:
        raise BackendError(f"onnxruntime-genai cannot run this model: {error}.") from error
    write_model(graph.copy(), folder / folders.SINGLE, WeightLayout(data_name="weights"))
    (folder / folders.GENAI_CONFIG).write_text(json.dumps(settings), "utf-8")
    return folder
