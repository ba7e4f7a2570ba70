import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import onnxchain as oc
from support import assert_same_outputs, names, noise, ops, parse

X = {"x": noise(2, 4)}


def graph(body, inputs="float[n, 4] x", outputs="float[?, ?] y", **options):
    return parse(f"g ({inputs}) => ({outputs}) {{ {body} }}", **options)


def folds_to(model, left, *feeds, **options):
    folded = oc.fold_constants(model, **options)
    assert ops(folded) == left.split()
    assert_same_outputs(model, folded, *(feeds or [X, {"x": noise(5, 4)}]))
    return folded


def test_constants_are_folded_and_dead_parts_dropped():
    model = graph("a = Exp(c) b = Neg(a) y = Add(x, b) dead = Mul(x, unused)", c=noise(4), unused=noise(4))
    assert names(folds_to(model, "Add").graph.initializer) == ["b"]


SIZES = "s = Shape(x) n = Gather(s, i) f = Cast<to = 1>(n) y = Mul(x, f)"


def test_only_the_fixed_sizes_of_a_dynamic_shape_are_folded():
    folds_to(graph(SIZES, i=1), "Mul")
    folds_to(graph(SIZES, i=0), "Shape Gather Cast Mul")
    folds_to(graph(SIZES, i=1), "Shape Gather Cast Mul", fold_shapes=False)


def test_a_size_that_cancels_out_is_known():
    body = """b = Shape<end = 1>(x) t = Concat<axis = 0>(b, rest) r = Reshape(x, t)
              s = Shape<start = 2>(r) f = Cast<to = 1>(s) y = Mul(x, f)"""
    folds_to(graph(body, rest=[2, -1]), "Mul")
    folds_to(graph(body, rest=[2, -1]), "Shape Concat Reshape Shape Cast Mul", do_shape_inference=False)


def test_inputs_that_share_a_dimension_name_are_not_taken_to_be_equal():
    model = graph("a = Shape(p) b = Shape(q) y = Sub(a, b)", "float[n] p, float[n] q", "int64[1] y")
    folds_to(model, "Shape Shape Sub", {"p": noise(2), "q": noise(5)})


def test_a_stale_value_info_is_neither_believed_nor_kept():
    model = graph("r = Relu(x) s = Shape(r) y = Cast<to = 1>(s)", outputs="float[2] y")
    model.graph.value_info.append(helper.make_tensor_value_info("r", TensorProto.FLOAT, [1, 4]))
    assert not folds_to(model, "Relu Shape Cast").graph.value_info


@pytest.mark.parametrize("opset", [11, 13])
def test_an_op_is_evaluated_as_its_opset_defines_it(opset):
    folds_to(graph("y = Softmax<axis = 1>(c)", "", "float[2, 3, 4] y", opset=opset, c=noise(2, 3, 4)), "", {})


def test_a_model_newer_than_the_backend_is_folded():
    model = graph("y = Exp(c)", "", "float y", opset=onnx.defs.onnx_opset_version(), c=np.float32(0))
    assert numpy_helper.to_array(oc.fold_constants(model).graph.initializer[0]) == 1


def test_integers_divide_toward_zero():
    folds_to(graph("y = Div(a, b)", "", "int64[3] y", a=[-7, 7, -(2**62) - 1], b=[2, -2, 1]), "", {})


@pytest.mark.parametrize(
    "body",
    [
        "a = RandomUniformLike(c) y = Add(x, a)",
        "a = Dropout(c, ratio, yes) y = Add(x, a)",
        "a = DequantizeLinear(q, ratio) y = Add(x, a)",
        "b = QuantizeLinear(c, ratio) a = DequantizeLinear(b, ratio) y = Add(x, a)",
        "a = custom.Neg(c) y = Add(x, a)",
    ],
)
def test_random_quantizing_and_custom_ops_stay(body):
    model = graph(body, domains=["custom"], c=noise(4), ratio=np.float32(0.5), yes=True, q=np.ones(4, np.int8))
    assert ops(oc.fold_constants(model)) == ops(model)


def test_an_input_with_a_default_is_not_constant_except_before_ir_4():
    options = {"inputs": "float[n, 4] x, float[4] c", "opset": 8, "c": noise(4)}
    folds_to(graph("d = Neg(c) y = Add(x, d)", ir=4, **options), "Neg Add", X | {"c": noise(4, seed=1)})
    assert names(folds_to(graph("d = Neg(c) y = Add(x, d)", ir=3, **options), "Add").graph.input) == ["x"]


def test_a_node_that_cannot_be_computed_blocks_only_itself():
    model = graph("a = Neg(c) b = Div(a, zero) d = Neg(a) y = Add(b, d)", "", "int64 y", c=3, zero=0)
    assert ops(oc.fold_constants(model)) == ["Div", "Add"]
    with pytest.raises(oc.StepError, match=r"cannot compute the Div node that makes 'b'.*division by zero"):
        oc.fold_constants(model, error_ok=False)


def test_known_branches_are_inlined_without_a_clash_of_names():
    def branch(result, condition):
        return f"""{result} = If({condition}) <
            then_branch = a () => (float[?, ?] out) <float[4] w = {{1, 2, 3, 4}}> {{ t = Mul(x, w) out = Neg(t) }},
            else_branch = b () => (float[?, ?] out) <float[4] w = {{5, 6, 7, 8}}> {{ t = Add(x, w) out = Abs(t) }}>"""

    model = graph(
        f"{branch('p', 'yes')} no = Not(yes) {branch('y', 'no')}", outputs="float[?, ?] p, float[?, ?] y", yes=True
    )
    folds_to(model, "Add Abs Mul Neg")


def test_a_loop_state_that_grows_has_no_fixed_size():
    body = """y, sizes = Loop(three, "", c) <body = b (int64 i, bool go, float[?] s)
                  => (bool on, float[?] t, int64[1] n) {
                  on = Identity(go) n = Shape(s) e = Exp(c) t = Concat<axis = 0>(s, e) }>"""
    model = graph(body, "", "float[?] y, int64[3, 1] sizes", three=3, c=noise(2))
    folds_to(model, "Loop Identity Shape Concat", {})


def test_a_fold_that_would_blow_up_the_file_is_declined_but_not_what_shrinks_again():
    model = graph("big = Expand(c, size) y = Neg(big)", "", c=noise(1), size=[500, 500])
    folds_to(model, "Expand Neg", {})
    folds_to(model, "", {}, size_threshold=None)
    folds_to(graph("big = Expand(c, size) y = ReduceMax(big)", "", c=noise(1), size=[500, 500]), "", {})


def test_a_giant_constant_is_not_even_computed():
    model = graph("big = ConstantOfShape(size) y = ReduceSum(big)", "", size=[200_000, 200_000])
    assert ops(oc.fold_constants(model)) == ops(model)


def test_a_weight_is_not_stored_twice_but_may_be_split():
    weight = noise(4, 300)
    folds_to(graph("t = Transpose(w) h = MatMul(x, w) y = MatMul(h, t)", w=weight), "Transpose MatMul MatMul")
    body = "a = Slice(w, s0, s1, one) b = Slice(w, s1, s2, one) p = MatMul(x, a) q = MatMul(x, b) y = Add(p, q)"
    folds_to(graph(body, w=weight, s0=[0], s1=[150], s2=[300], one=[1]), "MatMul MatMul Add")


def test_another_name_for_a_weight_goes_without_a_copy():
    model = graph("v = Identity(w) p = MatMul(x, w) q = MatMul(x, v) y = Add(p, q)", w=noise(4, 300))
    assert names(folds_to(model, "MatMul MatMul Add").graph.initializer) == ["w"]


def test_a_size_that_backends_round_in_their_own_way_is_not_built_in():
    model = graph(
        'r = Resize(x, "", s) y = Shape(r)', "float[1, 1, 10, 10] x", "int64[4] y", s=np.float32([1, 1, 0.7, 2])
    )
    folds_to(model, "Resize Shape", {"x": noise(1, 1, 10, 10)})


def test_what_is_not_folded_survives():
    model = graph("d = Neg(c) y = Add(x, d)", c=noise(4))
    model.doc_string = model.graph.doc_string = model.graph.node[1].doc_string = "kept"
    helper.set_model_props(model, {"key": "value"})
    folded = folds_to(model, "Add")
    assert (folded.metadata_props, folded.graph.node[0]) == (model.metadata_props, model.graph.node[1])
    assert folded.doc_string == folded.graph.doc_string == "kept"


def test_a_long_reversed_chain_is_folded_and_sorted():
    nodes = [helper.make_node("Neg", [f"t{i}"], [f"t{i + 1}"]) for i in reversed(range(5000))]
    model = graph("y = Add(x, t5000)", t0=noise(4))
    model.graph.node.extend(nodes)
    folds_to(model, "Add")


@pytest.mark.parametrize("equation", ["ij,ij->ij", "...j,...j->j...", "ij,ik", "i...,ij"])
def test_an_einsum_broadcasts_along_any_letter(equation):
    body = f'e = Einsum<equation = "{equation}">(x, z) y = Shape(e)'
    folds_to(graph(body, "float[1, 3] x, float[4, 3] z", "int64[2] y"), "", {"x": noise(1, 3), "z": noise(4, 3)})


@pytest.mark.parametrize("seed", range(40))
def test_the_size_behind_a_pool_or_a_resize_is_folded_right_or_not_at_all(seed):
    size, kernel, stride, pad, ceil = np.random.default_rng(seed).integers([5, 3, 1, 0, 0], [12, 6, 4, 2, 2]).tolist()
    window = f"kernel_shape = [{kernel}], strides = [{stride}], ceil_mode = {ceil}"
    body = f"""a = MaxPool<{window}, pads = [{pad}, {pad}]>(x) b = AveragePool<{window}, auto_pad = "SAME_UPPER">(x)
        c = Resize(x, , scales) p = Shape(a) q = Shape(b) r = Shape(c) y = Concat<axis = 0>(p, q, r)"""
    model = graph(body, f"float[1, 1, {size}] x", "int64[9] y", scales=np.float32([1, 1, (kernel + 3 * stride) / 10]))
    assert_same_outputs(model, oc.fold_constants(model), {"x": noise(1, 1, size)})


@pytest.mark.parametrize("step", [oc.fold_constants, oc.simplify])
def test_many_small_folds_or_long_strings_do_not_bloat_a_file(step):
    layer = "k{0} = ConstantOfShape<value = float[1] {{{1}}}>(s) n{0} = Neg(k{0}) x{1} = PRelu(x{0}, n{0})"
    many = graph(" ".join(layer.format(i, i + 1) for i in range(200)), "float[256] x0", "float[256] x200", s=[256])
    text = np.array(["a" * 5000], object)
    long = graph("t = Tile(k, r) y = Concat<axis = 0>(x, t)", "string[n] x", "string[?] y", k=text, r=[100])
    assert max(step(model).ByteSize() - model.ByteSize() for model in (many, long)) < 16 << 10
