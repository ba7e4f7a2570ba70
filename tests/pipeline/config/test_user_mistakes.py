"""Configs and command lines that would read a stale file, lose one, or mean something else than they seem to."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

from support import command, noise

SAVING = """
    vars: {source: a.onnx}
    models:
      made: {from: "${source}", steps: [FoldConstants, SaveOnnx: out/m.onnx]}
      next: {from: out/m.onnx, steps: [Simplify]}
    checks: [{reference: a.onnx, candidate: [out/m.onnx, next]}]
"""


def test_a_path_that_the_config_saves_stands_for_this_runs_model(project):
    project.write(SAVING)
    assert project.outcomes("--no-cache") == ["pass", "pass"]
    assert project.outcomes("--set", "source=b.onnx") == ["mismatch", "mismatch"]


def test_a_model_saved_over_its_source_is_checked_against_the_old_one(project):
    project.write("""
        models: {m: {from: b.onnx, steps: [SaveOnnx: x.onnx, FoldConstants, SaveOnnx: x.onnx, SaveOnnx: b.onnx]}}
        checks: [{reference: b.onnx, candidate: m}]
    """)
    assert project.outcomes() == ["pass"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("models: {early: b.onnx, m: {from: a.onnx, steps: [SaveOnnx: b.onnx]}}", "read before this config saves it"),
        (
            "models: {m: {from: a.onnx, steps: [SaveOnnx: a.onnx]}}\nchecks: [{reference: b.onnx, candidate: a.onnx}]",
            "as it is before this config saves over it",
        ),
        (
            "models: {m: {from: a.onnx, steps: [SaveOnnx: x]}, n: {from: b.onnx, steps: [SaveOnnx: ./x]}}",
            "another model is saved as",
        ),
        (
            "matrix: {m: [a, a2]}\nmodels: {m: {from: '${m}.onnx', steps: [SaveOnnx: '${m}2.onnx']}}",
            "a2.onnx, which another reads",
        ),
        (
            "models: {m: {from: a.onnx, steps: [SaveOnnx: b.onnx]}}\nchecks: [{reference: b.onnx, candidate: m}]",
            "is what the candidate saves",
        ),
        ("models: {m: {from: a.onnx, steps: [ConvertToFp16: false]}}", "leave it out of the list"),
        ("models: {m: {from: a.onnx, steps: [FoldConstants: false]}}", "leave it out of the list"),
        ("models: {m: {from: a.onnx, steps: [QuantizeDynamic: {op_types: matmul}]}}", "Did you mean 'MatMul'?"),
        ("checks: [{reference: a.onnx, candidate: b.onnx, tolerance: {atol:1e-3}}]", "Put a space after the colon"),
        ("inputs: {ranges: {x: [1]}}", "It should be a list of another length."),
    ],
)
def test_a_slip_in_a_config_is_refused_and_changes_no_file(project, text, cause):
    project.write(text)
    before = {path: path.read_bytes() for path in project.folder.iterdir()}
    result = command("run", "p.yaml")
    assert (result.exit_code, cause in result.stderr) == (2, True), result.stderr
    assert {path: path.read_bytes() for path in project.folder.iterdir()} == before


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("run --json p.yaml p.yaml", "is named like an input"),
        ("compare a.onnx b.onnx --html b.onnx", "is named like an input"),
        ("run a.onnx", "is a model, not a config"),
        ("run p.yaml -k (a", "cannot read -k"),
        ("apply a.onnx Simplify", "is a step, where the file to write should be"),
        ("apply a.onnx x.onnx@reference --verify", "OUT takes no runner"),
        ("apply a.onnx weights.bin", "holds the weights of"),
    ],
)
def test_a_slip_on_the_command_line_is_refused_and_changes_no_file(project, line, cause):
    project.write("checks: [{reference: a.onnx, candidate: a.onnx}]")
    project.model("c.onnx", save_as_external_data=True, location="weights.bin")
    before = {path: path.read_bytes() for path in project.folder.iterdir()}
    result = command(*line.split())
    assert (result.exit_code, cause in result.stderr) == (2, True), result.stderr
    assert {path: path.read_bytes() for path in project.folder.iterdir()} == before


def test_an_apply_that_fails_leaves_no_earlier_pass_as_its_report(project):
    assert command("apply", "a.onnx", "x.onnx", "--seed", "0", "--json", "r.json").exit_code == 0
    assert "Verify" in (project.folder / "r.json").read_text()
    assert command("apply", "a.onnx", "x.onnx", "Verify: b.onnx", "--json", "r.json").exit_code == 1
    assert json.loads((project.folder / "r.json").read_text())["verdict"] == "mismatch"


def test_a_mismatch_in_verify_stays_one_when_a_check_needs_the_model(project):
    project.write("""
        models: {m: {from: a.onnx, steps: [Verify: b.onnx]}}
        checks: [{reference: a.onnx, candidate: m}]
    """)
    report = project.run("--junit", "r.xml")
    assert (report["verdict"], report["result"].exit_code) == ("mismatch", 1)
    assert "differs from its reference" in (project.folder / "r.xml").read_text().partition("<failure")[2]


def test_of_several_configs_only_the_first_records_a_golden(project):
    project.write("checks: [{golden: g, candidate: a.onnx}]")
    project.write("checks: [{golden: g/golden.json, candidate: b.onnx}]", "q.yaml")
    assert project.outcomes("q.yaml", "--update-goldens") == ["pass", "mismatch"]


@pytest.mark.parametrize(
    ("expression", "count"),
    [("not (b.onnx or @reference)", 1), ("(b.onnx or a.onnx) and @reference", 2), ("not not b.onnx", 2)],
)
def test_parentheses_group_a_selection(project, expression, count):
    project.write("checks: [{reference: a.onnx, candidate: [a.onnx, b.onnx, a.onnx@reference, b.onnx@reference]}]")
    assert len(project.outcomes("-k", expression, "--no-locate")) == count


def test_the_name_of_the_configs_folder_is_no_pattern(project):
    (project.folder / "run[1]").mkdir()
    np.savez(project.folder / "run[1]" / "feed.npz", x=noise(2, 64))
    text = "inputs: {files: [f*.npz]}\nchecks: [{reference: ../a.onnx, candidate: ../a.onnx}]"
    assert command("run", project.write(text, "run[1]/p.yaml")).exit_code == 0


def test_a_damaged_model_in_one_config_does_not_stop_the_others(project):
    (project.folder / "empty.onnx").touch()
    project.write("checks: [{reference: a.onnx, candidate: empty.onnx}]")
    project.write("checks: [{reference: a.onnx, candidate: b.onnx}]", "q.yaml")
    report = project.run("q.yaml")
    assert ([check["verdict"] for check in report["checks"]], report["result"].exit_code) == (["error", "mismatch"], 2)


def test_each_script_imports_the_modules_beside_itself(project):
    for folder, op in (("p", "Relu"), ("q", "Abs")):
        (project.folder / folder).mkdir()
        project.write(f"OP = {op!r}; open('imports.txt', 'a').write(OP)", f"{folder}/helper.py")
        project.write("def edit(model):\n import helper\n model.graph.node[-1].op_type = helper.OP", f"{folder}/s.py")
    project.write("""
        matrix: {round: [1, 2], folder: [p, q]}
        models: {m: {from: a.onnx, steps: [InvokeFromScript: {path: "${folder}/s.py", name: edit}]}}
        checks: [{reference: a.onnx, candidate: m}]
    """)
    assert project.outcomes("--no-cache") == ["pass", "mismatch"] * 2
    assert (project.folder / "imports.txt").read_text() == "ReluAbs"


def test_a_script_that_exits_is_an_error(project):
    project.write("import sys\ndef edit(graph): sys.exit()", "s.py")
    result = command("apply", "a.onnx", "x.onnx", "EditGraph: {func: edit, script: s.py}")
    assert (result.exit_code, "called sys.exit" in result.stderr) == (3, True)


def test_a_closed_pipe_is_not_a_mismatch(project):
    reading, writing = os.pipe()
    os.close(reading)
    assert subprocess.run([sys.executable, "-m", "onnxchain", "inspect", "a.onnx"], stdout=writing).returncode == 141
    os.close(writing)
