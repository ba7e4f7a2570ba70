"""The step that folds constants."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from onnxchain.errors import InputError, StepError
from onnxchain.loaders.base import Transform, immediate
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.analysis import Assumptions
from onnxchain.loaders.graph.passes import ConstantFolder, is_foldable, note_unfolded_nodes


@dataclass(frozen=True)
class FoldConstants(Transform):
    """Compute what does not depend on the inputs, and drop what is dead.

    It folds constant nodes and arithmetic on known sizes, in subgraphs too, and inlines an If whose condition is
    known. It leaves alone random ops, quantized weights, custom ops and inputs that have a default.
    """

    num_passes: int | None = None
    """The most passes to make. One does everything, except what an inlined If brings to light."""
    do_shape_inference: bool | None = None
    """False uses only the shapes of inputs and constants."""
    partitioning: Literal["basic", "recursive"] | None = None
    """Has no effect: a node that cannot be computed always blocks only itself."""
    fold_shapes: bool | None = None
    """False leaves `Shape` and `Size` nodes."""
    copy: bool | None = None
    """False changes a `ModelProto` that is passed in."""
    error_ok: bool | None = None
    """False fails on a constant node that cannot be computed, in place of leaving it."""
    size_threshold: int | Literal["auto"] | None = "auto"
    """The most bytes that a folded tensor may have, or None for no limit. `auto` lets the file grow by 1%, or a
    small one by 16 KiB."""
    allow_onnxruntime_shape_inference: bool | None = None
    """Has no effect: onnxchain infers shapes itself."""

    def transform(self, graph: Graph) -> None:
        self._check_arguments()
        if not is_foldable(graph) or self.num_passes == 0:
            return
        assumptions = Assumptions(
            shapes=self.do_shape_inference is not False, shape_values=self.fold_shapes is not False
        )
        folder = ConstantFolder(graph, assumptions, self.size_threshold)
        folder.fold(self.num_passes or math.inf)
        for node, reason in folder.failures.items() if self.error_ok is False else ():
            raise StepError(f"cannot compute {node}: {reason}. Without error_ok=False it is left in place.")
        note_unfolded_nodes(graph, folder)

    def _check_arguments(self) -> None:
        limit = self.size_threshold
        if limit not in ("auto", None) and (isinstance(limit, str) or (limit or 0) < 0):
            raise InputError(f"size_threshold must be a number of bytes, 'auto' or None, not {limit!r}.")
        if (self.num_passes or 0) < 0:
            raise InputError(f"num_passes must not be negative, as {self.num_passes} is.")
        if self.partitioning not in (None, "basic", "recursive"):
            raise InputError(f"partitioning must be 'basic', 'recursive' or None, not {self.partitioning!r}.")


fold_constants = immediate(FoldConstants)
