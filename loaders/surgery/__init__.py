"""Cutting and patching models: edits, patterns, rewrite rules, marks from PyTorch, and TensorFlow import."""

from typing import TYPE_CHECKING

from onnxchain import _lazy

if TYPE_CHECKING:
    from onnxchain.loaders.graph.analysis.shape_comparison import (
        are_shapes_compatible as are_shapes_compatible,
        are_shapes_equal as are_shapes_equal,
        merge_shapes as merge_shapes,
    )
    from onnxchain.loaders.graph.graph import Graph as Graph
    from onnxchain.loaders.graph.ir.core import Node as Node, Tensor as Tensor
    from onnxchain.loaders.graph.rewriter.dag_pattern import PatternMapping as PatternMapping
    from onnxchain.loaders.graph.rewriter.tree_pattern import (
        GraphMatcher as GraphMatcher,
        MatchResult as MatchResult,
        OpTypePattern as OpTypePattern,
    )
    from onnxchain.loaders.surgery.cutting import (
        ExtractMarked as ExtractMarked,
        RemoveMarks as RemoveMarks,
        extract_marked as extract_marked,
        extract_model as extract_model,
        remove_marks as remove_marks,
    )
    from onnxchain.loaders.surgery.edit import EditGraph as EditGraph, edit_graph as edit_graph
    from onnxchain.loaders.surgery.graph_pattern import GraphPattern as GraphPattern
    from onnxchain.loaders.surgery.marking import mark as mark
    from onnxchain.loaders.surgery.marks import attribute_to_dict as attribute_to_dict
    from onnxchain.loaders.surgery.rules import Rewrite as Rewrite, Rule as Rule, rewrite as rewrite
    from onnxchain.loaders.surgery.tf_graphs import (
        GraphFromFrozen as GraphFromFrozen,
        OnnxFromTfGraph as OnnxFromTfGraph,
        graph_from_frozen as graph_from_frozen,
        onnx_from_tf_graph as onnx_from_tf_graph,
    )
    from onnxchain.loaders.surgery.tf_models import (
        OnnxFromKeras as OnnxFromKeras,
        OnnxFromSavedModel as OnnxFromSavedModel,
        onnx_from_keras as onnx_from_keras,
        onnx_from_saved_model as onnx_from_saved_model,
    )
else:
    __getattr__, __dir__ = _lazy.attach(__name__)
