"""Leaving padded positions out of a comparison."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from onnxchain.comparators.baseline import Baseline
from onnxchain.loaders.graph import protos
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.graph.errors import InputError, nearest
from onnxchain.loaders.graph.model import Graph
from onnxchain.runners.feeds import is_fixed


def require_mask_input(mask: str | None, inputs: Iterable[str]) -> None:
    names = list(inputs)
    if mask is not None and mask not in names:
        raise InputError(f"the mask {mask!r} is no input of the model.{nearest(mask, names)}")


def masks_for(baseline: Baseline, output: str, mask: str | None, graph: Graph) -> list[Array | None]:
    """For each feed, the positions of an output that count, or None for all.

    A mask applies where the output's shape starts with the mask's, and does so in every feed: in one it may by chance.
    Nor does it apply where the graph fixes an axis of the output, such as its features, that is dynamic in the mask.
    """
    if mask is not None and not _is_fixed_against(graph, output, mask):
        keeps = [np.asarray(feed[mask]) != 0 for feed in baseline.feeds]
        values = [outputs[output] for outputs in baseline.outputs]
        if all(isinstance(v, np.ndarray) and v.shape[: k.ndim] == k.shape for v, k in zip(values, keeps, strict=True)):
            return list(keeps)
    return [None] * len(baseline.feeds)


def _is_fixed_against(graph: Graph, output: str, mask: str) -> bool:
    main = graph.index.main
    ports = (port for port in main.input_ports + main.output_ports if port.tensor.name in (output, mask))
    shapes = {port.tensor.name: protos.declared_shape(port.info) or () for port in ports}
    axes = list(zip(shapes.get(output, ()), shapes.get(mask, ()), strict=False))[1:]  # a batch of 1 is often stale
    return any(is_fixed(size) and not is_fixed(masked) for size, masked in axes)
