"""Whether two models, or two backends, compute the same thing."""

from typing import TYPE_CHECKING

from onnxchain import _lazy

if TYPE_CHECKING:
    from onnxchain.comparators.checking import compare as compare
    from onnxchain.comparators.results import (
        CheckResult as CheckResult,
        OutputResult as OutputResult,
        Verdict as Verdict,
    )
    from onnxchain.comparators.tolerance import Tolerance as Tolerance
else:
    __getattr__, __dir__ = _lazy.attach(__name__)
