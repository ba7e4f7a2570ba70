"""Cutting and patching models: edits, patterns, rewrite rules, marks from PyTorch, and TensorFlow import."""

from typing import TYPE_CHECKING

from onnxchain import _lazy

if TYPE_CHECKING:
    from onnxchain.loaders.graph.ir import Node as Node, Tensor as Tensor
    from onnxchain.loaders.graph.model import Graph as Graph
    from onnxchain.loaders.graph.patterns.trees import (
        GraphMatcher as GraphMatcher,
        MatchResult as MatchResult,
        OpTypePattern as OpTypePattern,
    )
else:
    __getattr__, __dir__ = _lazy.attach(__name__)
