"""Chains and checks described in YAML, their reports, and the command line."""

from typing import TYPE_CHECKING

from onnxchain import _lazy

if TYPE_CHECKING:
    from onnxchain.pipeline.assertions import assert_models_agree as assert_models_agree
    from onnxchain.pipeline.inspection import Inspection as Inspection, inspect as inspect
    from onnxchain.pipeline.pipeline import Pipeline as Pipeline
    from onnxchain.pipeline.reports.report import Report as Report
else:
    __getattr__, __dir__ = _lazy.attach(__name__)
