import json

import numpy as np
import onnx
import pytest

import onnxchain as oc
from support import DEMO, ROOT, command, noise, parse, save


def graph(path, body, **options):
    return save(parse(f"g (float[n, 4] x) => (float[n, 4] y) {{ {body} }}", **options), path)


def test_apply_shows_what_each_step_changed(tmp_path):
    result = command(
        "apply", DEMO, tmp_path / "a b.onnx", "FoldConstants: {num_passes: 1}", "ModifyOutputs: {outputs: all}"
    )
    assert (result.exit_code, "21 → 12" in result.stdout) == (0, True)
    assert len(onnx.load(tmp_path / "a b.onnx").graph.output) == 12


@pytest.mark.parametrize(
    ("source", "step", "message"),
    [
        (DEMO.with_name("demo2.onnx"), "FoldConstants", "no such file. Did you mean 'demo.onnx'?"),
        (ROOT / "docs", "FoldConstants", "is a folder with no model"),
        (ROOT / "LICENSE", "FoldConstants", "is not an ONNX model"),
        (DEMO, "foldconstants", "Did you mean 'FoldConstants'?"),
        (DEMO, "FoldConstants: {size_treshold: 1}", "Did you mean 'size_threshold'?"),
        (DEMO, "FoldConstants: {", "not valid YAML"),
        (DEMO, "ModifyOutputs: hiden", "Did you mean 'hidden'?"),
    ],
)
def test_bad_input_gets_one_message_and_exit_code_2(tmp_path, source, step, message):
    result = command("apply", source, tmp_path / "out.onnx", step)
    assert (result.exit_code, result.stdout, result.stderr.count("error:")) == (2, "", 1)
    assert message in result.stderr
    assert "Traceback" not in result.stderr
    assert not list(tmp_path.iterdir())


def test_debug_shows_the_traceback(tmp_path):
    assert "Traceback" in command("--debug", "apply", "absent.onnx", tmp_path / "out.onnx").stderr


@pytest.mark.parametrize(
    ("reference", "candidate", "verdict", "code"),
    [
        ("Relu(x)", "Relu(x)", "pass", 0),
        ("Relu(x)", "Abs(x)", "mismatch", 1),
        ("Relu(x)", "custom.Op(x)", "error", 3),
        ("Sub(x, x)", "Sub(x, x)", "inconclusive", 4),
    ],
)
def test_compare_ends_with_its_verdict_and_reports_it(tmp_path, reference, candidate, verdict, code):
    paths = [
        graph(tmp_path / f"{n}@1.onnx", f"y = {op}", domains=["custom"]) for n, op in enumerate((reference, candidate))
    ]
    result = command("compare", paths[0], f"{paths[1]}@onnxruntime", "--json", tmp_path / "r.json")
    report = json.loads((tmp_path / "r.json").read_text())
    assert (result.exit_code, report["format"], report["verdict"]) == (code, 1, verdict)
    assert report["checks"][0]["verdict"] == verdict
    if verdict != "error":
        assert {"verdict", "rel_l2", "max_abs", "cosine"} <= set(report["checks"][0]["outputs"]["y"])
        assert verdict.upper() in result.stdout


@pytest.mark.parametrize(
    ("options", "shapes"),
    [
        (["--dim", "n=5,6"], {(5, 4), (6, 4)}),
        (["--shape", "x[9,4]", "--range", "x=1,2.5"], {(9, 4)}),
        (["--inputs", "feed.npz", "--tolerance", "{atol: 1e-3}"], {(8, 4)}),
    ],
)
def test_compare_follows_its_input_options(tmp_path, monkeypatch, options, shapes):
    monkeypatch.chdir(tmp_path)
    np.savez("feed.npz", x=noise(8, 4))
    assert command("compare", graph("a.onnx", "y = Neg(x)"), "a.onnx", "--json", "r.json", *options).exit_code == 0
    assert {tuple(feed["x"]) for feed in json.loads((tmp_path / "r.json").read_text())["checks"][0]["feeds"]} == shapes


def test_a_name_cannot_steer_the_terminal(tmp_path):
    path = save(oc.rename_tensors(DEMO, {"hidden": "a\x1b[2J\nPASS"}), tmp_path / "m.onnx")
    assert r"a\x1b[2J\nPASS" in command("compare", path, path).stdout


def test_plan_shows_the_work_and_does_none(tmp_path):
    result = command("run", ROOT / "configs" / "demo.yaml", "--plan", "--set", f"out={tmp_path}")
    assert "FoldConstants" in result.stdout
    assert (result.exit_code, list(tmp_path.iterdir())) == (0, [])
    assert "Did you mean 'out'?" in command("run", ROOT / "configs" / "demo.yaml", "--set", "outt=x").stderr


def test_steps_lists_and_describes():
    assert {"FoldConstants", "Verify", "onnxruntime"} <= set(command("steps").stdout.split())
    assert "size_threshold (default: auto)" in command("steps", "FoldConstants").stdout


def test_inspect_reads_no_weight(tmp_path, monkeypatch):
    path = graph(tmp_path / "m.onnx", "y = Relu(x)", spare=noise(64, 64))
    monkeypatch.delattr("onnxchain.loaders.graph.weights.file_ranges.Span.read")
    result = command("inspect", path, "--json", tmp_path / "r.json")
    found = json.loads((tmp_path / "r.json").read_text())
    assert found["weights"] == [{"name": "spare", "type": "float32", "shape": [64, 64], "bytes": 16384}]
    assert (found["ops"], found["opsets"], found["inputs"][0]["shape"]) == ({"Relu": 1}, {"ai.onnx": 18}, ["n", 4])
    assert "unused weights: 'spare'" in result.stdout


def test_inspect_names_the_problems_of_a_broken_model(tmp_path):
    model = parse("g (float x) => (float y) { a = Add(y, ghost) y = Mul(a, w) }", w=noise(64, 64))
    save(model, tmp_path / "m.onnx", save_as_external_data=True, location="w.bin")
    (tmp_path / "w.bin").unlink()
    output = command("inspect", tmp_path / "m.onnx").stdout
    assert all(problem in output for problem in ("is missing", "'ghost'", "cycle"))
