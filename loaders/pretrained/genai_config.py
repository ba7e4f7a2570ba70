"""The `genai_config.json` by which onnxruntime-genai runs a decoder."""

from __future__ import annotations

import re
from typing import Any

from onnxchain.arguments import as_list
from onnxchain.errors import listed
from onnxchain.loaders.graph import Graph, protos
from onnxchain.loaders.graph.ir import Node
from onnxchain.loaders.pretrained.sidecars import context_length, sidecar_settings

_PLAIN_INPUTS = ("input_ids", "attention_mask", "position_ids")
_CACHE = re.compile(r"past_key_values\.\d+\.(key|value)")
_SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty")


class NotForGenaiError(Exception):
    """The message says why genai cannot run a model."""


def genai_config(graph: Graph, file: str) -> dict[str, Any]:
    """Describe a decoder that is saved as `file`. What the graph does not tell comes from the files beside it."""
    main, path = graph.index.main, graph.origin.path
    shapes = {
        port.tensor.name: protos.declared_shape(port.info) or () for port in main.input_ports if port.tensor.is_fed
    }
    cache = [shape for name, shape in shapes.items() if _CACHE.fullmatch(name)]
    if others := [name for name in shapes if name not in _PLAIN_INPUTS and not _CACHE.fullmatch(name)]:
        raise NotForGenaiError(f"it takes {listed(others, 3)}, and only decoders with a plain cache are written")
    if not (cache and len(cache[0]) == 4 and "input_ids" in shapes and "logits" in (t.name for t in main.outputs)):
        raise NotForGenaiError("it needs the inputs input_ids and past_key_values.N.key, and the output logits")
    old, own = (
        sidecar_settings(path, "genai_config.json"),
        sidecar_settings(path, "config.json", "generation_config.json"),
    )
    model, decoder = old.get("model", {}), old.get("model", {}).get("decoder", {})
    fused = [node for node in graph.nodes() if node.op == "com.microsoft::GroupQueryAttention"]
    context = min(protos.stated_length(graph.header), context_length(path))
    readers = (node for name in shapes if _CACHE.fullmatch(name) for node in graph.tensor(name).readers)
    _, heads, _, width = cache[0]
    logits = protos.declared_shape(next(port.info for port in main.output_ports if port.tensor.name == "logits"))
    vocabulary = (
        logits[-1] if logits and isinstance(logits[-1], int) else own.get("vocab_size", model.get("vocab_size"))
    )
    width = width if isinstance(width, int) else decoder.get("head_size", own.get("head_dim"))
    if not (vocabulary and width and isinstance(heads, int)) or any(each[1:] != cache[0][1:] for each in cache):
        raise NotForGenaiError("the sizes of its logits and of its cache are not known, or differ between layers")
    ends = as_list(own.get("eos_token_id", vocabulary - 1))
    tokens = {"bos_token_id": own.get("bos_token_id", ends[0]), "eos_token_id": ends}
    tokens["pad_token_id"] = own.get("pad_token_id", ends[0])
    decoder = {"session_options": {"provider_options": []}, "num_attention_heads": heads} | decoder
    decoder |= {
        "filename": file,
        "head_size": width,
        "num_key_value_heads": heads,
        "num_hidden_layers": len(cache) // 2,
    }
    decoder["inputs"] = {name: name for name in _PLAIN_INPUTS if name in shapes}
    decoder["inputs"] |= {f"past_{kind}_names": f"past_key_values.%d.{kind}" for kind in ("key", "value")}
    decoder["outputs"] = {"logits": "logits"} | {
        f"present_{kind}_names": f"present.%d.{kind}" for kind in ("key", "value")
    }
    model = (
        {"type": "decoder", **tokens}
        | model
        | {"context_length": context, "vocab_size": vocabulary, "decoder": decoder}
    )
    search = {key: own[key] for key in _SAMPLING if key in own} | old.get("search", {})
    search |= {
        "max_length": context,
        "past_present_share_buffer": all(node in fused or _reads_batch(node) for node in readers),
    }
    return old | {"model": model, "search": search}


def _reads_batch(node: Node) -> bool:
    """A cache that is shared is longer than its tokens, so nothing but the attention may read it or its length."""
    return node.op == "Shape" and 0 < node.attribute("end", 0) <= 2
