"""locate inside branches, loops and local functions."""

import numpy as np
import onnx
import pytest
from onnx import parser

from onnxchain import locate
from support import command, noise, save, twins

BRANCHES = """g (bool[1] flag, float[4] x) => (float[4] y) {
  [outer] y = If(flag) <
    then_branch = a () => (float[4] t) { p = Relu(x)  [act] q = @(p)  t = Neg(q) },
    else_branch = b () => (float[4] e) { p = Abs(x)  [act] q = Tanh(p)  e = Neg(q) }> }"""


def test_names_the_node_in_the_branch_that_ran(tmp_path):
    first, second = twins(BRANCHES, "Sin", "Cos")
    culprit = locate(first, second).culprit
    assert (culprit.node, culprit.op_type, culprit.tensor) == ("act", "Cos", "q")
    assert culprit.path == ("then_branch of If 'outer'",)
    printed = command("locate", save(first, tmp_path / "a.onnx"), save(second, tmp_path / "b.onnx")).stdout
    assert "inside: then_branch of If 'outer'" in printed


def test_a_wrong_condition_is_blamed_before_the_branches():
    text = """g (float[4] x) => (float[4] y) {
      s = ReduceMax<keepdims=0>(x)  zero = Constant<value_float=0.0>()  [test] c = @(s, zero)
      y = If(c) <then_branch = a () => (float[4] t) { t = Sin(x) },
                 else_branch = b () => (float[4] e) { e = Cos(x) }> }"""
    assert locate(*twins(text, "Greater", "Less")).culprit.node == "test"


def test_an_if_in_a_long_loop_that_goes_wrong_late():
    text = """g (float[4] x, float[4] step) => (float[4] y) {
      n = Constant<value_int=300>()  late = Constant<value_int=250>()  shift = Abs(step)
      [loop] y = Loop(n, "", x) <body = b (int64 i, bool go, float[4] s) => (bool on, float[4] out) {
        on = Identity(go)  a = Add(s, shift)  c = Greater(i, late)
        [pick] out = If(c) <then_branch = t () => (float[4] u) { [bad] u = @(a) },
                            else_branch = e () => (float[4] v) { v = Tanh(a) }> }> }"""
    culprit = locate(*twins(text, "Sin", "Cos")).culprit
    assert (culprit.node, culprit.path) == ("bad", ("iteration 251 of Loop 'loop'", "then_branch of If 'pick'"))


@pytest.mark.parametrize("direction", [0, 1])
def test_scan(direction):
    text = f"""g (float[3] h, float[3,5] x) => (float[3] last, float[5,3] all) {{
      [rnn] last, all = Scan(h, x) <num_scan_inputs=1, scan_input_axes=[1], scan_input_directions=[{direction}],
        body = b (float[3] s, float[3] row) => (float[3] next, float[3] out) {{
          m = Mul(row, w)  [sum] a = @(s, m)  next = Tanh(a)  out = Neg(next) }}> }}"""
    culprit = locate(*twins(text, "Add", "Sub", w=noise(3))).culprit
    assert (culprit.node, culprit.op_type, culprit.path) == ("sum", "Sub", ("iteration 0 of Scan 'rnn'",))


def test_nested_functions():
    text = """<ir_version: 8, opset_import: ["": 18, "f": 1]>
      g (float[4] x) => (float[4] y) { [first] a = f.Plain(x)  [second] y = f.Block(a) }
      <domain: "f", opset_import: ["": 18]> Plain (x) => (y) { y = Tanh(x) }
      <domain: "f", opset_import: ["": 18, "f": 1]> Block (x) => (y) { a = f.Plain(x)  [call] y = f.Act(a) }
      <domain: "f", opset_import: ["": 18]> Act (x) => (y) { [act] t = @(x)  y = Mul(t, x) }"""
    first, second = (parser.parse_model(text.replace("@", op)) for op in ("Sigmoid", "Softplus"))
    for reference in (first, onnx.inliner.inline_local_functions(first)):
        culprit = locate(reference, second).culprit
        assert (culprit.node, culprit.tensor) == ("act", "t")
        assert culprit.path == ("function Block 'second'", "function Act 'call'")


@pytest.mark.parametrize(
    ("decision", "output"),
    [
        ("[decide] y = ArgMax<axis=1, keepdims=0>(s)", "int64[64] y"),
        ("one = Constant<value_float=1.0>()  [decide] c = Greater(s, one)  y = Cast<to=1>(c)", "float[64,2] y"),
        ("[decide] y = Floor(s)", "float[64,2] y"),
    ],
)
def test_a_decision_that_amplifies_rounding_is_named_with_its_margin(decision, output):
    text = f"g (float[64,2] x) => ({output}) {{ [scale] s = Mul(x, @)  {decision} }}"
    weights = {"exact": np.ones(2, "f"), "rounded": np.float32([1 - 2e-6, 1 + 2e-6]), "faulty": np.float32([0.5, 2])}
    feed = {"x": 1 + 1e-6 * noise(64, 2)}
    culprit = locate(*twins(text, "exact", "rounded", **weights), inputs=[feed, {"x": 3 * noise(64, 2)}]).culprit
    assert (culprit.kind, culprit.node) == ("decision", "decide")
    assert 0 <= culprit.margin < 1e-5
    culprit = locate(*twins(text, "exact", "faulty", **weights)).culprit
    assert (culprit.kind, culprit.node, culprit.margin) == ("node", "scale", None)


def test_a_changed_threshold_is_no_near_tie():
    text = "g (float[256] x) => (bool[256] y) { [decide] y = Greater(x, @) }"
    culprit = locate(*twins(text, "a", "b", a=np.float32(0.1), b=np.float32(0.3))).culprit
    assert (culprit.kind, culprit.node) == ("node", "decide")
