"""Models as exporters and people really leave them."""

import onnx
import pytest
from onnx import helper

import onnxchain as oc
from support import HOME_VARIABLE, command, noise, parse, save

STEPS = ["FoldConstants", "Simplify", "InferShapes", "ConvertToFp16", "ConvertOpset: 13", "ModifyOutputs: all"]
BODY = "{ t = Transpose(w) h = MatMul(x, t) y = Relu(h) }"


def unsorted():
    model = parse(f"g (float[n, 64] x) => (float[n, 64] y) {BODY}", 11, w=noise(64, 64))
    model.graph.node.reverse()
    return model


def old():
    return parse(f"g (float[n, 64] x, float[64, 64] w) => (float[n, 64] y) {BODY}", 8, 3, w=noise(64, 64))


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("make", [unsorted, old])
def test_unsorted_nameless_and_old_models_in_a_read_only_folder(tmp_path, monkeypatch, make, step):
    monkeypatch.setenv(HOME_VARIABLE, str(tmp_path))
    folder = tmp_path / "my modèls"
    save(make(), folder / "m 1.onnx", save_as_external_data=True, location="w.bin")
    folder.chmod(0o555)
    result = command("apply", "~/my modèls/m 1.onnx", "~/out/m 2.onnx", step, "CheckModel", "--verify")
    folder.chmod(0o755)
    assert result.exit_code == 0, result.stderr
    assert sorted(path.name for path in folder.iterdir()) == ["m 1.onnx", "w.bin"]
    onnx.checker.check_model(tmp_path / "out" / "m 2.onnx")


def test_a_chain_of_a_hundred_thousand_nodes_in_reverse():
    model = parse("g (float[2] t0) => (float[2] y) { y = Tanh(t100000) }")
    model.graph.node.extend(helper.make_node("Identity", [f"t{i}"], [f"t{i + 1}"]) for i in reversed(range(100_000)))
    assert [list(node.input) for node in oc.simplify(model).graph.node] == [["t0"]]
