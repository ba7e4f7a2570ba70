"""onnxruntime-web in Node. `make test-web` installs it."""

import numpy as np
import pytest
from onnx import numpy_helper

import onnxchain as oc
import small_models
from onnxchain.runners.web import node
from support import DEMO, assert_same_value, command, infer, noise, parse, save

web = pytest.mark.web


def test_a_missing_node_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    result = command("compare", DEMO, f"{DEMO}@web")
    assert (result.exit_code, "needs Node" in result.stderr) == (3, True)


@web
def test_a_missing_package_is_named(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NODE_PATH", "")
    for arguments in ("compare", DEMO, f"{DEMO}@web"), ("inspect", DEMO, "--target", "web"):
        result = command(*arguments)
        assert (result.exit_code, "npm install onnxruntime-web" in result.stderr) == (3, True), result.output


@web
@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("float", noise(3, 2).T),
        ("float", noise(0, 2)),
        ("float16", noise(2, 2).astype(np.float16)),
        ("int64", np.int64([[2**60, -1]])),
        ("bool", np.array([[True, False]])),
        ("string", np.array([["é\n", '"']], object)),
    ],
)
def test_values_cross_unchanged(kind, value):
    model = parse(f"g ({kind}[A, B] x) => ({kind}[A, B] y, int64 n) {{ y = Identity(x) n = Size(x) }}")
    with oc.WebBackend().runner(oc.Graph.from_onnx(model), []) as runner:
        for name, got in runner.infer({"x": value}).items():
            assert_same_value(got, infer(model, x=value)[name])


@web
@pytest.mark.parametrize("name", ["encoder", "cnn", "llama"])
def test_each_form_agrees(name, tmp_path):
    model, feeds = getattr(small_models, name)(), small_models.feeds(name, 4)
    path = save(model, tmp_path / "m.onnx", save_as_external_data=True)
    quantized = oc.QuantizeStatic(path, feeds, target="web") if name == "cnn" else oc.QuantizeWeights(path, bits=8)
    for candidate in path, oc.Fuse(path, "web"), oc.ConvertToFp16(path), quantized:
        result = oc.compare(path, candidate, inputs=feeds, candidate_runner="web")
        assert result, result.reason


@web
def test_a_fault_is_located_in_an_isolated_runner():
    right, wrong = (parse(f"g (float[N] x) => (float[N] y) {{ a = {op}(x) y = Exp(a) }}") for op in ("Neg", "Abs"))
    assert oc.locate(right, wrong, candidate_runner={"type": "web", "timeout": 60}).culprit.op_type == "Abs"


@web
def test_inspect_lists_what_it_lacks(tmp_path):
    model = parse("g (float[2] x) => (float[2] y) { a = mine.Odd(x) y = Neg(x) z = mine.Odd(x) }", domains=["mine"])
    model.graph.output.add(name="a", type=model.graph.output[0].type)
    result = command("inspect", save(model, tmp_path / "m.onnx"), "--target", "web")
    assert (result.exit_code, "2 mine::Odd" in result.stdout, "Neg:" in result.stdout) == (3, True, False)


@web
def test_a_failure_and_a_crash_cost_one_runner():
    model = parse("g (float[N] x) => (float[2] y) { y = Reshape(x, to) }", to=[2])
    with oc.WebBackend().runner(oc.Graph.from_onnx(model), []) as runner:
        with pytest.raises(oc.BackendError, match="cannot be reshaped"):
            runner.infer({"x": noise(3)})
        runner._node._child.kill()
        with pytest.raises(oc.BackendError, match="Node crashed"):
            runner.infer({"x": noise(2)})
    assert not node._idle
    assert oc.compare(DEMO, DEMO, candidate_runner="web")


@web
def test_weights_in_a_branch_load_from_external_data(tmp_path):
    branch = "{0} () => (float[64, 64] {0}_y) {{ {0}_y = MatMul(x, w) }}"
    graph = f"y = If(c) <then_branch = {branch.format('a')}, else_branch = {branch.format('b')}>"
    model = parse(f"g (float[64, 64] x, bool c) => (float[64, 64] y) {{ {graph} }}")
    for seed, attribute in enumerate(model.graph.node[0].attribute):
        attribute.g.initializer.append(numpy_helper.from_array(noise(64, 64, seed=seed), "w"))
    path = save(model, tmp_path / "m.onnx")
    assert oc.compare(path, path, candidate_runner="web")
