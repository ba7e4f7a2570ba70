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
