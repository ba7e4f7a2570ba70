"""Graph surgery: manual edits, pattern matching, rewrite rules and extraction at marks set in PyTorch.

This package also exports the TensorFlow importers of `loaders.frameworks`.
"""

from typing import TYPE_CHECKING

from onnxchain import _lazy

if TYPE_CHECKING:
    from onnxchain.loaders.frameworks.graph_from_frozen import (
        GraphFromFrozen as GraphFromFrozen,
        graph_from_frozen as graph_from_frozen,
    )
    from onnxchain.loaders.frameworks.onnx_from_keras import (
        OnnxFromKeras as OnnxFromKeras,
        onnx_from_keras as onnx_from_keras,
    )
    from onnxchain.loaders.frameworks.onnx_from_saved_model import (
        OnnxFromSavedModel as OnnxFromSavedModel,
        onnx_from_saved_model as onnx_from_saved_model,
    )
    from onnxchain.loaders.frameworks.onnx_from_tf_graph import (
        OnnxFromTfGraph as OnnxFromTfGraph,
        onnx_from_tf_graph as onnx_from_tf_graph,
    )
    from onnxchain.loaders.graph import Graph as Graph
    from onnxchain.loaders.graph.analysis import (
        are_shapes_compatible as are_shapes_compatible,
        are_shapes_equal as are_shapes_equal,
        merge_shapes as merge_shapes,
    )
    from onnxchain.loaders.graph.ir import Node as Node, Tensor as Tensor
    from onnxchain.loaders.graph.rewriter import (
        GraphMatcher as GraphMatcher,
        MatchResult as MatchResult,
        OpTypePattern as OpTypePattern,
        PatternMapping as PatternMapping,
    )
    from onnxchain.loaders.surgery.edit_graph import EditGraph as EditGraph, edit_graph as edit_graph
    from onnxchain.loaders.surgery.extract_marked import (
        ExtractMarked as ExtractMarked,
        extract_marked as extract_marked,
        extract_model as extract_model,
    )
    from onnxchain.loaders.surgery.graph_pattern import GraphPattern as GraphPattern
    from onnxchain.loaders.surgery.mark import mark as mark
    from onnxchain.loaders.surgery.mark_nodes import attribute_to_dict as attribute_to_dict
    from onnxchain.loaders.surgery.remove_marks import RemoveMarks as RemoveMarks, remove_marks as remove_marks
    from onnxchain.loaders.surgery.rewrite import Rewrite as Rewrite, Rule as Rule, rewrite as rewrite
else:
    __getattr__, __dir__ = _lazy.attach(__name__)
