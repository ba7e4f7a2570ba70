"""diff of tree ensembles."""

from onnxchain import diff
from support import ML, twins


def test_names_the_tree_and_the_node():
    text = """g (float[1,1] x) => (float[1,1] y) { y = ai.onnx.ml.TreeEnsembleRegressor<n_targets=1,
      nodes_treeids=[0,0,0,1,1,1], nodes_nodeids=[0,1,2,0,1,2], nodes_values=[0.5,0.0,0.0,@,0.0,0.0],
      target_treeids=[0,0,1,1], target_nodeids=[1,2,1,2], target_weights=[1.0,2.0,3.0,@]>(x) }"""
    threshold, leaf = diff(*twins(text, "0.25", "0.75", domains=[ML]))
    assert threshold.detail.endswith("is 0.75 at node 0 of tree 1, was 0.25")
    assert leaf.detail.endswith("is 0.75 at node 2 of tree 1, was 0.25")


def test_walks_the_trees_of_the_newer_op():
    text = """g (float[1,1] x) => (float[1,1] y) { y = ai.onnx.ml.TreeEnsemble<tree_roots=[0,1],
      nodes_truenodeids=[0,2,3], nodes_trueleafs=[1,0,1], nodes_falsenodeids=[1,2,4], nodes_falseleafs=[1,1,1],
      nodes_splits=float[3] {0.5,0.5,@}>(x) }"""
    (change,) = diff(*twins(text, "0.25", "0.75", domains=[ML]))
    assert change.detail.endswith("is 0.75 at node 2 of tree 1, was 0.25")
