"""Local functions under the steps that inline them or look past them."""

import numpy as np
import pytest

import onnxchain as oc
from support import assert_same_outputs, infer, noise, parse

X = {"x": noise(3)}


def function(text, opset=18, imports=""):
    return f'<domain: "l", opset_import: ["": {opset}, "l": 1{imports}]> {text}'


def calling(*functions, call="l.f(x)"):
    return parse(f"g (float[3] x) => (float[3] y) {{ y = {call} }} {' '.join(functions)}", ir=9, domains=["l"])


LEAKY = "<k: float = 0.5> (p) => (q) { q = LeakyRelu<alpha: float = @k>(p) }"
PASSING = function("f <j> (p) => (q) { q = l.inner<k: float = @j>(p) }")
MODELS = {
    "a default": calling(function(f"f {LEAKY}")),
    "a default that is overridden": calling(function(f"f {LEAKY}"), call="l.f<k = 2.0>(x)"),
    "a default behind a reference that is unset": calling(PASSING, function(f"inner {LEAKY}")),
    "and behind one that is set": calling(PASSING, function(f"inner {LEAKY}"), call="l.f<j = 2.0>(x)"),
    "its own domain": calling(function("f (p) => (q) { q = com.microsoft.Gelu(p) }", imports=', "com.microsoft": 1')),
    "an older opset": calling(function("f (p) => (q) { q = Relu(p) }", 16)),
}


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
@pytest.mark.parametrize("step", [oc.convert_to_fp16, lambda model: oc.convert_opset(model, 19)], ids=["fp16", "opset"])
def test_inlining_keeps_what_a_call_means(model, step):
    assert_same_outputs(model, step(model), X, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize(
    "body",
    [
        "s = Constant<value = float[3] {1, 1, 0.7}>() q = Resize(p, , s)",
        "q = MaxPool<ceil_mode = 1, kernel_shape = [1], strides = [2]>(p)",
    ],
)
def test_a_size_that_onnx_infers_wrongly_in_a_function_is_not_folded(body):
    text = "g (float[1, 1, 10] x) => (int64[3] y) { t = l.f(x) y = Shape(t) }"
    model = parse(text + function(f"f (p) => (q) {{ {body} }}"), domains=["l"])
    assert_same_outputs(model, oc.fold_constants(model), {"x": noise(1, 1, 10)})


def test_a_cut_finds_its_type_behind_a_function_with_a_contrib_op():
    gelu = function("f (p) => (q) { q = com.microsoft.Gelu(p) }", imports=', "com.microsoft": 1')
    model = parse("g (float[3] x) => (float[3] y) { a = l.f(x) y = Neg(a) }" + gelu, domains=["l", "com.microsoft"])
    np.testing.assert_array_equal(infer(oc.extract_subgraph(model, ["a"], ["y"]), a=X["x"])["y"], -X["x"])


def test_sizes_are_followed_through_a_function_with_a_conv_and_an_if():
    body = """h = Conv(p, w) q = If(c) <then_branch = t () => (float[1, 1, 1] a) { a = Relu(h) },
        else_branch = e () => (float[1, 1, 1] b) { b = Abs(h) }>"""
    text = "g (float[n, 3, 8] x, bool c) => (float[?, ?, ?] y) { a = l.f(x, w, c) y = Neg(a) }"
    model = parse(text + function(f"f (p, w, c) => (q) {{ {body} }}"), domains=["l"], w=noise(4, 3, 3))
    (info,) = oc.infer_shapes(model).graph.value_info
    assert [dim.dim_value or dim.dim_param for dim in info.type.tensor_type.shape.dim] == ["n", 4, 6]


def test_an_overload_that_another_calls_keeps_its_default():
    outer, inner = function("f (p) => (q) { q = l.f:b(p) }"), function(f"f {LEAKY}")
    model = calling(outer, inner)
    model.ir_version, model.functions[1].overload = 10, "b"
    (node,) = oc.convert_opset(model, 19).graph.node
    assert (node.op_type, node.attribute[0].f) == ("LeakyRelu", 0.5)
