"""Exclude padded positions from a comparison."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from onnxchain.comparators.reference.baseline import Sample
from onnxchain.errors import InputError, did_you_mean
from onnxchain.loaders.graph import Graph, protos
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.runners.inputs.feeds import is_fixed


def require_mask_input(mask: str | None, inputs: Iterable[str]) -> None:
    """Raise `InputError` if a mask is given and is not one of the model's inputs."""
    names = list(inputs)
    if mask is not None and mask not in names:
        raise InputError(f"the mask {mask!r} is not an input of the model.{did_you_mean(mask, names)}")


def mask_applies(samples: Sequence[Sample], output: str, mask: str | None, graph: Graph) -> bool:
    """Return whether the mask is meant for an output, going by the first few feeds.

    The output's shape must start with the mask's shape in all of them, since one match may be a coincidence.
    """
    keeps = [kept_positions(sample, output, mask) for sample in samples]
    if mask is None or any(keep is None for keep in keeps):
        return False
    shapes = [np.shape(sample.feed[mask]) for sample in samples]
    is_ambiguous = samples[0].outputs[output].ndim == len(shapes[0]) > 1 and len({shape[-1] for shape in shapes}) == 1
    return not (is_ambiguous and _has_fixed_width(graph, output) and not _has_fixed_width(graph, mask))


def kept_positions(sample: Sample, output: str, mask: str | None) -> Array | None:
    """Return a boolean array of the output's positions to compare, or None if the mask does not fit it."""
    if mask is None or not isinstance(value := sample.outputs[output], np.ndarray) or mask not in sample.feed:
        return None
    keep = np.asarray(sample.feed[mask] != 0)
    return keep if value.shape[: keep.ndim] == keep.shape else None


def _has_fixed_width(graph: Graph, name: str) -> bool:
    """Return whether a tensor's last dimension is declared as fixed.

    This tells a pooled output of 384 features, whose width is fixed, from an output for 384 tokens. Both have the shape
    of a mask for 384 tokens.
    """
    main = graph.index.main
    info = main.declared(main.tensors[name]) if name in main.tensors else None
    shape = info and protos.declared_shape(info)
    return bool(shape and is_fixed(shape[-1]))
