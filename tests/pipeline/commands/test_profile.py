import json

import numpy as np
import pytest

from onnxchain import QuantizeStatic, SaveOnnx
from onnxchain.comparators.profiling.findings import find_reasons
from onnxchain.comparators.profiling.results import NodeTime
from support import DEMO, command, noise, parse, save

CNN = """g (float[n, 8, 32, 32] x) => (float[n, 10] y) {
    [first] a = Conv <pads = [1, 1, 1, 1]> (x, w)  r = Relu(a)  p = GlobalAveragePool(r)  f = Flatten(p)
    [last] y = MatMul(f, v)
}"""


def profiled(tmp_path, *arguments):
    result = command("profile", *arguments, "--json", tmp_path / "p.json")
    assert result.exit_code == 0, result.stderr
    return json.loads((tmp_path / "p.json").read_text()) | {"text": result.stdout}


@pytest.fixture(autouse=True)
def few_runs(monkeypatch):
    monkeypatch.setattr("onnxchain.comparators.profiling.profile._MAX_RUNS", 4)


@pytest.fixture
def cnn(tmp_path):
    return save(parse(CNN, w=noise(16, 8, 3, 3), v=noise(16, 10)), tmp_path / "cnn.onnx")


@pytest.mark.parametrize("runner", ["onnxruntime", "openvino"])
def test_counts_and_puts_fused_kernels_down_to_nodes(cnn, tmp_path, runner):
    pytest.importorskip(runner)
    found = profiled(tmp_path, f"{cnn}@{runner}", "--dim", "n=3")
    convolution = 3 * 16 * 32 * 32 * 8 * 9
    assert found["multiply_adds"] == convolution + 3 * 16 * 10
    assert found["weight_bytes"] == 4 * (16 * 8 * 9 + 160)
    assert found["peak_activation_bytes"] == 2 * 4 * 3 * 16 * 32 * 32
    (first,) = (node for node in found["nodes"] if node["multiply_adds"] == convolution)
    assert (first["node"], first["weight_bytes"], first["seconds"] > 0) == ("first", 4 * 16 * 8 * 9, True)


def test_counts_the_branch_that_ran_and_sizes_that_depend_on_data(tmp_path):
    model = parse(
        """g (float[6, 4] x, bool[6] keep, bool on) => (float[m, 5] y) {
            kept = Compress <axis = 0> (x, keep)
            y = If(on) <then_branch = t () => (float[m, 5] a) { a = Einsum <equation = "...j,jk->...k"> (kept, w) },
                        else_branch = e () => (float[m, 5] b) { s = MatMul(kept, u)  b = MatMul(s, w) }>
        }""",
        w=noise(4, 5),
        u=noise(4, 4),
    )
    np.savez(tmp_path / "f.npz", x=noise(6, 4), keep=np.arange(6) < 2, on=True)
    assert profiled(tmp_path, save(model, tmp_path / "m.onnx"), "--inputs", tmp_path / "f.npz")["multiply_adds"] == 40


def test_names_quantized_nodes_that_run_in_float(cnn, tmp_path):
    model = parse(
        "g (float[1, 8, 64, 64] x) => (float[1, 16, 62, 62] y) { w = DequantizeLinear(q, s)  [slow] y = Conv(x, w) }",
        q=np.ones((16, 8, 3, 3), np.int8),
        s=np.float32(0.1),
    )
    assert "1 quantized node that runs in float: 'slow'" in profiled(tmp_path, save(model, tmp_path / "m.onnx"))["text"]
    SaveOnnx(QuantizeStatic(cnn, [{"x": noise(1, 8, 32, 32)}]), tmp_path / "q.onnx").run()
    assert "in float: 'first'" not in profiled(tmp_path, tmp_path / "q.onnx")["text"]


def test_shows_what_got_slower_and_draws_it(tmp_path):
    text = "g (float[700, 700] x) => (float[700, 700] y) {{ {} }}"
    fast = save(parse(text.format("y = Relu(x)")), tmp_path / "fast.onnx")
    slow = parse(text.format("t = Transpose(x)  y = Relu(t)"))
    slow.graph.node[0].name = "<b>turn"
    found = profiled(tmp_path, save(slow, tmp_path / "slow.onnx"), "--against", fast, "--html", tmp_path / "p.html")
    turn = next(change for change in found["node_changes"] if change["name"] == "<b>turn")
    assert turn["seconds"] > turn["other_seconds"] == 0
    assert "only move data" in found["findings"][0]
    page = (tmp_path / "p.html").read_text()
    assert "&lt;b&gt;turn" in page
    assert "<b>turn" not in page


def test_names_nodes_that_fell_back_to_the_cpu():
    times = [
        NodeTime(node=name, op_type="Relu", seconds=1, device=device, is_quantized=False)
        for name, device in (("a", "CUDA"), ("b", "CPU"))
    ]
    assert list(find_reasons(times, {})) == ["50% of the time goes to nodes that fell back to the CPU (1 of 2): 'b'."]
    assert not list(find_reasons(times[1:], {}))


def test_a_runner_without_a_profiler_is_bad_input():
    result = command("profile", f"{DEMO}@reference")
    assert (result.exit_code, "has no profiler" in result.stderr) == (2, True)
