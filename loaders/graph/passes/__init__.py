"""Transformations of a whole graph, such as constant folding, dead code elimination and conversion to float16."""

from typing import TYPE_CHECKING

from onnxchain import _lazy

if TYPE_CHECKING:
    from onnxchain.loaders.graph.passes.batching.free_batch import free_batch as free_batch
    from onnxchain.loaders.graph.passes.checker import (
        checker_error as checker_error,
        new_type_conflict as new_type_conflict,
        type_conflict as type_conflict,
    )
    from onnxchain.loaders.graph.passes.composition import append_model as append_model
    from onnxchain.loaders.graph.passes.constant_folding import (
        ConstantFolder as ConstantFolder,
        blocked_folding as blocked_folding,
        is_foldable as is_foldable,
        note_unfolded_nodes as note_unfolded_nodes,
    )
    from onnxchain.loaders.graph.passes.dead_code import eliminate_dead_code as eliminate_dead_code
    from onnxchain.loaders.graph.passes.extraction import extract as extract
    from onnxchain.loaders.graph.passes.fp16.conversion import apply_plan as apply_plan
    from onnxchain.loaders.graph.passes.fp16.plan import KEPT_BY_USER as KEPT_BY_USER, plan_fp16 as plan_fp16
    from onnxchain.loaders.graph.passes.fp16.weight_conversion import FP16_MAX as FP16_MAX
    from onnxchain.loaders.graph.passes.fp16.widening import widen_bfloat16 as widen_bfloat16
    from onnxchain.loaders.graph.passes.function_editing import function_bodies as function_bodies
    from onnxchain.loaders.graph.passes.function_inlining import inline_functions as inline_functions
    from onnxchain.loaders.graph.passes.fusion.fuse import fuse_layers as fuse_layers
    from onnxchain.loaders.graph.passes.if_inlining import inline_branches as inline_branches
    from onnxchain.loaders.graph.passes.invalid_branches import inline_invalid_branches as inline_invalid_branches
    from onnxchain.loaders.graph.passes.node_builder import NodeBuilder as NodeBuilder
    from onnxchain.loaders.graph.passes.node_selection import select_nodes as select_nodes
    from onnxchain.loaders.graph.passes.opset_change import (
        change_opset as change_opset,
        raise_opset as raise_opset,
        set_ir_version as set_ir_version,
    )
    from onnxchain.loaders.graph.passes.opsets.ir_version import lowest_ir_version as lowest_ir_version
    from onnxchain.loaders.graph.passes.quantize.dynamic import FUSED_OPS as FUSED_OPS, Dynamic as Dynamic
    from onnxchain.loaders.graph.passes.quantize.exposure import expose as expose
    from onnxchain.loaders.graph.passes.quantize.layers import (
        Layer as Layer,
        Target as Target,
        find_layers as find_layers,
        nothing_to_quantize as nothing_to_quantize,
        prepare_for_quantizing as prepare_for_quantizing,
    )
    from onnxchain.loaders.graph.passes.quantize.qdq import (
        Calibration as Calibration,
        Static as Static,
        activations as activations,
        nodes_between as nodes_between,
    )
    from onnxchain.loaders.graph.passes.quantize.quantizer import (
        Quantizer as Quantizer,
        Scheme as Scheme,
        least_opset as least_opset,
        weight_grids as weight_grids,
    )
    from onnxchain.loaders.graph.passes.quantize.rounding import Grid as Grid
    from onnxchain.loaders.graph.passes.quantize.saturation import (
        cpu_saturates as cpu_saturates,
        reduces_range as reduces_range,
    )
    from onnxchain.loaders.graph.passes.quantize.smoothing import find_groups as find_groups, smooth as smooth
    from onnxchain.loaders.graph.passes.quantize.statistics import (
        METHODS as METHODS,
        Channels as Channels,
        Hessian as Hessian,
        Histogram as Histogram,
        Method as Method,
    )
    from onnxchain.loaders.graph.passes.quantize.weight_store import QuantizedWeights as QuantizedWeights
    from onnxchain.loaders.graph.passes.simplify.simplifier import (
        PASSES as PASSES,
        RULES as RULES,
        simplify_model as simplify_model,
    )
    from onnxchain.loaders.graph.passes.tied_weights import transposed_copies as transposed_copies
else:
    __getattr__, __dir__ = _lazy.attach(__name__)
