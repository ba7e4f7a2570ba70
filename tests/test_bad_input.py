"""Each fault gets one message and exit code 2 from each command, in a process that has little memory."""

import json
import shutil

import numpy as np
import onnx
import pytest

from support import DEMO, noise, parse, python, save

# One process runs them all, to spare each its start-up.
DRIVER = """
import json, sys
from click.testing import CliRunner
from onnxchain.pipeline.cli import cli
if sys.platform == "linux":
    import resource
    resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))
results = {name: CliRunner().invoke(cli, words) for name, words in json.load(sys.stdin).items()}
json.dump({name: [result.exit_code, result.stderr] for name, result in results.items()}, sys.stdout)
"""
MODELS = {
    "empty": "is empty",
    "cut": "cut off",
    "lfs": "Git LFS",
    "html": "HTML",
    "checkpoint": "PyTorch checkpoint",
    "zeros": "not an ONNX model",
    "folder": "is a folder",
    "missing_data": "is missing",
    "short_data": "too short",
    "escaping_data": "leads out of",
    "cycle": "cycle",
    "undefined": "'ghost'",
    "misfit": "holds 16,384 bytes",
    "giant_misfit": "takes 4,000,000,000,000",
}
CASES = {
    f"{words[0]} {name}": ([word.replace("MODEL", f"{name}.onnx") for word in words], message)
    for name, message in MODELS.items()
    for words in (
        ["apply", "MODEL", "out.onnx", "Simplify"],
        ["compare", "good.onnx", "MODEL"],
        ["locate", "MODEL", "good.onnx"],
    )
}
CASES |= {
    name: (["compare", "good.onnx", "good.onnx", *options], message)
    for name, options, message in [
        ("giant shape", ["--shape", "input_ids[80000,80000]"], "GB"),
        ("feed name", ["--inputs", "name.npz"], "Did you mean 'input_ids'"),
        ("feed type", ["--inputs", "type.npz"], "must be int64"),
        ("feed shape", ["--inputs", "shape.npz"], "must have the shape"),
        ("feed pickle", ["--inputs", "pickle.npz"], "pickled"),
        ("feed format", ["--inputs", "good.onnx"], "not an .npz file"),
    ]
}


def write_models(folder):
    shutil.copy(DEMO, folder / "good.onnx")
    (folder / "folder.onnx").mkdir()
    contents = {
        "empty": b"",
        "cut": DEMO.read_bytes()[:4000],
        "lfs": b"version https://git-lfs.github.com/spec/v1\n",
        "html": b"<!doctype html>",
        "checkpoint": b"PK\x03\x04" + bytes(60),
    }
    for name, content in contents.items():
        (folder / f"{name}.onnx").write_bytes(content)
    with open(folder / "zeros.onnx", "wb") as file:  # as a download leaves it that has only reserved its room
        file.truncate(1 << 31)
    for name, body in {"cycle": "a = Neg(y) y = Add(a, x)", "undefined": "y = Add(x, ghost)"}.items():
        save(parse(f"g (float x) => (float y) {{ {body} }}"), folder / f"{name}.onnx")
    model = parse("g (float[64] x) => (float[64] y) { y = MatMul(x, w) }", w=noise(64, 64))
    for name in ("missing_data", "short_data", "escaping_data"):
        save(model, folder / f"{name}.onnx", save_as_external_data=True, location=name)
    (folder / "missing_data").unlink()
    (folder / "short_data").write_bytes(bytes(100))
    escaping = onnx.load(folder / "escaping_data.onnx", load_external_data=False)
    escaping.graph.initializer[0].external_data[0].value = "../escaping_data"
    (folder / "escaping_data.onnx").write_bytes(escaping.SerializeToString())
    for name, shape in {"misfit": [64, 65], "giant_misfit": [10**6, 10**6]}.items():
        model.graph.initializer[0].dims[:] = shape
        save(model, folder / f"{name}.onnx")


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    folder, ids = tmp_path_factory.mktemp("bad"), np.ones((1, 4), np.int64)
    write_models(folder)
    feeds = {"type": ids * 1.0, "shape": ids[0], "pickle": np.array([{}])}
    for name, value in feeds.items():
        np.savez(folder / f"{name}.npz", input_ids=value, attention_mask=ids)
    np.savez(folder / "name.npz", input_id=ids, attention_mask=ids)
    result = python("-c", DRIVER, input=json.dumps({name: words for name, (words, _) in CASES.items()}), cwd=folder)
    assert not (folder / "out.onnx").exists()
    return json.loads(result.stdout)


@pytest.mark.parametrize("name", CASES)
def test_one_message_and_exit_code_2(outcomes, name):
    code, errors = outcomes[name]
    (line,) = (line for line in errors.splitlines() if not line.startswith("["))
    assert (code, CASES[name][1] in line) == (2, True), line
