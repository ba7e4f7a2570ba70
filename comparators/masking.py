"""Leaving padded positions out of a comparison."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from onnxchain.comparators.baseline import Baseline
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.graph.errors import InputError, nearest


def require_mask_input(mask: str | None, inputs: Iterable[str]) -> None:
    names = list(inputs)
    if mask is not None and mask not in names:
        raise InputError(f"the mask {mask!r} is no input of the model.{nearest(mask, names)}")


def masks_for(baseline: Baseline, output: str, mask: str | None) -> list[Array | None]:
    """For each feed, the positions of an output that count, or None for all.

    A mask applies where the output's shape starts with the mask's, and does so in every feed: in one it may by chance.
    """
    if mask is not None:
        keeps = [np.asarray(feed[mask]) != 0 for feed in baseline.feeds]
        values = [outputs[output] for outputs in baseline.outputs]
        if all(isinstance(v, np.ndarray) and v.shape[: k.ndim] == k.shape for v, k in zip(values, keeps, strict=True)):
            return list(keeps)
    return [None] * len(baseline.feeds)
