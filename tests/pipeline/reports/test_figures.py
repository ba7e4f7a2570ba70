import re

import numpy as np

import onnxchain as oc
from onnxchain import compare
from onnxchain.pipeline.reports.charts import _largest_jump
from onnxchain.pipeline.reports.text import check_text, deciding_figure, output_row
from support import command, noise, parse, save, twins


def test_the_grid_shows_the_output_that_failed():
    a, b = twins(
        "g (float[64] x) => (float[64] y, float[64] z) {"
        " c = Constant <value_float = @> ()  y = Mul(x, c)  z = Mul(y, c) }",
        "1.0",
        "1.01",
    )
    result = compare(a, b, tolerance={"y": 1e-3, "z": 0.5})
    assert deciding_figure(result) == "1.0e-02"


def test_the_headline_quotes_the_figure_of_the_table():
    a, b = twins("g (float[64] x) => (float[64] y) { c = Constant <value_float = @> ()  y = Add(x, c) }", "0.0", "0.01")
    result = compare(a, b, inputs=[{"x": noise(64) * size} for size in (1, 0.1, 0.5)])
    quoted = re.search(r"error (\S+) is above .*, on feed 1$", result.reason)[1]
    assert float(quoted) == float(output_row(result, "y")[1])
    assert result.outputs["y"].feed == 0


def test_labels_show_the_share_that_differs():
    a, b = twins("g (float[8] x) => (bool[8] y) { c = Constant <value_float = @> ()  y = Less(x, c) }", "3.5", "5.5")
    result = compare(a, b, inputs=[{"x": np.arange(8, dtype=np.float32)}])
    assert deciding_figure(result) == output_row(result, "y")[1] == "25% differ"


def test_the_largest_jump_is_measured_against_all_earlier_layers():
    assert _largest_jump([0, 2e-7, 1e-3, 1e-9, 1e-3, 0.1]) == (2, 2e-7)
    assert _largest_jump([0, 0]) is None


def test_inspect_gives_a_cache_one_line(tmp_path):
    inputs = ", ".join(f"float[n, 4] past_{i}_{kind}" for i in range(3) for kind in ("key", "value"))
    path = save(parse(f"g ({inputs}) => (float[n, 4] y) {{ y = Relu(past_0_key) }}"), tmp_path / "m.onnx")
    assert "past_* (6 tensors)" in command("inspect", path).stdout
    assert "past_2_value  " in command("inspect", path, "--all").stdout


def test_many_numbered_outputs_that_pass_share_a_row():
    outputs = {f"present.{n}.key": oc.OutputResult(verdict=oc.Verdict.PASS, rel_l2=n * 1e-7) for n in range(8)}
    outputs["present.9.key"] = oc.OutputResult(verdict=oc.Verdict.MISMATCH, rel_l2=0.5, reason="it differs")
    text = check_text(oc.CheckResult(reference="a", candidate="b", verdict=oc.Verdict.MISMATCH, outputs=outputs))
    rows = [line.split() for line in text.splitlines() if line.startswith("  present")]
    assert rows[0][:5] == ["present.*.key", "(worst", "of", "8)", "7.0e-07"]
    assert [row[0] for row in rows] == ["present.*.key", "present.9.key"]
