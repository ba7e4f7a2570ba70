"""Static analysis of a graph: symbolic shape inference, constant evaluation and upkeep of `value_info`."""

from typing import TYPE_CHECKING

from onnxchain import _lazy

if TYPE_CHECKING:
    from onnxchain.loaders.graph.analysis.constant_evaluation import NotComputedError as NotComputedError
    from onnxchain.loaders.graph.analysis.control_flow import taken_branch as taken_branch
    from onnxchain.loaders.graph.analysis.dim_evaluation import (
        DimEvaluator as DimEvaluator,
        underlying_symbols as underlying_symbols,
    )
    from onnxchain.loaders.graph.analysis.incremental import IncrementalAnalysis as IncrementalAnalysis
    from onnxchain.loaders.graph.analysis.node_costs import multiply_adds as multiply_adds
    from onnxchain.loaders.graph.analysis.numpy_kernels import DATA_MOVEMENT_KERNELS as DATA_MOVEMENT_KERNELS
    from onnxchain.loaders.graph.analysis.shape_comparison import (
        are_shapes_compatible as are_shapes_compatible,
        are_shapes_equal as are_shapes_equal,
        merge_shapes as merge_shapes,
    )
    from onnxchain.loaders.graph.analysis.shape_inference import (
        SMALL_CONSTANT_BYTES as SMALL_CONSTANT_BYTES,
        Analysis as Analysis,
        Assumptions as Assumptions,
    )
    from onnxchain.loaders.graph.analysis.shape_rules import OPEN_END as OPEN_END, broadcast as broadcast
    from onnxchain.loaders.graph.analysis.symbolic_dims import (
        Dim as Dim,
        Shape as Shape,
        Symbols as Symbols,
        divide_exactly as divide_exactly,
        symbol_named as symbol_named,
        symbols_in as symbols_in,
        terms_of as terms_of,
    )
    from onnxchain.loaders.graph.analysis.tensor_info import (
        UNKNOWN as UNKNOWN,
        NodeContext as NodeContext,
        NotKnownError as NotKnownError,
        TensorInfo as TensorInfo,
        normal_axis as normal_axis,
    )
    from onnxchain.loaders.graph.analysis.value_info import (
        TRUST_DECLARATIONS as TRUST_DECLARATIONS,
        DeclarationChecker as DeclarationChecker,
        declare_all as declare_all,
        forget_shapes as forget_shapes,
        make_value_info as make_value_info,
        output_ports as output_ports,
        reconcile_declarations as reconcile_declarations,
        refresh_outputs as refresh_outputs,
    )
else:
    __getattr__, __dir__ = _lazy.attach(__name__)
