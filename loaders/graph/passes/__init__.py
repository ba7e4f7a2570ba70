"""Transformations of a whole graph, such as constant folding, dead code elimination and conversion to float16."""

from typing import TYPE_CHECKING

from onnxchain import _lazy

if TYPE_CHECKING:
    from onnxchain.loaders.graph.passes.checker import (
        checker_error as checker_error,
        new_type_conflict as new_type_conflict,
        type_conflict as type_conflict,
    )
    from onnxchain.loaders.graph.passes.constant_folding import (
        ConstantFolder as ConstantFolder,
        is_foldable as is_foldable,
        note_unfolded_nodes as note_unfolded_nodes,
    )
    from onnxchain.loaders.graph.passes.dead_code import eliminate_dead_code as eliminate_dead_code
    from onnxchain.loaders.graph.passes.extraction import extract as extract
    from onnxchain.loaders.graph.passes.fp16.conversion import apply_plan as apply_plan
    from onnxchain.loaders.graph.passes.fp16.plan import KEPT_BY_USER as KEPT_BY_USER, plan_fp16 as plan_fp16
    from onnxchain.loaders.graph.passes.fp16.weight_conversion import FP16_MAX as FP16_MAX
    from onnxchain.loaders.graph.passes.function_inlining import inline_functions as inline_functions
    from onnxchain.loaders.graph.passes.invalid_branches import inline_invalid_branches as inline_invalid_branches
    from onnxchain.loaders.graph.passes.node_selection import select_nodes as select_nodes
    from onnxchain.loaders.graph.passes.opsets.corrections import (
        fix_after_conversion as fix_after_conversion,
        fix_before_conversion as fix_before_conversion,
    )
    from onnxchain.loaders.graph.passes.simplify.common_subexpressions import SHARE_WEIGHTS as SHARE_WEIGHTS
    from onnxchain.loaders.graph.passes.simplify.simplifier import RULES as RULES, simplify_graph as simplify_graph
else:
    __getattr__, __dir__ = _lazy.attach(__name__)
