"""Transformations of a whole graph, such as constant folding, simplification and conversion to float16."""

from typing import TYPE_CHECKING

from onnxchain import _lazy

if TYPE_CHECKING:
    from onnxchain.loaders.graph.passes.batching.free_batch import free_batch as free_batch
    from onnxchain.loaders.graph.passes.batching.pinned_batch import (
        fix_batch as fix_batch,
        pinned_batch as pinned_batch,
    )
    from onnxchain.loaders.graph.passes.checker import checker_error as checker_error, type_conflict as type_conflict
    from onnxchain.loaders.graph.passes.composition import (
        Wiring as Wiring,
        append_model as append_model,
        plan_wiring as plan_wiring,
    )
    from onnxchain.loaders.graph.passes.constant_folding import (
        ConstantFolder as ConstantFolder,
        blocked_folding as blocked_folding,
        is_foldable as is_foldable,
        note_unfolded_nodes as note_unfolded_nodes,
    )
    from onnxchain.loaders.graph.passes.exposure import add_observed_output as add_observed_output, expose as expose
    from onnxchain.loaders.graph.passes.extraction import extract as extract
    from onnxchain.loaders.graph.passes.fp16.conversion import apply_plan as apply_plan
    from onnxchain.loaders.graph.passes.fp16.plan import KEPT_BY_USER as KEPT_BY_USER, plan_fp16 as plan_fp16
    from onnxchain.loaders.graph.passes.fp16.weight_conversion import FP16_MAX as FP16_MAX, converted as converted
    from onnxchain.loaders.graph.passes.fp16.widening import widen as widen
    from onnxchain.loaders.graph.passes.function_editing import function_bodies as function_bodies
    from onnxchain.loaders.graph.passes.function_inlining import inline_functions as inline_functions
    from onnxchain.loaders.graph.passes.fusion.fuse import fuse_layers as fuse_layers
    from onnxchain.loaders.graph.passes.if_inlining import inline_branches as inline_branches
    from onnxchain.loaders.graph.passes.invalid_branches import inline_invalid_branches as inline_invalid_branches
    from onnxchain.loaders.graph.passes.merged_decoders import (
        cache_cross_attention as cache_cross_attention,
        merge_decoders as merge_decoders,
    )
    from onnxchain.loaders.graph.passes.node_builder import NodeBuilder as NodeBuilder
    from onnxchain.loaders.graph.passes.node_selection import (
        Raised as Raised,
        require_raisable as require_raisable,
        select_nodes as select_nodes,
    )
    from onnxchain.loaders.graph.passes.opset_change import (
        change_opset as change_opset,
        lost_kernel as lost_kernel,
        raise_opset as raise_opset,
        set_ir_version as set_ir_version,
    )
    from onnxchain.loaders.graph.passes.opsets.ir_version import lowest_ir_version as lowest_ir_version
    from onnxchain.loaders.graph.passes.parts import (
        Parts as Parts,
        has_parts as has_parts,
        link_parts as link_parts,
        split_parts as split_parts,
    )
    from onnxchain.loaders.graph.passes.result_check import require_valid_changes as require_valid_changes
    from onnxchain.loaders.graph.passes.simplify.simplifier import (
        PASSES as PASSES,
        RULES as RULES,
        simplify_model as simplify_model,
    )
    from onnxchain.loaders.graph.passes.tied_weights import transposed_copies as transposed_copies
else:
    __getattr__, __dir__ = _lazy.attach(__name__)
