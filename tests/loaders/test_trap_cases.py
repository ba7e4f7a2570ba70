"""The steps on the trap cases in tests/cases, and the judge of those cases."""

import json
import shutil

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onnxchain as oc
from support import CASES, load_script, python, save

judge = load_script(CASES / "judge.py").judge
TRAPS = {path.parent.name: json.loads(path.read_text()) for path in sorted(CASES.glob("*/case.json"))}
STEPS = {
    "fold": [oc.FoldConstants, oc.Simplify],
    "fp16": [oc.ConvertToFp16],
    "extract": [lambda model, inputs, outputs: oc.ExtractSubgraph(model, inputs, outputs)],
    "mark_all": [lambda model: oc.ModifyOutputs(model, oc.MARK_ALL)],
}


def chains_for(name):
    return [step(CASES / name / "model.onnx", **TRAPS[name]["args"]) for step in STEPS[TRAPS[name]["step"]]]


@pytest.fixture
def fault_of(tmp_path):
    """What the judge finds wrong with a model as the result of the named case."""
    return lambda name, model: judge(CASES / name, save(model, tmp_path / "result.onnx"))


def test_every_step_has_cases_and_every_model_is_a_case():
    assert {case["step"] for case in TRAPS.values()} == set(STEPS)
    assert {path.parent.name for path in CASES.glob("*/model.onnx")} == set(TRAPS)


@pytest.mark.parametrize("name", TRAPS)
def test_the_step_avoids_the_trap(name, tmp_path):
    for chain in chains_for(name):
        oc.SaveOnnx(chain, tmp_path / "result.onnx").run()
        assert judge(CASES / name, tmp_path / "result.onnx") is None


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("fold_inside_branches", "must be gone but are kept: ['Transpose', 'Exp']"),
        ("fp16_existing_cast", "large weights are still fp32"),
        ("extract_after_contrib_op", "inputs are"),
        ("mark_omitted_and_nested", "tensors not marked"),
    ],
)
def test_the_judge_rejects_an_unchanged_model(name, fault):
    assert fault in judge(CASES / name, CASES / name / "model.onnx")


@pytest.mark.parametrize(
    ("name", "factor"),
    [
        ("fold_tied_weight", 1.001),
        ("fp16_existing_cast", 1.2),
        ("extract_after_contrib_op", 1.001),
        ("mark_constant_outputs", 1.001),
    ],
)
def test_the_judge_rejects_a_changed_weight(name, factor, fault_of):
    model = chains_for(name)[0]()
    assert fault_of(name, model) is None
    weight = max(model.graph.initializer, key=lambda tensor: np.prod(tensor.dims))
    weight.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weight) * factor, weight.name))
    assert "values differ" in fault_of(name, model)


def test_the_judge_rejects_a_model_that_has_grown(fault_of):
    grown = oc.fold_constants(CASES / "fold_size_blowup" / "model.onnx", size_threshold=None)
    assert "too big" in fault_of("fold_size_blowup", grown)


def test_the_judge_rejects_frozen_random_numbers(fault_of):
    model = onnx.load(CASES / "fold_random_twins" / "model.onnx")
    for node in model.graph.node:
        if node.op_type == "RandomNormalLike":
            node.CopyFrom(helper.make_node("Identity", node.input, node.output))
    assert "no longer random" in fault_of("fold_random_twins", model)


def test_the_judge_rejects_a_file_that_is_no_model(tmp_path):
    (tmp_path / "result.onnx").write_text("no model")
    assert "does not load" in judge(CASES / "fold_tied_weight", tmp_path / "result.onnx")


def test_the_judge_refuses_a_case_with_a_misspelled_expectation(tmp_path):
    case = shutil.copytree(CASES / "fold_tied_weight", tmp_path / "case")
    (case / "case.json").write_text(json.dumps(TRAPS["fold_tied_weight"] | {"expect": {"drop_ops": ["Transpose"]}}))
    with pytest.raises(ValueError, match="drop_ops"):
        judge(case, case / "model.onnx")


@pytest.mark.parametrize(
    ("name", "code", "verdict"), [("fold_tied_weight", 0, "ok"), ("fold_sequences", 1, "must be gone")]
)
def test_the_judge_runs_as_a_command_without_onnxchain(name, code, verdict):
    result = python("-X", "importtime", CASES / "judge.py", CASES / name, CASES / name / "model.onnx")
    assert result.returncode == code
    assert result.stdout.startswith(verdict)
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}
    assert imported & {"onnxchain", "onnxruntime"} == {"onnxruntime"}
