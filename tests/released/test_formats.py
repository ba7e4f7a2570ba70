"""What users stored with a release still opens, whole."""

import json
import shutil
from pathlib import Path

import onnxchain as oc

FORMAT_1 = Path(__file__).with_name("format1")


def layout(value, path=""):
    """Each place in a JSON value that holds something, with the kind of thing."""
    if isinstance(value, dict):
        return {
            place
            for key, item in value.items()
            for place in layout(item, f"{path}.{'*' if 'histogram' in path else key}")
        }
    if isinstance(value, list):
        return {place for item in value for place in layout(item, f"{path}[]")}
    return set() if value is None else {(path, "number" if type(value) in (int, float) else type(value).__name__)}


def test_the_config_runs_and_its_report_has_all_that_the_stored_one_has(tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "format1")
    fresh = oc.Pipeline.from_yaml(folder / "config.yaml").run().to_dict()
    stored = json.loads((folder / "report.json").read_text())
    assert (fresh["format"], fresh["verdict"]) == (1, "mismatch")
    assert [(c["name"], c["verdict"]) for c in fresh["checks"]] == [(c["name"], c["verdict"]) for c in stored["checks"]]
    kept = {
        place
        for place in layout(stored)
        if ".culprit." not in place[0] or place[0].endswith(("node", "op_type", "tensor"))
    }
    assert kept <= layout(fresh)


def test_the_golden_passes_its_model_and_fails_another(tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "format1")
    assert list(oc.compare_golden(folder / "golden", folder / "model.onnx").outputs) == ["hidden", "attention"]
    assert oc.compare_golden(folder / "golden", folder / "model.onnx")
    assert (
        oc.compare_golden(folder / "golden", oc.ConvertToFp16(folder / "model.onnx"), tolerance="fp32").verdict
        == "mismatch"
    )
