import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

import onnxchain as oc
from support import assert_same_outputs, noise, ops, parse

W = noise(32, 32) / 6


def graph(body, inputs="float[2, 32] x", outputs="float[2, 32] y", **options):
    return parse(f"g ({inputs}) => ({outputs}) {{ {body} }}", **options)


def converted(model, feed=None, **options):
    """The fp16 model, which agrees with the original even where every result is really rounded."""
    half = oc.convert_to_fp16(model, **options)
    onnx.checker.check_model(half, full_check=True)
    assert (half.graph.input, half.graph.output) == (model.graph.input, model.graph.output)
    feed = feed or {"x": noise(2, 32)}
    for got, wanted in zip(*(ReferenceEvaluator(m).run(None, feed) for m in (half, model)), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=2e-2, atol=2e-2, strict=True)
    return half


def types(model):
    return {tensor.name: TensorProto.DataType.Name(tensor.data_type) for tensor in model.graph.initializer}


def test_there_are_no_needless_casts():
    assert ops(converted(graph("h = Identity(x) y = Identity(h)"))) == ["Cast", "Identity", "Identity", "Cast"]


def test_inputs_and_outputs_can_change_too():
    half = oc.convert_to_fp16(graph("y = MatMul(x, w)", w=W), keep_io_types=False)
    assert (ops(half), types(half)) == (["MatMul"], {"w": "FLOAT16"})
    assert {info.type.tensor_type.elem_type for info in (*half.graph.input, *half.graph.output)} == {
        TensorProto.FLOAT16
    }


@pytest.mark.parametrize("options", [{"keep_ops": ["Gemm"]}, {"keep_nodes": ["y"]}])
def test_a_node_that_is_kept_keeps_its_weights(options):
    half = converted(graph("h = MatMul(x, v) y = Gemm(h, w)", v=W, w=W), **options)
    assert (ops(half), types(half)) == (["Cast", "MatMul", "Cast", "Gemm"], {"v": "FLOAT16", "w": "FLOAT"})


@pytest.mark.parametrize("options", [{"keep_ops": ["Matmul"]}, {"keep_nodes": ["nothing"]}])
def test_keeping_what_does_not_exist_is_an_error(options):
    with pytest.raises(oc.InputError, match="unknown"):
        oc.convert_to_fp16(graph("y = MatMul(x, w)", w=W), **options)


def test_a_mask_gives_no_nan_even_in_a_row_that_is_all_masked():
    body = "s = MatMul(x, w) off = Sub(one, m) bias = Mul(off, low) t = Add(s, bias) y = Softmax(t)"
    model = graph(body, "float[2, 32] x, float[2, 1] m", w=W, one=np.float32(1), low=np.finfo(np.float32).min)
    assert types(converted(model, {"x": noise(2, 32), "m": np.float32([[1], [0]])}))["w"] == "FLOAT16"


def test_a_large_mask_is_stored_in_fp16_and_keeps_its_value():
    mask = np.triu(np.full((32, 32), -1e9, np.float32))
    half = converted(
        graph("t = Add(x, mask) y = Softmax(t)", "float[32] x", "float[32, 32] y", mask=mask), {"x": noise(32)}
    )
    assert types(half)["mask"] == "FLOAT16"


def test_huge_values_stay_in_fp32_until_they_are_back_in_range():
    model = graph("a = Mul(x, big) b = MatMul(a, w) c = Div(b, big) y = Tanh(c)", w=W, big=np.float32(250_000))
    half = converted(model)
    assert (types(half), ops(half)[-3:]) == ({"w": "FLOAT16", "big": "FLOAT"}, ["Cast", "Tanh", "Cast"])


def test_an_epsilon_still_keeps_zero_away():
    model = graph("s = Mul(x, x) v = Add(s, eps) r = Sqrt(v) y = Div(x, r)", eps=np.float32(1e-12))
    converted(model, {"x": np.zeros((2, 32), np.float32)})


def test_a_limit_that_nothing_reaches_costs_no_casts():
    half = converted(graph("y = Clip(x, zero, most)", zero=np.float32(0), most=np.finfo(np.float32).max))
    assert ops(half) == ["Cast", "Clip", "Cast"]


def test_what_sizes_follow_from_is_not_rounded():
    body = 's = Div(size, old) y = Resize(x, "", s)'
    model = graph(body, "float[3] x", "float[?] y", size=np.float32([7.001]), old=np.float32([3]))
    assert set(types(converted(model, {"x": noise(3)})).values()) == {"FLOAT"}


def test_an_output_that_is_read_inside_stays_float32():
    converted(
        graph(
            "h = MatMul(x, w) y = Relu(h) z = Identity(w)",
            outputs="float[2, 32] h, float[2, 32] y, float[32, 32] z",
            w=W,
        )
    )


def test_a_custom_op_keeps_getting_float32():
    half = oc.convert_to_fp16(graph("h = MatMul(x, w) y = custom.Op(h)", domains=["custom"], w=W))
    assert ops(half) == ["Cast", "MatMul", "Cast", "Op"]


def test_rounding_explains_the_error_of_minilm(minilm):
    result = oc.compare(minilm, oc.ConvertToFp16(minilm))
    assert result
    assert result.outputs["last_hidden_state"].rel_l2 < 0.02
    assert result.outputs["last_hidden_state"].explained


@pytest.mark.parametrize("body", ["y = Cast<to = 7>(table)", "r = Gather(table, x) y = Cast<to = 7>(r)"])
def test_a_table_of_whole_numbers_is_not_rounded(body):
    table = np.arange(3001, 4001, dtype=np.float32)
    assert types(oc.convert_to_fp16(graph(body, "int64[2] x", "int64[?] y", table=table))) == {"table": "FLOAT"}


def test_a_count_of_elements_does_not_overflow():
    body = "n = Size(x) f = Cast<to = 1>(n) s = ReduceSum<keepdims = 0>(x) y = Div(s, f)"
    converted(graph(body, "float[h, w] x", "float y"), {"x": np.full((400, 400), 0.125, np.float32)})


def test_the_ops_of_onnx_runtime_are_converted_too():
    model = graph("h = com.microsoft.FusedMatMul(x, w) y = com.microsoft.Gelu(h)", domains=["com.microsoft"], w=W)
    half = oc.convert_to_fp16(model)
    assert (ops(half), types(half)) == (["Cast", "FusedMatMul", "Gelu", "Cast"], {"w": "FLOAT16"})
    assert oc.compare(model, half)


MASKED = {"x": noise(2, 3), "m": np.array([[0, 0, 1], [1, 1, 1]])}
SCORES = "b = Add(x, a) y = Softmax(b)"
BEYOND_RANGE = {
    "a limit that catches -inf": "c = Cast<to = 9>(m) w = Where(c, minus_inf, x) a = Max(w, low) y = Softmax(a)",
    "a limit behind a Log": "p = Cast<to = 1>(m) l = Log(p) a = Clip(l, low) y = Mul(p, a)",
    "an epsilon that is moved": "d = Cast<to = 1>(m) s = Clip(d, eps) t = Identity(s) n = Mul(d, x) y = Div(n, t)",
    "an epsilon in a branch": """d = Cast<to = 1>(m) n = Mul(d, x) s = If(yes) <
        then_branch = a () => (float[2, 3] p) { p = Add(d, eps) }, else_branch = b () => (float[2, 3] q) { q = Abs(d) }>
        y = Div(n, s)""",
    "one tiny divisor": "y = Div(x, some_tiny)",
    "one tiny variance": "y = BatchNormalization<epsilon = 1e-12>(x, scale, zeros, zeros, some_tiny)",
    "a product of constants": "k = Mul(many, many) l = Mul(x, many) y = Div(l, k)",
    "a mask of integers": f"i = Mul(m, whole_mask) a = Cast<to = 1>(i) {SCORES}",
    "a mask in a sequence": f"""f = Cast<to = 1>(m) i = Mul(f, low) s = SequenceConstruct(i) a = SequenceAt(s, first)
        {SCORES}""",
    "a limit just below one": "p = Cast<to = 1>(m) c = Clip(p, small, almost) s = Sub(one, c) d = Div(c, s) y = Log(d)",
    "whole numbers that are compared": "i = Add(m, big) f = Cast<to = 1>(i) c = Less(f, odd) y = Cast<to = 1>(c)",
    "a remainder": "i = Add(m, big) f = Cast<to = 1>(i) y = Mod<fmod = 1>(f, many)",
}
CONSTANTS = {
    "minus_inf": -np.inf,
    "low": -3e38,
    "eps": 1e-9,
    "many": 500,
    "one": 1,
    "small": 1e-5,
    "almost": 0.99999,
    "some_tiny": [1, 1, 1e-8],
    "scale": [1, 1, 1e-4],
    "zeros": [0, 0, 0],
    "odd": 4097,
}


@pytest.mark.filterwarnings("ignore:divide by zero")
@pytest.mark.parametrize("body", BEYOND_RANGE.values(), ids=BEYOND_RANGE)
def test_what_float16_would_turn_into_zero_or_infinity_stays(body):
    weights = {name: np.array(value, np.float32) for name, value in CONSTANTS.items()}
    weights |= {"yes": True, "whole_mask": -(10**9), "first": 0, "big": 4096}
    converted(graph(body, "float[2, 3] x, int64[2, 3] m", "float[2, 3] y", **weights), MASKED)


def test_a_huge_default_of_an_input_stays():
    model = graph("l = Mul(x, many) y = Div(l, k)", "float[2, 32] x, float k", k=np.float32(1e5), many=np.float32(1e4))
    converted(model)


@pytest.mark.parametrize(
    "body",
    [
        "k = CastLike(scales, x) y = Resize(x, , k)",
        "s = Shape(x) f = Cast<to = 1>(s) u = Mul(f, scales) i = CastLike(u, s) y = Resize(x, , , i)",
        "s = Shape(x) f = Cast<to = 1>(s) u = Mul(f, scales) d = Cast<to = 11>(u) i = Cast<to = 7>(d) "
        "y = Resize(x, , , i)",
        """k, all = Loop(once, , scales) <
            body = b (int64 i, bool c, float[2] s) => (bool d, float[2] t, float[?, ?] r) {
            d = Identity(c) t = Identity(s) r = Resize(x, , s) }> y = Flatten<axis = 2>(all)""",
    ],
)
def test_scales_keep_their_digits_on_any_way_to_a_resize(body):
    model = graph(body, outputs="float[?, ?] y", scales=np.float32([1, 1.03124]), once=1)
    assert_same_outputs(model, oc.convert_to_fp16(model), {"x": noise(2, 32)}, rtol=2e-2, atol=2e-2)


def test_arithmetic_on_a_place_that_a_network_found_is_exact():
    body = "h = MatMul(x, w) a = ArgMax<axis = 1>(h) f = Cast<to = 1>(a) j = Add(f, k) y = Cast<to = 7>(j)"
    model = graph(body, outputs="int64[2, 1] y", w=W, k=np.float32(4097))
    assert types(converted(model)) == {"w": "FLOAT16", "k": "FLOAT"}


def test_a_mask_table_that_is_subtracted_is_halved_too():
    table = np.triu(np.full((32, 32), 1e9, np.float32), 1)
    model = graph("b = Sub(x, k) y = Softmax(b)", "float[32, 32] x", "float[32, 32] y", k=table)
    assert types(converted(model, {"x": noise(32, 32)}))["k"] == "FLOAT16"


def test_stale_shapes_go():
    model = parse("g (float[n, 32] x) => (float[n, 32] y) <float[1, 32] h> { h = MatMul(x, w) y = Relu(h) }", w=W)
    assert not converted(model).graph.value_info


def test_a_tensor_that_was_widened_is_not_narrowed_again():
    body = """f = Cast<to = 1>(h) i = Cast<to = 7>(f) y = If(c) <
        then_branch = a () => (float[3] p) { p = Mul(x, f) }, else_branch = b () => (float[3] q) { q = Add(x, f) }>"""
    model = graph(body, "float[3] x, float16[3] h, bool c", "float[3] y, int64[3] i")
    feed = {"x": noise(3), "h": np.ones(3, np.float16), "c": np.array(True)}
    assert_same_outputs(model, oc.convert_to_fp16(model), feed, rtol=2e-2)


def test_converting_twice_repeats_no_nodes_name():
    model = graph("y = Relu(x) z = Add(y, x)", outputs="float[2, 32] y, float[2, 32] z")
    twice = oc.convert_to_fp16(oc.ConvertToFp16(model, keep_ops="Add"))
    assert_same_outputs(model, twice, {"x": noise(2, 32)}, rtol=2e-2, atol=2e-2)


@pytest.mark.parametrize("start", ["a = Clip(x, , almost)", "g = Max(x, eps) a = Sqrt(g)"])
def test_the_layers_after_a_guard_are_converted(start):
    body = f"{start} h = MatMul(a, w) r = Relu(h) y = MatMul(r, w)"
    half = converted(graph(body, w=W, almost=np.float32(0.9999), eps=np.float32(1e-12)))
    assert ops(half)[-3:] == ["Relu", "MatMul", "Cast"]
