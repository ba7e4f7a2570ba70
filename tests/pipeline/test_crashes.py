"""A backend's signal ends a command with a message, exit code 3 and its reports."""

import json
import platform

import pytest

from support import command, parse, python, save

pytestmark = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="only x86 traps this division")
# The lowest integer divided by -1 raises SIGFPE.
CRASHING = parse(
    "g (int64[4] x) => (int64[4] y) { z = Mul(x, zero) l = Add(z, lowest) m = Sub(z, one) y = Div(l, m) }",
    zero=[0],
    one=[1],
    lowest=[-(2**63)],
)


def test_compare_reports_the_crash(project):
    save(CRASHING, "c.onnx")
    result = python("-m", "onnxchain", "compare", "c.onnx", "c.onnx", "--junit", "r.xml")
    assert result.returncode == 3
    assert "crashed" in result.stdout + result.stderr
    assert "<error" in (project.folder / "r.xml").read_text()


def test_the_other_checks_go_on(project):
    save(CRASHING, "c.onnx")
    pairs = ("a", "b"), ("c", "c"), ("a", "a")
    project.write(json.dumps({"checks": [{"reference": f"{a}.onnx", "candidate": f"{b}.onnx"} for a, b in pairs]}))
    assert python("-m", "onnxchain", "run", "p.yaml", "--json", "r.json").returncode == 3
    checks = json.loads((project.folder / "r.json").read_text())["checks"]
    assert [check["verdict"] for check in checks] == ["mismatch", "error", "pass"]


def test_apply_saves_nothing_after_a_crash(project):
    save(CRASHING, "c.onnx")
    result = python("-m", "onnxchain", "apply", "c.onnx", "out.onnx", "InferShapes", "--verify")
    assert (result.returncode, "crashed" in result.stderr) == (3, True)
    assert not (project.folder / "out.onnx").exists()


def test_a_command_that_stops_early_leaves_no_stale_pass(project):
    assert command("compare", "a.onnx", "a.onnx", "--json", "r.json", "--junit", "r.xml").exit_code == 0
    assert command("compare", "a.onnx", "missing.onnx", "--json", "r.json", "--junit", "r.xml").exit_code == 2
    assert json.loads((project.folder / "r.json").read_text())["verdict"] == "error"
    assert "missing.onnx" in (project.folder / "r.xml").read_text()
