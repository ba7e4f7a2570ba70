import numpy as np
import onnx
import pytest

import onnxchain as oc
from support import command, infer, names, noise, ops, parse, save

W, V, X = noise(64, 64), noise(64, 64, seed=1), noise(2, 64)
FIRST = parse("g (float[n, 64] x) => (float[n, 64] y) { h = MatMul(x, w) y = ReduceMax<axes = [0]>(h) }", 13, w=W)
SECOND = parse("g (float[n, 64] x) => (float[n, 64] y) { h = MatMul(x, w) y = Mish(h) }", 18, w=V)


def test_two_models_with_the_same_names_and_other_opsets_become_one(tmp_path):
    joined = oc.compose(save(FIRST, tmp_path / "a.onnx"), save(SECOND, tmp_path / "b.onnx", save_as_external_data=True))
    onnx.checker.check_model(joined, full_check=True)
    assert (names(joined.graph.input), names(joined.graph.output), len(ops(joined))) == (["x"], ["y"], 4)
    np.testing.assert_allclose(infer(joined, x=X)["y"], infer(SECOND, x=infer(FIRST, x=X)["y"])["y"], rtol=1e-5)


def test_an_input_of_both_is_shared_unless_there_is_a_prefix():
    second = parse("g (float[n, 64] a, float[n, 64] x) => (float[n, 64] z) { z = Add(a, x) }")
    assert names(oc.compose(FIRST, second, {"y": "a"}).graph.input) == ["x"]
    assert names(oc.compose(FIRST, second, {"y": "a"}, "post/").graph.input) == ["x", "post/x"]
    with pytest.raises(oc.InputError, match="give connect"):
        oc.compose(FIRST, second)


@pytest.mark.parametrize("kind", ["int64[n, 64]", "float[n, 32]"])
def test_ends_that_do_not_fit_are_refused(kind):
    with pytest.raises(oc.InputError, match="cannot feed 'y'"):
        oc.compose(FIRST, parse(f"g ({kind} a) => ({kind} z) {{ z = Neg(a) }}"))


def test_a_config_composes_two_of_its_models(tmp_path):
    save(FIRST, tmp_path / "a.onnx"), save(SECOND, tmp_path / "b.onnx")
    steps = "[{Compose: {other: second}}, {SaveOnnx: out.onnx}]"
    (tmp_path / "p.yaml").write_text(f"models: {{second: b.onnx, both: {{from: a.onnx, steps: {steps}}}}}")
    assert command("run", tmp_path / "p.yaml").exit_code == 0
    assert "Mish" in ops(onnx.load(tmp_path / "out.onnx"))


def unary(op, x="float[N, 4] x", y="float[N, 4] y"):
    return parse(f"g ({x}) => ({y}) {{ {y.split()[-1]} = {op}({x.split()[-1]}) }}")


def sizes(info):
    return [dim.dim_param or dim.dim_value for dim in info.type.tensor_type.shape.dim]


def test_an_empty_connect_puts_models_side_by_side():
    both = oc.verify(oc.Compose(unary("Relu"), unary("Neg", y="float[N, 4] z"), connect={}))
    assert (names(both.graph.input), names(both.graph.output)) == (["x"], ["y", "z"])


def test_one_output_feeds_several_inputs():
    second = parse("g (float[N, 4] a, float[N, 4] b) => (float[N, 4] z) { z = Mul(a, b) }")
    both = oc.verify(oc.Compose(unary("Neg"), second, {"y": ["a", "b"]}, "post/"))
    np.testing.assert_allclose(infer(both, x=noise(2, 4))["post/z"], noise(2, 4) ** 2)


def test_a_fixed_size_of_the_second_model_stays_fixed():
    second = unary("Neg", "float[1, 4] y", "float[1, 4] z")
    assert sizes(oc.compose(unary("Relu"), second).graph.input[0]) == [1, 4]
    doubled = oc.compose(
        parse("g (float[N, 4] x) => (float[?, 4] y) { y = Concat<axis = 0>(x, x) }"),
        unary("Neg", "float[2, 4] y", "float[2, 4] z"),
    )
    assert infer(doubled, x=noise(1, 4))["z"].shape == (2, 4)
    with pytest.raises(Exception, match="Expand"):
        infer(doubled, x=noise(2, 4))


def test_dimensions_of_one_name_are_one_only_where_they_are_joined():
    pool = unary("MaxPool<kernel_shape = [2], strides = [2]>", "float[N, 3, H] image", "float[N, 3, h] x")
    second = parse("g (float[B, 3, H] x, float[N] w) => (float[B, 3, H] y, float[N] v) { y = Relu(x) v = Neg(w) }")
    assert [sizes(info) for info in oc.compose(pool, second).graph.output] == [["N", 3, "h"], ["N_2"]]


def test_a_source_and_a_target_text_stay_apart():
    encoder = parse("g (int64[B, source] ids) => (float[B, source, 8] h) { h = Gather(w, ids) }", w=noise(50, 8))
    decoder = parse(
        """g (int64[B, target] ids, float[B, source, 8] h) => (float[B, target, source] y)
        { e = Gather(w, ids) t = Transpose<perm = [0, 2, 1]>(h) y = MatMul(e, t) }""",
        w=noise(50, 8, seed=1),
    )
    assert names(oc.verify(oc.Compose(encoder, decoder)).graph.input) == ["ids", "ids_2"]


@pytest.mark.parametrize("place", range(3))
def test_verify_judges_the_whole_by_the_two_originals(place):
    def broken(model, here):
        return oc.Rewrite(model, [oc.Rule("y = Tanh(x)", "y = Sin(x)")]) if here == place else oc.Simplify(model)

    second = oc.RenameTensors(broken(unary("Tanh"), 1), {"y": "z"})
    assert oc.verify(oc.Compose(unary("Tanh"), oc.RenameTensors(unary("Tanh"), {"y": "z"})))
    with pytest.raises(oc.MismatchError):
        oc.verify(broken(oc.Compose(broken(unary("Tanh"), 0), second), 2))


def test_apply_verifies_an_encoder_with_its_pooling(tmp_path):
    encoder = parse("g (float[B, length] x, float[B, length] mask) => (float[B, length] h) { h = Mul(x, mask) }")
    pooling = parse("g (float[N, S] h, float[N, S] mask) => (float[N, S] y) { y = Add(h, mask) }")
    steps = f"Compose: {{other: '{save(pooling, tmp_path / 'b.onnx')}'}}", "RenameTensors: {names: {y: z}}"
    result = command("apply", save(encoder, tmp_path / "a.onnx"), tmp_path / "c.onnx", *steps, "--verify")
    assert (result.exit_code, names(onnx.load(tmp_path / "c.onnx").graph.input)) == (0, ["x", "mask"])
