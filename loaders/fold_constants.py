"""`FoldConstants`: constant folding and dead code elimination."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass
from typing import Literal

from onnxchain.errors import InputError, StepError
from onnxchain.loaders.base import CheckedTransform, immediate
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.analysis import Assumptions
from onnxchain.loaders.graph.passes import ConstantFolder, function_bodies, is_foldable, note_unfolded_nodes


@dataclass(frozen=True)
class FoldConstants(CheckedTransform):
    """Precompute the values that do not depend on the inputs, and remove dead code.

    The step folds constant nodes and arithmetic on known dimensions, including in subgraphs and local functions, and
    inlines an If whose condition is constant. It does not fold random ops, quantized weights, custom ops or inputs that
    have a default value.
    """

    num_passes: int | None = None
    """The maximum number of passes. One pass folds everything, except what only becomes constant once an If is inlined.
    By default there is no limit."""
    do_shape_inference: bool | None = None
    """If False, skip shape inference and use only the shapes of inputs and constants."""
    partitioning: Literal["basic", "recursive"] | None = None
    """Has no effect: a node that cannot be computed never prevents the rest of the graph from being folded."""
    fold_shapes: bool | None = None
    """If False, do not fold `Shape` and `Size` nodes."""
    copy: bool | None = None
    """If False, a `ModelProto` that is passed in is modified in place instead of copied."""
    error_ok: bool | None = None
    """If False, fail when a constant node cannot be computed. By default such a node is left in place."""
    size_threshold: int | Literal["auto"] | None = "auto"
    """The maximum size of a folded tensor in bytes, or None for no limit. `auto` lets the file grow by up to 1%, or a
    small file by 16 KiB."""
    allow_onnxruntime_shape_inference: bool | None = None
    """Has no effect: onnxchain infers shapes itself."""

    def transform(self, graph: Graph) -> None:
        self._check_arguments()
        if not is_foldable(graph) or self.num_passes == 0:
            return
        infers, folds_shapes = self.do_shape_inference is not False, self.fold_shapes is not False
        assumptions = Assumptions(shapes=infers, shape_values=folds_shapes)
        for each in itertools.chain([graph], function_bodies(graph)):
            folder = ConstantFolder(each, assumptions, self.size_threshold)
            folder.fold(self.num_passes or math.inf)
            if self.error_ok is False and folder.failures:
                node, reason = next(iter(folder.failures.items()))
                raise StepError(f"cannot compute {node}: {reason}. Without error_ok=False it is left in place.")
            note_unfolded_nodes(each, folder)

    def _check_arguments(self) -> None:
        limit = self.size_threshold
        if limit not in ("auto", None) and (isinstance(limit, str) or (limit or 0) < 0):
            raise InputError(f"size_threshold must be a number of bytes, 'auto' or None, not {limit!r}.")
        if (self.num_passes or 0) < 0:
            raise InputError(f"num_passes must not be negative, but is {self.num_passes}.")
        if self.partitioning not in (None, "basic", "recursive"):
            raise InputError(f"partitioning must be 'basic', 'recursive' or None, not {self.partitioning!r}.")


fold_constants = immediate(FoldConstants)
