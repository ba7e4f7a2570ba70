"""Exclude padded positions from a comparison."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from onnxchain.comparators.baseline import Baseline
from onnxchain.errors import InputError, did_you_mean
from onnxchain.loaders.graph import Graph, protos
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.runners.inputs.feeds import is_fixed


def require_mask_input(mask: str | None, inputs: Iterable[str]) -> None:
    """Raise `InputError` if a mask is given and is not one of the model's inputs."""
    names = list(inputs)
    if mask is not None and mask not in names:
        raise InputError(f"the mask {mask!r} is not an input of the model.{did_you_mean(mask, names)}")


def masks_for(baseline: Baseline, output: str, mask: str | None, graph: Graph) -> list[Array | None]:
    """Return, for each feed, a boolean array of the output's positions to compare, or None to compare all.

    The mask applies only if the output's shape starts with the mask's shape in every feed, since a match in a single
    feed may be a coincidence.
    """
    if mask is not None:
        keeps = [np.asarray(feed[mask]) != 0 for feed in baseline.feeds]
        values = [outputs[output] for outputs in baseline.outputs]
        fits = all(
            isinstance(v, np.ndarray) and v.shape[: k.ndim] == k.shape for v, k in zip(values, keeps, strict=True)
        )
        is_ambiguous = fits and values[0].ndim == keeps[0].ndim > 1 and len({keep.shape[-1] for keep in keeps}) == 1
        if fits and not (is_ambiguous and _has_fixed_width(graph, output) and not _has_fixed_width(graph, mask)):
            return list(keeps)
    return [None] * len(baseline.feeds)


def _has_fixed_width(graph: Graph, name: str) -> bool:
    """Return whether a tensor's last dimension is declared as fixed.

    This tells a pooled output of 384 features, whose width is fixed, from an output for 384 tokens. Both have the shape
    of a mask for 384 tokens.
    """
    main = graph.index.main
    info = main.declared(main.tensors[name]) if name in main.tensors else None
    shape = info and protos.declared_shape(info)
    return bool(shape and is_fixed(shape[-1]))
