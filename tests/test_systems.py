"""What Windows and macOS do differently. These tests run on every system."""

import os
import shutil

import numpy as np
import onnx
import pytest

import onnxchain as oc
from onnxchain import _system
from support import ROOT, infer, noise, parse, python, save

MODEL = parse("g (float[64] x) => (float[64] y) { i = Identity(x) y = MatMul(i, w) }", w=noise(64, 64))


def assert_is_the_model(path):
    np.testing.assert_array_equal(infer(onnx.load(path), x=noise(64))["y"], infer(MODEL, x=noise(64))["y"])


@pytest.mark.parametrize("options", [{}, {"save_as_external_data": True, "location": "m.onnx.data"}])
def test_a_verified_model_replaces_its_source(tmp_path, options):
    path = save(MODEL, tmp_path / "m.onnx", **options)
    result = python("-m", "onnxchain", "apply", path, path, "Simplify", "--verify")
    assert result.returncode == 0, result.stderr
    assert [node.op_type for node in onnx.load(path).graph.node] == ["MatMul"]
    assert_is_the_model(path)
    assert len(list(tmp_path.iterdir())) == 1 + bool(options)


def test_weights_survive_reads_and_writes_that_stop_short(tmp_path, monkeypatch):
    monkeypatch.setattr(_system, "MAX_IO_BYTES", 1000)
    model = parse(
        "g (float[64] x) => (float[64] y) { t = Transpose(w) u = Transpose(t) y = MatMul(x, u) }", w=noise(64, 64)
    )
    oc.SaveOnnx(oc.FoldConstants(save(model, tmp_path / "a.onnx")), tmp_path / "b.onnx").run()
    assert_is_the_model(tmp_path / "b.onnx")


def test_a_location_with_backslashes_is_found(tmp_path):
    (tmp_path / "data").mkdir()
    path = save(MODEL, tmp_path / "m.onnx", save_as_external_data=True, location="data/w.bin")
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = "data\\w.bin"
    path.write_bytes(model.SerializeToString())
    assert oc.compare(MODEL, path)


def test_a_clone_whose_links_are_plain_files_imports(tmp_path):
    for name in "onnxchain", "loaders", "runners", "comparators", "pipeline":
        skipped = shutil.ignore_patterns("__pycache__", "loaders", "runners", "comparators", "pipeline")
        shutil.copytree(ROOT / name, tmp_path / name, ignore=skipped)
        if name != "onnxchain":
            (tmp_path / "onnxchain" / name).write_text(f"../{name}")
    result = python("-c", "import inspect, onnxchain; print(inspect.getfile(onnxchain.compare))", cwd=tmp_path)
    assert os.path.samefile(result.stdout.strip(), tmp_path / "comparators" / "compare.py"), result.stderr


def test_any_name_is_printed_into_a_pipe(tmp_path):
    path = tmp_path / "m.onnx"
    oc.SaveOnnx(oc.RenameTensors(MODEL, {"y": "出力"}), path).run()
    result = python("-m", "onnxchain", "inspect", path, encoding="utf-8")
    assert (result.returncode, "出力" in result.stdout) == (0, True), result.stderr
