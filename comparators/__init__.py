"""Whether two models, or two backends, compute the same thing."""

from typing import TYPE_CHECKING

from onnxchain import _lazy

if TYPE_CHECKING:
    from onnxchain.comparators.checking import compare as compare
    from onnxchain.comparators.compat.comparator import Comparator as Comparator
    from onnxchain.comparators.compat.data import DataLoader as DataLoader
    from onnxchain.comparators.compat.functions import (
        CompareFunc as CompareFunc,
        IndicesCompareFunc as IndicesCompareFunc,
        OutputCompareResult as OutputCompareResult,
        PostprocessFunc as PostprocessFunc,
        SimpleCompareFunc as SimpleCompareFunc,
        TopKPostprocessFunc as TopKPostprocessFunc,
    )
    from onnxchain.comparators.compat.results import (
        AccuracyResult as AccuracyResult,
        AccuracyResults as AccuracyResults,
        IterationResult as IterationResult,
        RunResults as RunResults,
    )
    from onnxchain.comparators.culprits import (
        Culprit as Culprit,
        CulpritInput as CulpritInput,
        LayerError as LayerError,
    )
    from onnxchain.comparators.diffing.changes import Change as Change
    from onnxchain.comparators.diffing.models import diff as diff
    from onnxchain.comparators.goldens import compare_golden as compare_golden
    from onnxchain.comparators.halving.automatic import AutoFp16 as AutoFp16, auto_fp16 as auto_fp16
    from onnxchain.comparators.locating.explaining import locate as locate
    from onnxchain.comparators.reducing.searching import Reduction as Reduction, reduce as reduce
    from onnxchain.comparators.results import (
        CheckResult as CheckResult,
        Latency as Latency,
        OutputResult as OutputResult,
        Verdict as Verdict,
    )
    from onnxchain.comparators.tolerance import Tolerance as Tolerance
    from onnxchain.comparators.verifying import (
        InconclusiveError as InconclusiveError,
        MismatchError as MismatchError,
        Verify as Verify,
        verify as verify,
    )
else:
    __getattr__, __dir__ = _lazy.attach(__name__)
