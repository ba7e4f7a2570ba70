import logging

import onnx
import pytest
from onnx import TensorProto, helper

import onnxchain as oc
from onnxchain.loaders.graph.protos import declared_shape
from support import infer, noise, parse, save


def shapes(model):
    return {
        info.name: declared_shape(info) for info in (*model.graph.input, *model.graph.value_info, *model.graph.output)
    }


def test_dynamic_sizes_become_expressions():
    model = parse(
        """g (float[b, s, 8] x) => (float[?, ?] y) {
        c = Concat<axis = 1>(x, x) n = Shape<end = 1>(x) t = Concat<axis = 0>(n, rest) r = Reshape(c, t)
        y = Flatten<axis = 2>(r) }""",
        rest=[-1, 4],
    )
    found = shapes(oc.infer_shapes(model))
    assert (found["c"], found["r"], found["y"]) == (("b", "2*s", 8), ("b", "4*s", 4), ("4*b*s", 4))


def test_shapes_are_found_behind_contrib_ops():
    body = "h = com.microsoft.FusedMatMul<transB = 1>(x, w) g = com.microsoft.Gelu(h) r = Relu(g) y = Neg(r)"
    model = parse(f"g (float[n, 64] x) => (float[n, ?] y) {{ {body} }}", domains=["com.microsoft"], w=noise(32, 64))
    assert shapes(oc.infer_shapes(model))["r"] == ("n", 32)
    assert "r" not in shapes(oc.infer_shapes(model, allow_onnxruntime=False))


def test_stale_shapes_are_corrected_and_names_on_outputs_kept():
    model = parse("g (float[n, 4] x) => (float[1, 4] y, float[rows, ?] z) { h = Relu(x) y = Neg(h) z = Abs(h) }")
    model.graph.value_info.append(helper.make_tensor_value_info("h", TensorProto.FLOAT, [1, 4]))
    assert shapes(oc.infer_shapes(model)) == {"x": ("n", 4), "h": ("n", 4), "y": ("n", 4), "z": ("rows", 4)}


def test_a_conflict_is_an_error_only_on_request():
    model = parse("g (float[2, 3] x) => (float[?, ?] y) { y = MatMul(x, w) }", w=noise(4, 4))
    assert oc.infer_shapes(model).graph.node == model.graph.node
    with pytest.raises(oc.StepError, match="do not fit together"):
        oc.infer_shapes(model, error_ok=False)


def test_external_data_may_be_elsewhere(tmp_path):
    model = parse("g (float[2, 64] x) => (float[?, ?] y) { y = MatMul(x, w) }", w=noise(64, 64))
    path = save(model, tmp_path / "data" / "m.onnx", save_as_external_data=True).rename(tmp_path / "m.onnx")
    assert oc.compare(model, oc.InferShapes(path, external_data_dir=tmp_path / "data"))


def test_every_tensor_of_minilm_gets_its_true_shape(minilm):
    model = oc.infer_shapes(oc.ModifyOutputs(minilm, oc.MARK_ALL))
    (feed, *_), sizes = oc.generate_feeds(model), {"batch_size": 2, "sequence_length": 7}
    found, real = shapes(model), {name: value.shape for name, value in infer(model, **feed).items()}
    assert found["/encoder/layer.5/attention/self/Softmax_output_0"] == ("batch_size", 12, *["sequence_length"] * 2)
    assert sum(tuple(sizes.get(size, size) for size in found[name]) != shape for name, shape in real.items()) <= 2


FIXED = parse("g (float[1, 4] x) => (float[1, 3] y) <float[1, 3] h> { h = MatMul(x, w) y = Relu(h) }", w=noise(4, 3))


def test_sizes_are_freed_and_fixed():
    free = oc.set_input_shapes(FIXED, {"x": ["n", 4]})
    assert shapes(free) == {"x": ("n", 4), "h": None, "y": ("n", 3)}
    assert infer(free, x=noise(5, 4))["y"].shape == (5, 3)
    assert shapes(oc.set_input_shapes(free, dims={"n": 8}))["y"] == (8, 3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shapes": {"xx": [1, 4]}}, "Did you mean 'x'"),
        ({"shapes": {"x": [4]}}, "another rank"),
        ({"shapes": {"x": [1, 5]}}, "does not work with these shapes"),
        ({"dims": {"n": 1}}, "no input has a dynamic dimension 'n'"),
    ],
)
def test_shapes_that_cannot_work_are_refused(options, message):
    with pytest.raises(oc.InputError, match=message):
        oc.set_input_shapes(FIXED, **options)


def test_a_size_that_is_built_in_is_pointed_out(caplog):
    model = parse("g (float[1, 4] x) => (float[1, 2, 2] y) { y = Reshape(x, s) }", s=[1, 2, 2])
    with caplog.at_level(logging.INFO):
        oc.set_input_shapes(model, {"x": [-1, 4]})
    assert "has the shape [1, 2, 2] built in" in caplog.text


def test_a_model_passes_the_full_check_once_its_sizes_are_fixed_and_folded():
    body = "e = Constant<value = int64[1] {4}>() y = Slice(x, s, e, a)"
    model = parse(f"g (float[n, 8] x) => (float[?, ?] y) <int64[1] s> {{ {body} }}", s=[0], a=[1])
    fixed = oc.SetInputShapes(onnx.shape_inference.infer_shapes(model), {"x": [3, 8]})
    onnx.checker.check_model(oc.fold_constants(fixed), full_check=True)


def test_a_new_output_takes_no_name_that_another_size_has():
    body = "a = Concat<axis = 0>(x, x) y = ReduceSum(a) c = Greater(z, y) d = Compress(z, c)"
    model = parse(f"g (float[n] x, float[k] z) => (float[1] y) <float[unk__0] a> {{ {body} }}")
    assert oc.modify_outputs(model, ["d"]).graph.output[0].type.tensor_type.shape.dim[0].dim_param != "unk__0"


def test_a_cut_does_not_take_a_stale_batch_for_fixed():
    body = "r = Relu(x) a = Reshape(r, s) y = Neg(a)"
    model = parse(f"g (float[n, 3] x, int64[k] s) => (float[n, 3] y) <float[1, 3] r, float[1, 3] a> {{ {body} }}")
    assert oc.extract_subgraph(model, ["a"], ["y"]).graph.input[0].type.tensor_type.shape.dim[0].dim_param
