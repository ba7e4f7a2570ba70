import onnx
import pytest

from support import ROOT, command, names


def test_the_demo_passes(tmp_path):
    result = command("run", ROOT / "configs" / "demo.yaml", "--set", f"out={tmp_path}")
    assert (result.exit_code, "PASS" in result.stdout) == (0, True)
    assert names(onnx.load(tmp_path / "demo.onnx").graph.output) == ["hidden"]


def test_minilm_is_fetched_folded_and_checked(minilm, tmp_path):
    result = command("run", ROOT / "configs" / "minilm.yaml", "--set", f"out={tmp_path}")
    assert (result.exit_code, "637 → 491" in result.stdout, "[4, 128]" in result.stdout) == (0, True, True)
    onnx.checker.check_model(tmp_path / "minilm.onnx")


def test_the_suite_checks_three_models_and_repeats_from_the_cache(minilm):
    pytest.importorskip("openvino")
    suite = ROOT / "configs" / "suite.yaml"
    assert "12 of 12 checks would run" in command("run", suite, "--plan").stdout
    for wanted in ("PASS  3 pass\n", "PASS  3 pass, 3 from the cache\n"):
        result = command("run", suite, "-k", "folded and openvino")
        assert result.stdout.endswith(wanted), result.stdout + result.stderr
    assert "9 of 12 checks would run" in command("run", suite, "--plan").stdout
