"""Each Simplify rule, on a graph where it applies and on one where it must not."""

import logging
import re

import numpy as np
import onnx
import pytest

import onnxchain as oc
from onnxchain.loaders.graph.passes import RULES
from support import assert_same_outputs, names, noise, ops, parse

F = np.float32
END = 2**63 - 1
CONSTANTS = {
    **{f"i{n}".replace("-", "_"): [n] for n in (-1, 0, 1, 2, 3, 4)},
    **{f"s{n}": n for n in (0, 1, 2)},
    **{f"f{n}": F(n) for n in (0, 1, 2, 3, 6)},
    "end": [END],
    "back": [-END],
    "no_axes": np.zeros(0, np.int64),
    "yes": True,
    "no": False,
    "half": F(0.5),
    "root": F(2**0.5),
    "eps": F(1e-5),
    "v": noise(4),
    "var": abs(noise(4, seed=1)),
    "column": noise(4, 1),
    "row": noise(6),
    "w": noise(4, 4, 3),
    "grouped": noise(4, 2, 3),
    "big": noise(4, 4, 30),
    "m": noise(6, 6),
    "m2": noise(6, 6, seed=2),
    "m3": noise(6, 6, seed=3),
    "wide": np.ones((5, 1, 1, 1), F),
    "rim": [0, 0, 1, 0, 0, 2],
}
"""`x` is float[n, 4, 6], `z` is float[k, 4, 6], and `p` is a matrix float[n, 6]."""


def build(body, opset=18, outputs="y", **more):
    used = {name: value for name, value in (CONSTANTS | more).items() if re.search(rf"[(, ]{name}[,)]", body)}
    model = parse(f"g (float[n, 4, 6] x, float[k, 4, 6] z, float[n, 6] p) => () {{ {body} }}", opset, **used)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs.split())
    inferred = oc.infer_shapes(model).graph.output
    model.graph.ClearField("output")
    model.graph.output.extend(inferred)
    return model


def simplified(model, caplog, **options):
    """The ops that are left and the rules that fired, for a result that agrees with the original."""
    with caplog.at_level(logging.INFO):
        result = oc.simplify(model, **options)
    assert (result.graph.input, result.graph.output) == (model.graph.input, model.graph.output)
    feeds = [
        {"x": 3 * noise(n, 4, 6), "z": noise(k, 4, 6, seed=1), "p": noise(n, 6)} for n, k in ((2, 2), (3, 1), (1, 1))
    ]
    assert_same_outputs(model, result, *feeds, rtol=1e-4, atol=1e-4)
    return " ".join(ops(result)), caplog.text


NORM = """a = ReduceMean(x, {0}) c = Sub(x, a) q = Pow(c, f2) b = ReduceMean(q, {0}) e = Add(b, eps) r = Sqrt(e)
          d = Div(c, r) g = Mul(d, row) y = Add(g, row)"""
GELU = "a = Div(x, {}) e = Erf(a) b = Add(e, f1) c = Mul(x, b) y = Mul(c, half)"
SIZE = "s = Shape({}) g = Gather(s, s0) n = Unsqueeze(g, i0) "
TURN = "Transpose<perm = [0, 2, 1]>"
QKV = """a = MatMul(s, m) b = MatMul(s, m2) c = MatMul(s, m3) d = Add(a, row) e = Add(row, b) f = Add(c, row)
         g = Sub(d, e) y = Mul(g, f)"""
BACK = "t = Concat<axis = 0>(n, i4, i_1) "

# Each case has the rule, a graph that it changes, the ops left afterwards, and a similar graph that it must not change.
LOOP = """y = Loop(s2, yes, x) <body = b (int64 i, bool c, float[?, 4, 6] s) => (bool d, float[?, 4, 6] t)
    {{ d = {} t = Sigmoid(s) }}>"""
CASES = [
    ("drop_identity", "a = Neg(x) y = Identity(a)", "Neg", "y = Identity(x)"),
    ("drop_dropout", "a = Dropout(x, half, no) y = Neg(a)", "Neg", "a, mask = Dropout(x) y = Where(mask, a, z)"),
    ("drop_cast", "a = Cast<to = 1>(x) y = Neg(a)", "Neg", "a = Cast<to = 6>(x) y = Neg(a)"),
    ("drop_reshape", "s = Shape(x) a = Expand(x, s) y = Neg(a)", "Neg", "s = Shape(x) a = Expand(z, s) y = Neg(a)"),
    ("drop_slice", "a = Slice(x, i0, end) y = Neg(a)", "Neg", "a = Slice(x, i_1, back, i1, i_1) y = Neg(a)"),
    ("drop_pad", "a = Pad(p, nothing) y = Neg(a)", "Neg", "a = Pad(p, shift) y = Neg(a)"),
    ("drop_gather", "a = Gather<axis = 1>(x, all) y = Neg(a)", "Neg", "a = Gather<axis = 1>(x, mixed) y = Neg(a)"),
    ("drop_transpose", "a = Transpose<perm = [0, 1]>(p) y = Neg(a)", "Neg", "a = Transpose(p) y = Neg(a)"),
    ("drop_neutral", "a = Mul(f1, x) y = Neg(a)", "Neg", "a = Mul(x, wide) b = Add(a, tiny) y = Sub(f0, b)"),
    ("drop_where", "a = Where(yes, x, f2) y = Neg(a)", "Neg", "a = Where(yes, z, x) y = Neg(a)"),
    ("drop_double_negation", "a = Neg(x) b = Neg(a) y = Exp(b)", "Exp", "a = Neg(x) y = Neg(a)"),
    ("drop_repetition", "a = Abs(x) y = Abs(a)", "Abs", "a = Tanh(x) y = Tanh(a)"),
    (
        "drop_empty_parts",
        "e = Slice(x, i0, i0) a = Concat<axis = 0>(e, z) y = Neg(a)",
        "Neg",
        "e = Slice(x, i1, end) y = Concat<axis = 0>(e, z)",
    ),
    (
        "drop_expand",
        "s = Shape(x) a = Expand(row, s) y = Add(x, a)",
        "Add",
        "s = Shape(x) a = Expand(row, s) y = Add(z, a)",
    ),
    (
        "share_results",
        "a = Add(x, z) b = Add(z, x) y = Mul(a, b)",
        "Add Mul",
        "a = Sub(x, z) b = Sub(z, x) y = Mul(a, b)",
    ),
    (
        "share_results",
        "a = Elu(x) b = Elu(x) y = Mul(a, b)",
        "Elu Mul",
        "a = Elu<alpha = 2.0>(x) b = Elu(x) y = Mul(a, b)",
    ),
    (
        "constant_reshape",
        SIZE.format("x") + "t = Concat<axis = 0>(n, i3, i2, i4) y = Reshape(x, t)",
        "Reshape",
        SIZE.format("z") + BACK + "y = Reshape(x, t)",
    ),
    (
        "constant_expand",
        SIZE.format("x") + "t = Concat<axis = 0>(i2, n, i1, i1) y = Expand(x, t)",
        "Expand",
        SIZE.format("x") + "t = Concat<axis = 0>(n, i1, i1) y = Expand(z, t)",
    ),
    (
        "constant_slice",
        SIZE.format("x") + "y = Slice(x, i1, n)",
        "Slice",
        SIZE.format("x") + "e = Sub(n, i3) y = Slice(x, i0, e)",
    ),
    (
        "share_sizes",
        "a = Shape(x) r = Relu(x) b = Shape(r) y = Concat<axis = 0>(a, b, i1)",
        "Shape Concat",
        "a = Shape(x) b = Shape(z) y = Concat<axis = 0>(a, b)",
    ),
    (
        "pick_sizes",
        SIZE.format("x") + "y = Concat<axis = 0>(n, n)",
        "Shape Gather",
        "s = Shape(x) y = Concat<axis = 0>(i3, s)",
    ),
    ("narrow_shape", "s = Shape(x) y = Slice(s, i0, i2)", "Shape", "s = Shape(x) y = Gather(s, s0)"),
    ("measure_earlier", "r = Relu(x) y = Shape(r)", "Shape", "r = Add(x, z) y = Shape(r)"),
    ("plain_cast", "c = Cast<to = 6>(z) y = CastLike(x, c)", "Cast", None),
    ("merge_reshapes", "a = Unsqueeze(x, i1) y = Flatten(a)", "Reshape", f"a = {TURN}(x) y = Flatten(a)"),
    (
        "merge_reshapes",
        "a = Unsqueeze(x, i0) y = Reshape(a, i_1)",
        "Reshape",
        "q = Unsqueeze(x, i1) o = Add(q, z) a = Unsqueeze(o, i0) y = Reshape(a, keep_rows)",
    ),
    ("merge_transposes", f"a = {TURN}(x) y = Transpose(a)", "Transpose", f"a = {TURN}(x) b = Softmax(a) y = {TURN}(b)"),
    (
        "cancel_transposes",
        f"a = {TURN}(x) b = Add(a, v) y = {TURN}(b)",
        "Add",
        f"a = {TURN}(x) b = Softmax(a) y = {TURN}(b)",
    ),
    ("merge_casts", "a = Cast<to = 11>(x) y = Cast<to = 6>(a)", "Cast", "a = Cast<to = 6>(x) y = Cast<to = 1>(a)"),
    ("merge_casts", "a = Cast<to = 11>(x) y = Cast<to = 9>(a)", "Cast", "a = Cast<to = 10>(x) y = Cast<to = 11>(a)"),
    (
        "merge_concats",
        "a = Concat<axis = 0>(x, z) y = Concat<axis = 0>(z, a)",
        "Concat",
        "a = Concat<axis = 1>(x, x) y = Concat<axis = 2>(a, a)",
    ),
    (
        "drop_split_concat",
        "a, b = Split<axis = 1, num_outputs = 2>(x) c = Concat<axis = -2>(a, b) y = Neg(c)",
        "Neg",
        "a, b = Split<axis = 1, num_outputs = 2>(x) c = Concat<axis = 1>(b, a) y = Neg(c)",
    ),
    (
        "merge_slices",
        "a = Slice(x, i1, end, i2) y = Slice(a, i1, i3, i_1)",
        "Slice",
        "a = Slice(x, i1, i4, i2) y = Slice(a, i0, i_1, i2)",
    ),
    (
        "slices_to_split",
        "a = Slice(x, i0, i2, i1) b = Slice(x, i2, end, i1) y = Sub(b, a)",
        "Split Sub",
        "a = Slice(x, i0, i2, i1) b = Slice(x, i1, i3, i1) y = Sub(b, a)",
    ),
    ("swap_where", "c = Less(x, z) d = Not(c) y = Where(d, x, z)", "Less Where", None),
    (
        "pick_item",
        "s = SequenceConstruct(x, z) a = SequenceAt(s, s1) y = Neg(a)",
        "Neg",
        "s = SequenceConstruct(x, z) t = SequenceErase(s, s0) y = SequenceAt(t, s0)",
    ),
    (
        "concat_items",
        "s = SequenceConstruct(x, z) y = ConcatFromSequence<axis = 0>(s)",
        "Concat",
        "s = SequenceConstruct(x, x) y = ConcatFromSequence<axis = 0, new_axis = 1>(s)",
    ),
    ("drop_empty_axes", "a = Squeeze(x, no_axes) y = Shape(a)", "Squeeze Shape", None),
    (
        "drop_unbind_length",
        "s = SplitToSequence<axis = 1, keepdims = 0>(x, s1) a = SequenceAt(s, s2) y = Shape(a)",
        "SplitToSequence SequenceAt Shape",
        "s = SplitToSequence<axis = 1>(x, s1) y = SequenceAt(s, s2)",
    ),
    (
        "split_items",
        "s = SplitToSequence<axis = 2>(x, s2) a = SequenceAt(s, s0) b = SequenceAt(s, s2) y = Sub(a, b)",
        "Split Sub",
        "s = SplitToSequence(x, s2) y = SequenceAt(s, s0)",
    ),
    (
        "fold_batch_norm",
        "a = Conv(x, w) y = BatchNormalization<epsilon = 0.5>(a, v, var, v, var)",
        "Conv",
        "a = Conv(x, w) b = BatchNormalization(a, v, v, v, var) y = Add(a, b)",
    ),
    (
        "fold_batch_norm",
        "a = ConvTranspose<group = 2>(x, grouped, v) y = BatchNormalization(a, v, var, v, var)",
        "ConvTranspose",
        "a = ConvTranspose(x, big) b = BatchNormalization(a, v, v, v, var) c = ConvTranspose(z, big) y = Add(b, c)",
    ),
    ("fold_scale", "a = Conv(x, w, v) y = Mul(column, a)", "Conv", "a = Conv(x, w) y = Mul(a, v)"),
    ("fold_scale", "a = MatMul(x, m) y = Div(a, row)", "MatMul", "a = MatMul(x, m) y = Div(row, a)"),
    (
        "fold_scale",
        "a = Gemm<transB = 1, alpha = 2.0, beta = 3.0>(p, m, row) y = Mul(a, row)",
        "Gemm",
        "a = Gemm(p, m) y = Div(a, f0)",
    ),
    ("fold_bias", "a = Conv(x, w) y = Sub(a, column)", "Conv", "a = Conv(x, w) y = Add(a, v)"),
    ("fold_pad", "a = Pad(x, rim) y = Conv<pads = [1, 0]>(a, w)", "Conv", "a = Pad(x, rim, f1) y = Conv(a, w)"),
    (
        "fold_pad",
        "a = Pad(x, rim) y = AveragePool<kernel_shape = [3]>(a)",
        "AveragePool",
        "a = Pad(x, rim) y = AveragePool<kernel_shape = [4], pads = [1, 0]>(a)",
    ),
    (
        "scale_projection",
        "a = MatMul(x, m) b = Add(row, a) y = Mul(b, half)",
        "MatMul Add",
        "a = MatMul(x, m) b = Add(row, a) y = Mul(b, column)",
    ),
    ("join_projections", "s = ReduceSum(x, i0) " + QKV, "ReduceSum MatMul Add Split Sub Mul", "s = Neg(x) " + QKV),
    (
        "join_products",
        "a = MatMul(x, m) b = MatMul(x, m2) c = MatMul(x, m3) d = Sub(a, b) y = Mul(d, c)",
        "MatMul Split Sub Mul",
        "a = MatMul(x, m) b = MatMul(x, m2) c = MatMul(z, m3) d = Sub(a, b) y = Mul(d, c)",
    ),
    ("fuse_gemm", "a = MatMul(p, m) y = Add(row, a)", "Gemm", "a = MatMul(p, m) y = Add(a, wide)"),
    ("fold_transpose", "a = Transpose(p) y = MatMul(p, a)", "Gemm", f"a = {TURN}(x) y = MatMul(x, a)"),
    (
        "unflatten_gemm",
        "a = Flatten<axis = 2>(x) b = Gemm(a, m, row) s = Shape(x) y = Reshape(b, s)",
        "MatMul Add",
        "a = Flatten<axis = 2>(x) b = Gemm<alpha = 2.0>(a, m, row) s = Shape(x) y = Reshape(b, s)",
    ),
    ("fuse_layer_norm", NORM.format("i_1"), "LayerNormalization", NORM.format("i1")),
    (
        "fold_norm_bias",
        "a = LayerNormalization(x, row) y = Add(a, row)",
        "LayerNormalization",
        "a = LayerNormalization(x, row) y = Add(a, column)",
    ),
    ("fuse_gelu", GELU.format("root"), "Gelu", GELU.format("f2")),
    (
        "fuse_hard_sigmoid",
        "a = Add(x, f3) b = Clip(a, f0, f6) c = Mul(x, b) y = Div(c, f6)",
        "HardSwish",
        "a = Add(x, f2) b = Clip(a, f0, f6) y = Div(b, f6)",
    ),
    (
        "fuse_hard_swish",
        "a = HardSigmoid<alpha = 0.16666667>(x) y = Mul(a, x)",
        "HardSwish",
        "a = HardSigmoid(x) y = Mul(a, x)",
    ),
    ("merge_clips", "a = Relu(x) y = Min(a, f2)", "Clip", "a = Min(x, f1) y = Max(a, f2)"),
    ("merge_constants", "a = Mul(x, row) y = Mul(f2, a)", "Mul", "a = Add(x, huge) y = Add(a, minus_huge)"),
    (
        "fold_keepdims",
        "a = ReduceMean<keepdims = 0>(x, i1) y = Unsqueeze(a, i1)",
        "ReduceMean",
        "a = ReduceMean<keepdims = 0>(x, i1) y = Unsqueeze(a, i2)",
    ),
    (
        "merge_reductions",
        "a = ReduceSum<keepdims = 0>(x, i1) y = ReduceSum<keepdims = 0>(a, i1)",
        "ReduceSum",
        "a = ReduceMax(x, i1) y = ReduceSum(a, i2)",
    ),
    ("drop_reduction", "a = Unsqueeze(x, i1) y = ReduceMax(a, i1)", "Unsqueeze", "y = ReduceMax(x, i0)"),
    ("drop_softmax", "a = ReduceMax(x, i2) b = Softmax(a) y = Mul(x, b)", "Mul", "y = Softmax<axis = 0>(x)"),
    ("fuse_log_softmax", "a = Softmax(x) y = Log(a)", "LogSoftmax", "a = Softmax(x) b = Log(a) y = Mul(a, b)"),
    ("fold_input_scale", "a = Div(x, column) y = Conv<pads = [1, 1]>(a, w)", "Conv", "a = Mul(x, row) y = Conv(a, w)"),
    (
        "drop_zero_state",
        'h = Expand(f0, state) y = RNN<hidden_size = 2>(x, wi, wh, "", "", h)',
        "RNN",
        'h = Expand(f1, state) y = RNN<hidden_size = 2>(x, wi, wh, "", "", h)',
    ),
    ("unroll_loops", LOOP.format("Identity(c)"), "Sigmoid Sigmoid", LOOP.format("Less(i, s0)")),
]
MORE = {
    "state": [1, 4, 2],
    "wi": noise(1, 2, 6),
    "wh": noise(1, 2, 2),
    "nothing": [0] * 4,
    "shift": [0, 1, 0, -1],
    "all": [0, 1, 2, 3],
    "mixed": [0, 2, 1, 3],
    "keep_rows": [0, 0, 0, 24],
    "tiny": F(1e-12),
    "huge": F(1e9),
    "minus_huge": F(-1e9),
}


@pytest.mark.parametrize(("name", "body", "left"), [case[:3] for case in CASES], ids=[case[0] for case in CASES])
def test_a_rule_fires(name, body, left, caplog):
    found, log = simplified(build(body, 20, **MORE), caplog)
    assert (found, f"{name} " in log) == (left, True), log


@pytest.mark.parametrize(("name", "body"), [pytest.param(case[0], case[3], id=case[0]) for case in CASES if case[3]])
def test_a_rule_holds_back(name, body, caplog):
    assert f"{name} " not in simplified(build(body, 20, **MORE), caplog)[1]


def test_every_rule_has_a_case():
    assert set(RULES) - {case[0] for case in CASES} == {"merge_unsqueezes", "fuse_rms_norm", "fuse_rotary_embedding"}


def test_unsqueezes_merge_without_a_known_rank():
    model = parse("g (float[] x) => (float[] y) { a = Unsqueeze(x, p) y = Unsqueeze(a, q) }", p=[0, 2], q=[1, 3])
    result = oc.simplify(model)
    assert ops(result) == ["Unsqueeze"]
    assert oc.compare(model, result, inputs=oc.Inputs(shapes={"x": [2, 3]}))
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.array([-1]), "p"))
    assert ops(oc.simplify(model)) == ["Unsqueeze"] * 2


@pytest.mark.parametrize(("body", "opset"), [(GELU.format("root"), 19), ("s = Shape(x) y = Slice(s, i0, i2)", 14)])
def test_no_op_or_attribute_of_a_later_opset_comes_in(body, opset, caplog):
    model = build(body, opset)
    assert simplified(model, caplog)[0] == " ".join(ops(model))


@pytest.mark.parametrize("op", ["RandomNormalLike", "custom.Draw"])
def test_ops_that_may_differ_from_call_to_call_are_not_shared(op):
    model = parse(f"g (float[2] x) => (float[2] y) {{ a = {op}(x) b = {op}(x) y = Sub(a, b) }}", domains=["custom"])
    assert ops(oc.simplify(model)) == ops(model)


def test_two_outputs_with_one_value_keep_their_names(caplog):
    assert simplified(build("y = Neg(x) o = Neg(x)", outputs="y o"), caplog)[0] == "Neg Neg"


def test_equal_weights_are_stored_once_and_nearly_equal_ones_are_not():
    weight, other = noise(6, 2000), noise(6, 2000)
    other[-1, -1] += 1
    model = build("a = MatMul(x, u) b = MatMul(z, t) c = MatMul(z, o) y = Sum(a, b, c)", u=weight, t=weight, o=other)
    assert names(oc.simplify(model).graph.initializer) == ["u", "o"]
    assert len(oc.simplify(model, skip=["share_weights"]).graph.initializer) == 3


def test_a_fold_that_sharing_makes_affordable_is_done(caplog):
    model = build("a = Transpose(u) b = Transpose(u) c = MatMul(x, a) d = MatMul(z, b) y = Add(c, d)", u=noise(300, 6))
    assert simplified(model, caplog)[0] == "MatMul MatMul Add"


def test_an_empty_batch_still_works():
    model = build(SIZE.format("x") + "t = Concat<axis = 0>(n, i3, i2, i4) y = Reshape(x, t)")
    assert_same_outputs(model, oc.simplify(model), {"x": noise(0, 4, 6), "z": noise(0, 4, 6), "p": noise(0, 6)})


@pytest.mark.parametrize("centred", ["c = Sub(x, a)", "c = Neg(x)"], ids=["layer", "rms"])
def test_a_norm_over_an_empty_axis_is_not_fused(centred):
    body = NORM.format("last").replace("c = Sub(x, a)", centred)
    constants = {"last": [-1], "f2": F(2), "eps": F(1e-5), "row": noise(0)}
    model = parse(f"g (float[2, 0] x) => (float[2, 0] y) {{ {body} }}", 23, **constants)
    assert_same_outputs(model, oc.simplify(model), {"x": noise(2, 0)})


def test_large_weights_are_joined_as_they_are_saved(tmp_path):
    weights = {name: noise(6, width, seed=width) for name, width in zip("uto", (50_001, 333, 70_000), strict=True)}
    model = build("y = MatMul(x, u) a = MatMul(x, t) b = MatMul(x, o)", outputs="y a b", **weights)
    oc.SaveOnnx(oc.Simplify(model), tmp_path / "m.onnx").run()
    joined = max(map(onnx.numpy_helper.to_array, onnx.load(tmp_path / "m.onnx").graph.initializer), key=np.size)
    np.testing.assert_array_equal(joined, np.hstack(list(weights.values())))


def test_a_rule_can_be_skipped(caplog):
    assert simplified(build("a = Abs(x) y = Abs(a)"), caplog, skip=["drop_repetition"])[0] == "Abs Abs"
    with pytest.raises(oc.InputError, match="Did you mean 'drop_repetition'"):
        oc.simplify(build("y = Abs(x)"), skip=["drop_repetiton"])


def test_a_layer_keeps_its_name():
    assert names(oc.simplify(build("[conv] a = Conv(x, w) [mul] y = Mul(a, column)")).graph.node) == ["conv"]


def test_minilm_gets_smaller_once_and_for_all_and_stays_right(minilm):
    simple = oc.Simplify(minilm)
    assert len(simple().graph.node) <= 321
    assert oc.simplify(simple) == simple()
    assert oc.compare(minilm, simple, inputs=oc.Inputs(dims={"batch_size": [1, 3], "sequence_length": [1, 12, 200]}))


def test_a_bias_of_one_number_is_not_spread_over_thousands_of_channels():
    text = "g (float[n, 9, 2, 2] x) => (float[?, ?, ?, ?] y) { a = Conv(x, w) y = Add(a, k) }"
    assert ops(oc.simplify(parse(text, w=noise(2000, 9, 1, 1), k=np.float32(0.1)))) == ["Conv", "Add"]


@pytest.mark.parametrize(
    ("body", "x"),
    [
        ("s = SplitToSequence<keepdims = 0>(x, first) y = SequenceAt(s, first)", noise(3, 2)),
        ("a = Relu(x) y = Clip(a, one)", np.full((3, 2), np.inf, np.float32)),
    ],
)
def test_corners_in_which_a_rule_must_follow_the_backend(body, x):
    model = parse(f"g (float[3, 2] x) => (float[?, ?] y) {{ {body} }}", first=1, one=np.float32(1))
    assert_same_outputs(model, oc.simplify(model), {"x": x})


@pytest.mark.parametrize("largest", [1, 3e38])
def test_a_large_weight_absorbs_a_scale_unless_that_overflows(largest):
    weight, factors = noise(700, 77, 3, 3), 2 + noise(700, 1, 1, seed=1) / 8
    weight[-1, -1] = largest
    model = parse(
        "g (float[1, 77, 3, 3] x) => (float[1, 700, 1, 1] y) { c = Conv(x, w) y = Mul(c, f) }", w=weight, f=factors
    )
    result = oc.simplify(model)
    assert ops(result) == (["Conv"] if largest == 1 else ["Conv", "Mul"])
    stored = next(onnx.numpy_helper.to_array(t) for t in result.graph.initializer if len(t.dims) == 4)
    np.testing.assert_array_equal(stored, weight * factors[..., None] if largest == 1 else weight)
