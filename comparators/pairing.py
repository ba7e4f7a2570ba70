"""Match the candidate's inputs and outputs to tensors of the reference."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxchain.errors import InputError, listed
from onnxchain.loaders.graph import Graph, dtypes
from onnxchain.loaders.tensor_metadata import TensorSpec
from onnxchain.runners.inputs.feeds import Feed, all_inputs, model_inputs
from onnxchain.runners.side import Side


@dataclass(frozen=True)
class Pairing:
    """The tensors of the reference that the candidate is compared with, and those that it takes as inputs."""

    outputs: list[str]
    """The tensors of the reference that the candidate's outputs must match."""
    inner_inputs: list[str]
    """The candidate's inputs that are intermediate tensors of the reference, as in an extracted subgraph."""
    warnings: list[str]

    def feed_for(self, candidate: Side, feed: Feed, outputs: Mapping[str, Any]) -> Feed:
        """Build the candidate's feed from the reference's feed and outputs."""
        return adapt_feed({name: outputs[name] for name in self.inner_inputs} | feed, candidate.graph)


def pair(reference: Side, candidate: Side) -> Pairing:
    """Decide which outputs to compare, and which of the candidate's inputs the reference must compute."""
    gone = candidate.graph.origin.dropped_outputs.difference(candidate.outputs)  # a later step may reuse a name
    dropped = [name for name in reference.outputs if name in gone]
    outputs = [name for name in dict.fromkeys(reference.outputs) if name not in dropped]
    extra = [name for name in candidate.outputs if name not in reference.outputs]
    # Where new outputs replace dropped ones, they are the only way left to check that part of the model.
    replacements = [name for name in extra if dropped and reference.computes(name)]
    warnings = []
    if unjudged := [name for name in extra if name not in replacements]:
        warnings.append(f"not compared, since only the candidate has them as outputs: {listed(unjudged, 4)}")
    defaults = model_inputs(reference.graph, with_default=True)
    taken = all_inputs(candidate.graph)
    if lost := [name for name in defaults if name not in taken]:
        warnings.append(f"the candidate no longer takes these inputs, which have a default: {listed(lost, 4)}")
    fed = model_inputs(reference.graph)
    inner = [name for name in model_inputs(candidate.graph) if name not in fed and reference.computes(name)]
    return Pairing(outputs + replacements, inner, warnings)


def adapt_feed(feed: Feed, graph: Graph) -> Feed:
    """Return the entries of a feed that a model takes, cast to the model's input types."""
    return adapt_to(feed, all_inputs(graph))


def adapt_to(feed: Feed, inputs: Mapping[str, TensorSpec]) -> Feed:
    """Return the entries of a feed that `inputs` names, cast to their types. Raise `InputError` if one cannot be."""
    adapted = {}
    for name, (dtype, _) in inputs.items():
        if name in feed:
            value = adapted[name] = feed[name]
            if isinstance(value, np.ndarray) and dtype is not None and value.dtype != dtype:
                adapted[name] = _converted(name, value, np.dtype(dtype))
    return adapted


def _converted(name: str, value: dtypes.Array, dtype: np.dtype[np.generic]) -> dtypes.Array:
    if value.dtype.kind in "OUS" and dtype.kind == "O":
        return value.astype(str).astype(object)
    if dtypes.is_float(value.dtype) and dtypes.is_float(dtype):
        return value.astype(dtype)
    if dtypes.is_integer(value.dtype) and dtypes.is_integer(dtype) and np.array_equal(value.astype(dtype), value):
        return value.astype(dtype)
    raise InputError(f"input {name!r} is {dtype.name}, which cannot hold the reference's {value.dtype.name} values.")
