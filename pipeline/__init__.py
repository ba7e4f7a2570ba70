"""Chains and checks described in YAML, their reports, and the command line."""

from typing import TYPE_CHECKING

from onnxchain import _lazy

if TYPE_CHECKING:
    from onnxchain.pipeline.report import Report as Report
    from onnxchain.pipeline.running import Pipeline as Pipeline
else:
    __getattr__, __dir__ = _lazy.attach(__name__)
