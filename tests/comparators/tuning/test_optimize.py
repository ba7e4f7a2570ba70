"""`Optimize`. Where a test needs one form to be the fastest, its target has a clock of its own."""

import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxchain as oc
import small_models
from onnxchain.comparators.tuning.selection import Selection
from onnxchain.loaders.graph import graph_size
from support import command, noise, ops, parse, save


@dataclass(frozen=True)
class Clocked(oc.OnnxrtBackend):
    """A run takes as long as its model is large or, if `prefers_floats`, as it has nodes."""

    prefers_floats: bool = False

    def runner(self, model, feeds):
        runner, size = super().runner(model, feeds), graph_size(model)
        infer = runner.infer

        def clocked(*arguments, **options):
            outputs = infer(*arguments, **options)
            runner.inference_time = 1e-9 * (size.nodes if self.prefers_floats else size.bytes)
            return outputs

        runner.infer = clocked
        return runner


def dense():
    text = "g (float[n, 64] x) => (float[n, 64] y) { a = MatMul(x, w) b = Relu(a) y = MatMul(b, v) }"
    return parse(text, w=noise(64, 256) / 8, v=noise(256, 64, seed=1) / 16)


FEEDS = [{"x": noise(16, 64, seed=seed)} for seed in range(8)]


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("onnxchain.comparators.latency._ALONE_SECONDS", 0)
    monkeypatch.setattr("onnxchain.comparators.latency._TURN_SECONDS", 0)


def write_feeds(feeds):
    Path("feeds").mkdir()
    for number, feed in enumerate(feeds):
        np.savez(f"feeds/{number}.npz", **feed)


def test_the_fastest_form_within_the_tolerance_is_chosen():
    result = oc.optimize(dense(), Clocked(), FEEDS, 0.05)
    assert result.ByteSize() < dense().ByteSize() / 3
    assert oc.compare(dense(), result, inputs=[{"x": noise(16, 64, seed=99)}], tolerance=0.05)


def test_a_form_outside_the_tolerance_is_not_returned():
    assert ops(oc.optimize(dense(), Clocked(), FEEDS, 1e-5)) == ops(dense())


def test_a_slower_form_is_not_returned_and_the_profile_says_why(caplog):
    assert ops(oc.optimize(dense(), Clocked(prefers_floats=True), FEEDS, 0.05)) == ops(dense())
    assert "found nothing faster" in caplog.text
    assert "MatMul" in caplog.text


def test_held_out_feeds_decide():
    """They are far outside the range that static quantization has seen, and a weight's rounding is too much."""
    feeds = [{"x": feed["x"] * (1 if number.bit_count() % 2 == 0 else 50)} for number, feed in enumerate(FEEDS)]
    result = oc.optimize(dense(), Clocked(), feeds, 0.05)
    assert "QuantizeLinear" not in ops(result)
    assert oc.compare(dense(), result, inputs=feeds, tolerance=0.05)


def test_without_feeds_the_values_are_kept():
    result = command("optimize", save(dense(), "in.onnx"), "out.onnx", "--goal", "size")
    assert (result.exit_code, "real feeds" in result.output) == (0, True), result.output
    assert oc.compare(dense(), "out.onnx", tolerance="fp32")


def test_the_default_tolerance_follows_the_role_and_is_printed():
    write_feeds(small_models.feeds("llama"))
    result = command(
        "optimize", save(small_models.llama(1), "in.onnx"), "out.onnx", "--inputs", "feeds", "--budget", 0.01
    )
    assert "took the tolerance {" in result.output
    assert "not tried, since the budget is spent" in result.output


@pytest.mark.parametrize(
    ("name", "tolerance", "step"),
    [("cnn", "0.05", "QuantizeStatic"), ("llama", "{kl: 0.01}", "raise_nodes"), ("encoder", "0.002", "ConvertToFp16")],
)
def test_a_recipe_makes_the_same_bytes(name, tolerance, step):
    write_feeds(small_models.feeds(name))
    options = "--inputs", "feeds", "--goal", "size", "--tolerance", tolerance, "--recipe", "ci/recipe.yaml"
    result = command("optimize", save(getattr(small_models, name)(1), "in.onnx"), "out.onnx", *options)
    assert result.exit_code == 0, result.output
    made, recipe = Path("out.onnx").read_bytes(), Path("ci/recipe.yaml").read_text()
    assert (step in recipe, "Optimize" in recipe, "Verify" in recipe) == (True, False, True), result.output
    Path("out.onnx").unlink()
    result = command("run", "ci/recipe.yaml")
    assert result.exit_code == 0, result.output
    assert Path("out.onnx").read_bytes() == made


def test_a_stream_counts_as_many_feeds():
    text = """g (float[1, 64] x, float[1, 64] h) => (float[1, 64] y, float[1, 64] next) {
        a = MatMul(x, w) b = MatMul(h, v) c = Add(a, b) next = Tanh(c) y = Add(next, x) }"""
    model = parse(text, w=noise(64, 64) / 8, v=noise(64, 64, seed=1) / 16)
    stream = oc.Inputs(feeds=[{"x": noise(1, 64, seed=seed)} for seed in range(40)], state={"h": "next"})
    result = oc.optimize(model, inputs=stream, tolerance=0.05, goal="size")
    assert result.ByteSize() < model.ByteSize() / 3
    assert oc.compare(model, result, inputs=stream, tolerance=0.05)


@pytest.mark.parametrize("has_found", [True, False])
def test_ctrl_c_saves_the_best_so_far_or_leaves_the_file(monkeypatch, has_found):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    write_feeds(FEEDS)
    Path("out.onnx").write_bytes(b"earlier")
    monkeypatch.setattr(Selection, "try_quantizer" if has_found else "has_time_for", interrupt)
    options = "--inputs", "feeds", "--goal", "size", "--tolerance", "0.05"
    assert command("optimize", save(dense(), "in.onnx"), "out.onnx", *options).exit_code == 130
    if has_found:
        assert onnx.TensorProto.FLOAT16 in {tensor.data_type for tensor in onnx.load("out.onnx").graph.initializer}
    else:
        assert Path("out.onnx").read_bytes() == b"earlier"


def test_the_reports_have_the_table_also_from_the_cache():
    write_feeds(FEEDS)
    step = {"Optimize": {"goal": "size", "tolerance": 0.05, "inputs": {"files": "feeds"}}}
    Path("c.yaml").write_text(json.dumps({"models": {"<b>": {"from": str(save(dense(), "in.onnx")), "steps": [step]}}}))
    for is_cached in False, True:
        assert command("run", "c.yaml", "--json", "r.json", "--html", "r.html", "--markdown", "r.md").exit_code == 0
        record = json.loads(Path("r.json").read_text())["models"][0]["steps"][0]
        (chosen,) = (row for row in record["tried"] if row["is_chosen"])
        assert record["cached"] == is_cached
        assert chosen["bytes"] < record["tried"][0]["bytes"]
        page = Path("r.html").read_text()
        assert ("Error against latency" in page, "for <b>" in page) == (True, False)
        assert chosen["name"] in Path("r.md").read_text()


def test_several_candidates_of_a_check_get_the_table():
    models = save(dense(), "a.onnx"), save(oc.convert_to_fp16(dense()), "b.onnx"), save(oc.simplify(dense()), "c.onnx")
    result = command("compare", *models)
    rows = result.output.partition("The candidates of a.onnx")[2].splitlines()
    assert rows[1].split() == ["form", "size", "latency", "error", "outcome"]
    assert [(row.split()[0], row.split()[4]) for row in rows[2:4]] == [(f"{n}.onnx@onnxruntime", "ms") for n in "bc"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--budget", "0"], "budget must be"),
        (["--recipe", "in.onnx"], ".yaml"),
        (["--target", "cpu2"], "unknown runner"),
    ],
)
def test_bad_options_are_refused(options, words):
    result = command("optimize", save(dense(), "in.onnx"), "out.onnx", *options)
    assert (result.exit_code, words in result.stderr, Path("out.onnx").exists()) == (2, True, False)


def test_raising_an_unknown_node_is_refused():
    with pytest.raises(oc.InputError, match="raise_nodes has 'b'"):
        oc.quantize_dynamic(dense(), raise_nodes={"b": "float"})
