"""How a model chooses its tokens, by the configs beside it. The choice is always the best-scored token."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from onnxchain.arguments import as_list
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.pretrained.sidecars import sidecar_settings


@dataclass(frozen=True)
class TokenRules:
    start: int | None = None
    """The token with which the decoder of an encoder begins."""
    ends: Sequence[int] = ()
    forced: Mapping[int, int] = field(default_factory=dict)
    """The token that has to come at some positions, such as Whisper's for its task."""
    suppressed: Sequence[int] = ()
    suppressed_first: Sequence[int] = ()
    """The tokens that may not follow the last forced one."""
    max_length: int | None = None

    def choose(self, scores: Array, position: int) -> Array:
        """Return the token for each row, at a position of the sequence."""
        if position in self.forced:
            return np.full(len(scores), self.forced[position])
        banned = [*self.suppressed, *(self.suppressed_first if position == max(self.forced, default=0) + 1 else ())]
        scores = scores.copy()
        scores[:, [token for token in banned if 0 <= token < scores.shape[1]]] = -np.inf
        return np.asarray(np.argmax(scores, -1))


def read_token_rules(model: Path | None) -> TokenRules:
    own = sidecar_settings(model, "genai_config.json").get("model", {})
    own = own | sidecar_settings(model, "config.json", "generation_config.json")
    forced = {position: token for position, token in own.get("forced_decoder_ids", ()) if token is not None}
    if "forced_bos_token_id" in own:
        forced[1] = own["forced_bos_token_id"]
    if "no_timestamps_token_id" in own:  # Whisper chooses its language, and is then told to transcribe
        task = own.get("task_to_id", {}).get("transcribe") if own.get("is_multilingual") else None
        forced = {2: task, 3: own["no_timestamps_token_id"]} if task else {1: own["no_timestamps_token_id"]}
    start = own.get("decoder_start_token_id")
    return TokenRules(
        start,
        tuple(as_list(own.get("eos_token_id"))),
        forced if start is not None else {},
        tuple(own.get("suppress_tokens", ())),
        tuple(own.get("begin_suppress_tokens", ())),
        own.get("max_length"),
    )
