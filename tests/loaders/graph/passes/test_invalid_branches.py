"""Subgraphs that a step could leave in a state which backends refuse."""

import numpy as np
import onnx
import pytest

import onnxchain as oc
from support import assert_same_outputs, infer, noise, ops, parse

YES = np.array(True)
# What PyTorch exports for r.squeeze(1).
SQUEEZE = """s = Shape(r) d = Gather(s, one) c = Equal(d, one) u = If(c) <
    then_branch = a () => (p) { p = Squeeze(r, one) }, else_branch = b () => (q) { q = Identity(r) }> y = Relu(u)"""
RESHAPE = "n = Shape<end = 1>(x) t = Concat<axis = 0>(n, rest) r = Reshape(x, t)"
SQUEEZED = parse(f"g (float[n, 6] x) => (float[?, ?, ?] y) {{ {RESHAPE} {SQUEEZE} }}", one=[1], rest=[3, -1])


@pytest.mark.parametrize(
    "step",
    [
        oc.infer_shapes,
        lambda model: oc.modify_outputs(model, oc.MARK_ALL),
        lambda model: oc.extract_subgraph(model, None, ["y", "r"]),
        lambda model: oc.set_input_shapes(model, {"x": [2, 6]}),
    ],
)
def test_a_squeeze_that_is_never_run_does_not_stop_a_model_whose_sizes_are_stated(step):
    np.testing.assert_array_equal(infer(step(SQUEEZED), x=noise(2, 6))["y"], infer(SQUEEZED, x=noise(2, 6))["y"])


def test_a_fault_behind_such_a_squeeze_is_located():
    broken = oc.EditGraph(SQUEEZED, lambda graph: setattr(graph.get_nodes()[-1], "op_type", "Abs"))
    assert oc.locate(SQUEEZED, broken).culprit.op_type == "Abs"


def test_a_branch_that_cannot_run_and_may_be_taken_is_warned_of(caplog):
    body = """s = Shape<start = 1>(x) t = Concat<axis = 0>(open, s) r = Reshape(x, t) y = If(c) <
        then_branch = a () => (p) { p = Reshape(r, open) }, else_branch = b () => (q) { q = Squeeze(r, one) }>"""
    with caplog.at_level("INFO"):
        oc.fold_constants(parse(f"g (float[n, 3] x, bool c) => (float[?] y) {{ {body} }}", one=[1], open=[-1]))
    assert "a branch that cannot run" in caplog.text


@pytest.mark.parametrize("step", [oc.fold_constants, oc.simplify, oc.convert_to_fp16])
def test_a_branch_may_make_a_name_that_the_outer_graph_defines_later(step):
    body = """u = If(c) <then_branch = a () => (float[3] p) { t = Neg(x) p = Relu(t) },
        else_branch = b () => (float[3] q) { q = Abs(x) }> t = Neg(k) y = Add(t, u)"""
    model = parse(f"g (float[3] x, bool c) => (float[3] u, float[3] y) {{ {body} }}", k=noise(3))
    assert_same_outputs(model, step(model), {"x": noise(3, seed=1), "c": YES}, rtol=1e-2, atol=1e-2)


def test_an_if_stays_where_only_an_identity_of_a_sequence_could_replace_it():
    body = """s, t = If(c) <then_branch = a () => (seq(float[3]) p, seq(float[3]) p) { p = SequenceConstruct(x) },
        else_branch = b () => (seq(float[3]) q, seq(float[3]) q) { q = SequenceEmpty() }>"""
    model = parse(f"g (float[3] x) => (seq(float[3]) s, seq(float[3]) t) {{ {body} }}", 13, c=YES)
    assert_same_outputs(model, oc.fold_constants(model), {"x": noise(3)})


def test_a_branch_may_read_a_softmax_that_the_opset_converter_spells_out():
    body = """s = Softmax<axis = 1>(x) y = If(c) <then_branch = a () => (float[2, 3, 4] p) { p = Relu(s) },
        else_branch = b () => (float[2, 3, 4] q) { q = Neg(s) }>"""
    model = parse(f"g (float[2, 3, 4] x, bool c) => (float[2, 3, 4] y) {{ {body} }}", 11)
    assert_same_outputs(model, oc.convert_opset(model, 13), {"x": noise(2, 3, 4), "c": YES})


def test_a_weight_that_a_branch_reads_is_quantized():
    body = """y = If(c) <then_branch = a () => (float[?, ?] p) { p = MatMul(x, w) },
        else_branch = b () => (float[?, ?] q) { q = Neg(x) }>"""
    model = parse(f"g (float[n, 16] x, bool c) => (float[n, 16] y) {{ {body} }}", w=noise(16, 16) / 5)
    quantized = oc.quantize_dynamic(model)
    assert "MatMulInteger" in ops(quantized)
    assert_same_outputs(model, quantized, {"x": noise(4, 16), "c": YES}, rtol=0.1, atol=0.1)


def test_sizes_are_followed_through_a_scan():
    body = """total, rows = Scan<num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [-1],
        body = b (float[3] sum, float[3] column) => (float[3] next, float[?] both) {
            next = Add(sum, column) both = Concat<axis = 0>(next, column) }>(zeros, x)
        a = Shape(total) b = Shape(rows) y = Concat<axis = 0>(a, b)"""
    model = parse(f"g (float[3, 5] x) => (int64[3] y) {{ {body} }}", zeros=np.zeros(3, np.float32))
    folded = oc.fold_constants(model)
    assert ops(folded) == []
    assert_same_outputs(model, folded, {"x": noise(3, 5)})


def test_a_cut_finds_its_type_behind_a_sequence_map():
    body = """s = SequenceConstruct(x) t = SequenceMap(s) <body = b (float[3] p) => (float[3] q) { q = Neg(p) }>
        a = SequenceAt(t, first) y = Neg(a)"""
    part = oc.extract_subgraph(parse(f"g (float[3] x) => (float[3] y) {{ {body} }}", first=0), ["a"], ["y"])
    assert part.graph.input[0].type.tensor_type.elem_type == onnx.TensorProto.FLOAT


def test_the_result_of_an_inlined_if_keeps_its_name_and_is_declared():
    assert "u" in [info.name for info in oc.infer_shapes(SQUEEZED).graph.value_info]
