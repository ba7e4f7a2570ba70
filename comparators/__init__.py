"""Check whether two models, or two backends, compute the same thing, and find the cause when they do not."""

from typing import TYPE_CHECKING

from onnxchain import _lazy

if TYPE_CHECKING:
    from onnxchain.comparators.compare import compare as compare
    from onnxchain.comparators.culprit import (
        Culprit as Culprit,
        CulpritInput as CulpritInput,
        LayerCost as LayerCost,
        LayerError as LayerError,
    )
    from onnxchain.comparators.diff.changes import Change as Change
    from onnxchain.comparators.diff.diff import diff as diff
    from onnxchain.comparators.generation import (
        Generation as Generation,
        PositionError as PositionError,
        TextDifference as TextDifference,
        TokenDifference as TokenDifference,
    )
    from onnxchain.comparators.goldens import compare_golden as compare_golden
    from onnxchain.comparators.locate.locate import locate as locate
    from onnxchain.comparators.metrics.detections import Detections as Detections
    from onnxchain.comparators.metrics.metric import Metric as Metric, Observation as Observation, Output as Output
    from onnxchain.comparators.metrics.output_result import OutputResult as OutputResult
    from onnxchain.comparators.metrics.tolerance import Tolerance as Tolerance
    from onnxchain.comparators.polygraphy.comparator import Comparator as Comparator
    from onnxchain.comparators.polygraphy.compare_funcs import (
        CompareFunc as CompareFunc,
        IndicesCompareFunc as IndicesCompareFunc,
        OutputCompareResult as OutputCompareResult,
        PostprocessFunc as PostprocessFunc,
        SimpleCompareFunc as SimpleCompareFunc,
        TopKPostprocessFunc as TopKPostprocessFunc,
    )
    from onnxchain.comparators.polygraphy.data_loader import DataLoader as DataLoader
    from onnxchain.comparators.polygraphy.metric_funcs import (
        CosineSimilarityCompareFunc as CosineSimilarityCompareFunc,
        L2CompareFunc as L2CompareFunc,
        PsnrCompareFunc as PsnrCompareFunc,
        SnrCompareFunc as SnrCompareFunc,
    )
    from onnxchain.comparators.polygraphy.results import (
        AccuracyResult as AccuracyResult,
        AccuracyResults as AccuracyResults,
        IterationResult as IterationResult,
        RunResults as RunResults,
    )
    from onnxchain.comparators.profiling.profile import profile as profile
    from onnxchain.comparators.profiling.results import ModelProfile as ModelProfile
    from onnxchain.comparators.reduce.reduce import Reduction as Reduction, reduce as reduce
    from onnxchain.comparators.results import CheckResult as CheckResult, Latency as Latency, WorstSample as WorstSample
    from onnxchain.comparators.tuning.auto_fp16 import AutoFp16 as AutoFp16, auto_fp16 as auto_fp16
    from onnxchain.comparators.tuning.auto_quantize import AutoQuantize as AutoQuantize, auto_quantize as auto_quantize
    from onnxchain.comparators.tuning.optimize import Optimize as Optimize, optimize as optimize
    from onnxchain.comparators.tuning.quantize_static import (
        QuantizeStatic as QuantizeStatic,
        quantize_static as quantize_static,
    )
    from onnxchain.comparators.tuning.quantize_weights import (
        QuantizeWeights as QuantizeWeights,
        quantize_weights as quantize_weights,
    )
    from onnxchain.comparators.verdict import Verdict as Verdict
    from onnxchain.comparators.verify import (
        InconclusiveError as InconclusiveError,
        MismatchError as MismatchError,
        Verify as Verify,
        verify as verify,
    )
else:
    __getattr__, __dir__ = _lazy.attach(__name__)
