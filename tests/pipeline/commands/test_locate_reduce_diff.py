import json

import onnx
import pytest

from support import DEMO, command


@pytest.fixture
def broken(tmp_path):
    model = onnx.load(DEMO)
    next(node for node in model.graph.node if node.op_type == "Softmax").attribute.add(name="axis", i=1, type=2)
    onnx.save(model, tmp_path / "broken.onnx")
    return tmp_path / "broken.onnx"


def test_locate_prints_and_reports_the_culprit(broken, tmp_path):
    result = command("locate", DEMO, f"{broken}@reference", "--max-memory", "0.5MiB", "--json", tmp_path / "r.json")
    assert result.exit_code == 1
    assert "culprit: Softmax node 'attention/Softmax'" in result.stdout
    assert "the attribute 'axis' of Softmax node 'attention/Softmax' is 1, was -1" in result.stdout
    culprit = json.loads((tmp_path / "r.json").read_text())["checks"][0]["culprit"]
    assert (culprit["node"], culprit["op_type"], culprit["tensor"]) == ("attention/Softmax", "Softmax", "attention")


def test_locate_passes_equal_sides():
    assert command("locate", DEMO, DEMO).exit_code == 0


def test_locate_points_to_reduce_for_a_model_that_does_not_load(broken):
    model = onnx.load(broken)
    model.graph.node[0].op_type = "Unheard"
    onnx.save(model, broken)
    result = command("locate", DEMO, broken)
    assert result.exit_code == 3
    assert "onnxchain reduce" in result.stderr
    assert "to 1: Unheard" in command("reduce", broken, "-o", broken.parent / "small").stdout


def test_reduce_writes_a_config_that_fails_from_anywhere(broken, tmp_path):
    result = command("reduce", DEMO, broken, "-o", tmp_path / "small", "--json", tmp_path / "r.json")
    assert result.exit_code == 0
    assert json.loads((tmp_path / "r.json").read_text())["op_types"] == ["Softmax"]
    assert command("run", (tmp_path / "small").rename(tmp_path / "moved") / "config.yaml").exit_code == 1


def test_diff_ends_with_one_only_for_a_difference(broken, tmp_path):
    assert command("diff", DEMO, DEMO).exit_code == 0
    result = command("diff", DEMO, broken, "--json", tmp_path / "r.json")
    assert result.exit_code == 1
    assert "~ the attribute 'axis'" in result.stdout
    assert [change["kind"] for change in json.loads((tmp_path / "r.json").read_text())["changes"]] == ["attribute"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("locate", DEMO, "absent.onnx"), "absent.onnx"),
        (("locate", DEMO, DEMO, "--max-memory", "lots"), "500MB or 2GB"),
        (("diff", DEMO, "absent.onnx"), "absent.onnx"),
        (("diff", DEMO, __file__), "test_locate_reduce_diff.py"),
        (("reduce", DEMO, DEMO, "-o", DEMO), "is a file"),
    ],
)
def test_bad_input_is_named(arguments, cause):
    result = command(*arguments)
    assert result.exit_code == 2
    assert cause in result.stderr
