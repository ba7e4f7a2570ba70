"""The names that exporters give to a decoder's cache."""

from __future__ import annotations

import re

CACHE_PREFIX = re.compile(r"^(past|present)s?([._]?key_?values?)?", re.IGNORECASE)
"""What comes before the layer's number, in `past_key_values.0.key` and `present.0.key`."""
CACHE_SWITCH = "use_cache_branch"
"""The input that selects a branch of a merged decoder."""
DECODER_TOKENS = "decoder_input_ids"
"""The decoder's tokens, in a model that has an encoder too."""
STATES, STATES_MASK = "encoder_hidden_states", "encoder_attention_mask"
"""What a decoder takes from its encoder."""
