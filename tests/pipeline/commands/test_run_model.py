"""`onnxchain run MODEL --onnxrt`, beside the real `polygraphy run`."""

import json
import re

import numpy as np
import pytest

import onnxchain as oc
from onnxchain.pipeline.commands import polygraphy_flags, run_model
from support import command, noise, parse, python, save

GRAPH = "g (float[n, 8] x, int64[n] i) => (float[n, 8] y, int64[n] j) { h = Mul(x, w) y = Add(h, b) j = Neg(i) }"
FEEDS = ["--input-shapes", "x:[3,8]", "i:[3]", "--val-range", "[-2,2]", "i:[0,50]", "--iterations", "2", "--seed", "7"]
POLYGRAPHY = "import sys; from polygraphy.tools import main; sys.exit(main())"


def model(error=0.0):
    return parse(GRAPH, w=noise(8), b=noise(8, seed=1) + np.float32(error))


@pytest.fixture(autouse=True)
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, error in (("m", 0), ("off", 0.01), ("nan", np.nan)):
        save(model(error), tmp_path / f"{name}.onnx")


def ours(*arguments):
    return command("run", *arguments)


def theirs(*arguments):
    pytest.importorskip("polygraphy")
    return python("-c", POLYGRAPHY, "run", *arguments)


@pytest.fixture
def tensorrt_gives(monkeypatch):
    """ONNX Runtime with a changed bias stands in for TensorRT."""

    def install(error):
        backends = []

        def runner(backend, graph, feeds):
            backends.append(backend)
            changed = graph.to_onnx()
            for tensor in changed.graph.initializer:
                if tensor.name == "b":
                    tensor.raw_data = (noise(8, seed=1) + np.float32(error)).tobytes()
            return oc.OnnxrtRunner(changed)

        monkeypatch.setattr(oc.TrtBackend, "runner", runner)
        return backends

    return install


def test_each_tool_generates_the_same_feeds_and_reads_the_files_of_the_other():
    saves = {name: ["--save-inputs", f"{name}_in.json", "--save-outputs", f"{name}.json"] for name in ("a", "b")}
    assert theirs("m.onnx", "--onnxrt", *FEEDS, *saves["a"]).returncode == 0
    assert ours("m.onnx", "--onnxrt", *FEEDS, *saves["b"], "--load-outputs", "a.json").exit_code == 0
    assert ours("m.onnx", "--onnxrt", "--load-inputs", "a_in.json", "--load-outputs", "a.json", "b.json").exit_code == 0
    assert theirs("m.onnx", "--onnxrt", "--load-inputs", "b_in.json", "--load-outputs", "b.json").returncode == 0
    assert ours("m.onnx", "--onnxrt", *FEEDS[:-1], "8", "--load-outputs", "a.json").exit_code == 1


@pytest.mark.parametrize(
    ("name", "flags", "code"),
    [
        ("off", "", 1),
        ("off", "--atol 0.02", 0),
        ("off", "--atol 0.02 y:0.001", 1),
        ("off", "--compare quality_metrics cosine_similarity", 0),
        ("off", "--compare l2 --l2-threshold 0.01", 1),
        ("nan", "--atol 100", 1),
    ],
)
def test_both_tools_reach_the_same_verdict(name, flags, code):
    ours("m.onnx", "--onnxrt", *FEEDS, "--save-outputs", "out.json")
    arguments = [f"{name}.onnx", "--onnxrt", *FEEDS, "--load-outputs", "out.json", *flags.split()]
    assert (ours(*arguments).exit_code, theirs(*arguments).returncode) == (code, code)


@pytest.mark.parametrize(("name", "code"), [("m", 0), ("nan", 1)])
def test_validate_fails_on_nan(name, code):
    assert ours(f"{name}.onnx", "--onnxrt").exit_code == 0
    result = ours(f"{name}.onnx", "--onnxrt", "--validate")
    assert result.exit_code == code
    assert ("output 'y' has NaN" if code else "nothing was compared") in result.stdout


@pytest.mark.parametrize(("flag", "names"), [("h", {"h"}), ("mark all", {"h", "y", "j"}), ("*", {"h", "y", "j"})])
def test_onnx_outputs_chooses_the_tensors(flag, names):
    ours("m.onnx", "--onnxrt", "--onnx-outputs", *flag.split(), "--save-outputs", "out.json")
    assert set(oc.RunResults.load("out.json")[0][1][0]) == names


def test_two_runners_are_compared_and_a_mismatch_names_its_node(tensorrt_gives, tmp_path):
    tensorrt_gives(0)
    assert ours("m.onnx", "--trt", "--onnxrt", *FEEDS, "--save-outputs", "out.json").exit_code == 0
    assert oc.RunResults.load("out.json").keys() == ["trt-runner", "onnxrt-runner"]
    tensorrt_gives(0.01)
    assert ours("m.onnx", "--trt", "--onnxrt", *FEEDS, "--atol=0.02").exit_code == 0
    assert ours("m.onnx", "--trt", "--onnxrt", *FEEDS, "--json", "r.json").exit_code == 1
    (check,) = json.loads((tmp_path / "r.json").read_text())["checks"]
    assert (check["candidate"], check["culprit"]["op_type"]) == ("m.onnx@tensorrt", "Add")


def test_the_tensorrt_flags_reach_the_backend(tensorrt_gives):
    backends = tensorrt_gives(0)
    shapes = [
        word for kind, n in (("min", 1), ("opt", 2), ("max", 9)) for word in (f"--trt-{kind}-shapes", f"x:[{n},8]")
    ]
    assert "x [2, 8]" in ours("m.onnx", "--onnxrt", "--trt", "--fp16", *shapes).stdout
    assert (backends[0].precision, backends[0].shape_ranges) == ("fp16", {"x": [[1, 8], [2, 8], [9, 8]]})


def test_tensorrt_builds_for_a_given_range_that_covers_the_feeds():
    pytest.importorskip("tensorrt_rtx")
    graph, feed = oc.Graph.from_onnx(model()), {"x": noise(3, 8), "i": np.arange(3)}
    ranges = {"x": [[1, 8], [2, 8], [9, 8]], "i": [[1], [2], [9]]}
    assert oc.TrtBackend(shape_ranges=ranges).check_build(graph, [feed])
    with pytest.raises(oc.InputError, match=r"the engine is to take only \[4, 8\] to \[9, 8\]"):
        oc.TrtBackend(shape_ranges={"x": [[4, 8], [4, 8], [9, 8]]}).check_build(graph, [feed])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--trt --int8", "--int8 is not available. Quantize the model first"),
        ("--atol 1", "name a runner"),
        ("--onnxrt --input-shapes z:[1]", "has no input 'z'"),
        ("--onnxrt --input-shapes x:[1,9]", "input 'x' has the shape"),
        ("--onnxrt --input-shapes x:[-1,8]", "--input-shapes takes NAME:"),
        ("--onnxrt --val-range [2,1]", "--val-range takes"),
        ("--onnxrt --psnr-threshold 3", "no effect without `--compare psnr`"),
        ("--onnxrt --save-outputs folder", "ends in .json"),
        ("--onnxrt --load-outputs none.json", "no such file"),
        ("--trt --trt-min-shapes x:[1,8] --trt-min-shapes x:[2,8]", "give --trt-min-shapes once"),
    ],
)
def test_bad_flags_get_a_line_that_says_what_to_do(arguments, message):
    result = ours("m.onnx", *arguments.split())
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr


def test_every_flag_of_polygraphy_is_taken_or_has_advice():
    options = re.findall(r"^  (-.*?)(?:  |$)", theirs("--help").stdout, re.MULTILINE)
    flags = {flag for line in options for flag in re.findall(r"(?:^|, )(--?[a-z][\w-]*)", line)}
    taken = {flag for option in run_model.run.params for flag in option.opts} | {"-h", "--help"}
    assert len(flags) > 100
    assert flags - taken - set(polygraphy_flags.ADVICE) == set()


def test_boolean_inputs_are_those_of_polygraphy():
    save(parse("g (bool[16] m, float[16] x) => (float[16] y) { n = Neg(x) y = Where(m, x, n) }"), "b.onnx")
    assert theirs("b.onnx", "--onnxrt", "--save-outputs", "out.json").returncode == 0
    assert ours("b.onnx", "--onnxrt", "--load-outputs", "out.json").exit_code == 0


def test_too_many_iterations_are_refused():
    assert ours("m.onnx", "--onnxrt", "--iterations", "100000000").exit_code == 2


def test_verbosity_outputs_for_tensorrt_and_patterns(tensorrt_gives):
    shapes = "--input-shapes", "?:[3]", "x*:[3,8]", "--val-range", "i*:[7,7]"
    result = ours(
        "m.onnx", "--onnxrt", "--verbose", *shapes, "--trt-outputs", "mark", "all", "--save-outputs", "o.json"
    )
    assert (result.exit_code, "] ModifyOutputs" in result.stderr) == (0, True), result.output
    ((_, (outputs,)),) = oc.RunResults.load("o.json")
    assert (set(outputs), outputs["j"].tolist()) == ({"h", "y", "j"}, [-7] * 3)
    ours(
        "m.onnx", "--onnxrt", "-vv", "--onnx-outputs", "[hy]", "--trt-exclude-outputs", "y*", "--save-outputs", "o.json"
    )
    assert set(oc.RunResults.load("o.json")[0][1][0]) == {"h"}
    tensorrt_gives(0.01)
    ranges = [word for bound in ("min", "opt", "max") for word in (f"--trt-{bound}-shapes", "x*:[3,8]", "i*:[3]")]
    assert [ours("m.onnx", "--trt", "--onnxrt", *ranges, "--atol", f"y*:{limit}").exit_code for limit in (1, 0)] == [
        0,
        1,
    ]
