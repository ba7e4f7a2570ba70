import pytest

import onnxchain as oc
from support import python


@pytest.fixture(autouse=True)
def default_options(monkeypatch):
    monkeypatch.delenv("PYTEST_ADDOPTS", raising=False)


def test_each_check_is_a_test_and_shared_models_are_made_once(project):
    project.write("def count(graph): open('runs.txt', 'a').write('x')", "s.py")
    project.write(
        """
        models: {m: {from: a.onnx, steps: [EditGraph: {func: count, script: s.py}]}}
        checks:
          - {reference: a.onnx, candidate: [m, m@reference, b.onnx]}
          - {golden: g, candidate: m}
        """,
        "models.onnxchain.yaml",
    )
    project.write("models: {m: absent.onnx}", "other.yaml")
    project.write("modls: {}", "bad.onnxchain.yaml")
    options = "-v", "--continue-on-collection-errors", "--onnxchain-update-goldens"
    output = python("-m", "pytest", *options).stdout
    assert "1 failed, 3 passed, 1 error" in output, output
    assert "models.onnxchain.yaml::m@reference against a.onnx@onnxruntime PASSED" in output
    assert all(part in output for part in ("rel. L2", "culprit: MatMul", "bad.onnxchain.yaml:1: unknown key 'modls'"))
    assert (project.folder / "runs.txt").read_text() == "x"


def test_another_project_pays_for_no_import(project):
    project.write(
        """
        import sys
        def test_light():
            assert len([name for name in sys.modules if name.startswith("onnxchain")]) == 5
            assert not {"numpy", "onnx", "yaml", "click"} & set(sys.modules)
        """,
        "test_other.py",
    )
    result = python("-m", "pytest", "-p", "onnxchain.pipeline.pytest_plugin", "--disable-plugin-autoload")
    assert result.returncode == 0, result.stdout


def test_the_assertion_fails_with_the_table_and_the_culprit(project):
    assert oc.assert_models_agree("a.onnx", oc.FoldConstants("a.onnx"), candidate_runner="reference")
    wrong = oc.Rewrite(oc.FoldConstants("a.onnx"), [oc.Rule("y = Relu(x)", "y = Abs(x)")])
    with pytest.raises(AssertionError, match=r"(?s)^mismatch: .*worst row.*culprit: Abs.*broke it: Rewrite"):
        oc.assert_models_agree("a.onnx", wrong)


def test_the_assertion_fails_on_a_check_that_shows_nothing(project):
    still = project.model("still.onnx", text="g (float[2] x) => (float[2] y) { y = Sub(x, x) }")
    with pytest.raises(AssertionError, match="inconclusive"):
        oc.assert_models_agree(still, still)


def test_a_model_that_no_check_needs_is_a_test_too(project):
    project.write(
        """
        models: {wrong: {from: b.onnx, steps: [Verify: {reference: a.onnx}]}}
        checks: [{reference: a.onnx, candidate: a.onnx@reference}]
        """,
        "models.onnxchain.yaml",
    )
    output = python("-m", "pytest").stdout
    assert "1 failed, 1 passed" in output, output
    assert "the model differs from its reference" in output
