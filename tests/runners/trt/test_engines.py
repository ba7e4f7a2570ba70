"""Real engines, built by TensorRT-RTX, which needs no GPU."""

import json
import shutil
import subprocess
from unittest import mock

import numpy as np
import pytest

import small_models
from onnxchain import (
    BackendError,
    ConvertToFp16,
    CreateConfig,
    EngineBytesFromNetwork,
    EngineFromBytes,
    Fuse,
    InputError,
    LoadPlugins,
    NetworkFromOnnxBytes,
    NetworkFromOnnxPath,
    Profile,
    SaveEngine,
    SetInputShapes,
    TrtBackend,
    TrtRunner,
    inspect,
)
from onnxchain.loaders.graph.io import graph_fingerprint
from onnxchain.loaders.sources import to_graph
from onnxchain.runners.cache_folder import cache_folder
from onnxchain.runners.trt import cuda, library
from onnxchain.runners.trt.profiles import profile_for
from support import DEMO, HOME_VARIABLE, ROOT, command, noise, parse, python, save

trt = pytest.importorskip("tensorrt_rtx")
pytestmark = pytest.mark.skipif(not library.is_rtx(), reason="standard TensorRT is in use, and needs a GPU")


def dense(seed=0):
    return parse("g (float[N, 64] x) => (float[N, 64] y) { y = MatMul(x, w) }", w=noise(64, 64, seed=seed))


@pytest.fixture
def no_gpu():
    try:
        cuda.require_gpu()
    except BackendError:
        return
    pytest.skip("this machine has a GPU")


def test_a_chain_builds_and_saves_an_engine_from_external_weights(tmp_path):
    path = save(dense(), tmp_path / "m.onnx", save_as_external_data=True)
    config = CreateConfig(profiles=[Profile().add("x", min=(1, 64), opt=(2, 64), max=(8, 64))])
    SaveEngine(EngineBytesFromNetwork(LoadPlugins([], NetworkFromOnnxPath(path)), config), tmp_path / "e").run()
    engine = (tmp_path / "e").read_bytes()
    assert engine == EngineBytesFromNetwork(NetworkFromOnnxBytes(dense().SerializeToString()), config)()
    assert engine != EngineBytesFromNetwork(NetworkFromOnnxBytes(dense(seed=1)), config)()


@pytest.mark.parametrize(
    ("nodes", "named"),
    [("[culprit] y = Det(r)", "Det node 'culprit'"), ("y = mine.Mystery(r)", "Mystery node that makes 'y'")],
)
def test_a_parser_error_names_the_node(nodes, named):
    model = parse(f"g (float[2, 2] x) => (float y) {{ r = Relu(x) {nodes} }}", domains=["mine"])
    with pytest.raises(BackendError, match=f"{named}: the op is not supported"):
        NetworkFromOnnxBytes(model)()


def test_a_parser_error_in_a_branch_names_the_node_around_it():
    model = parse(
        """g (bool c, float[2, 2] x) => (float y) { r = Relu(x) y = If(c) <
        then_branch = t () => (float a) { a = Det(r) }, else_branch = e () => (float b) { b = Det(x) }> }"""
    )
    with pytest.raises(BackendError, match="Det within the If node that makes 'y'"):
        NetworkFromOnnxBytes(model)()


def test_an_input_of_unknown_rank_does_not_build_as_a_scalar():
    model, feeds = dense(), [{"x": noise(2, 64)}]
    model.graph.node[0].op_type = "Add"
    model.graph.input[0].type.tensor_type.ClearField("shape")
    with pytest.raises(BackendError, match=r"gives 'x' the shape \[\], and a feed has \[2, 64\].*SetInputShapes"):
        TrtBackend()._plan(to_graph(model), feeds)
    assert TrtBackend()._plan(to_graph(SetInputShapes(model, {"x": [64, 64]})()), [{"x": noise(64, 64)}])[0]


def test_a_builder_that_does_not_start_gives_the_cause_that_was_logged(monkeypatch):
    def builder(logger):
        logger.log(trt.ILogger.Severity.ERROR, "CUDA initialization failure with error: 35")
        raise TypeError("pybind11::init(): factory function returned nullptr")

    monkeypatch.setattr(trt, "Builder", builder)
    with pytest.raises(BackendError, match="cannot start: CUDA initialization failure"):
        NetworkFromOnnxBytes(dense())()


def test_a_tensorrt_without_its_libraries_is_one_line(tmp_path, monkeypatch):
    (tmp_path / "tensorrt.py").write_text("raise ImportError('libnvinfer.so.10: cannot open shared object file')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("ONNXCHAIN_TENSORRT", "tensorrt")
    with pytest.raises(BackendError, match="installed but does not load: libnvinfer"):
        library.tensorrt.__wrapped__()


@pytest.mark.parametrize(("is_accepted", "attached"), [(True, [b"old"]), (False, [b"old", b""])])
def test_a_timing_cache_from_another_gpu_gives_way_to_an_empty_one(
    tmp_path, monkeypatch, caplog, is_accepted, attached
):
    monkeypatch.setenv(HOME_VARIABLE, str(tmp_path))
    (tmp_path / "timings").write_bytes(b"old")
    config = mock.Mock(trt.IBuilderConfig, create_timing_cache=bytes)  # that of TensorRT-RTX accepts anything
    config.set_timing_cache.return_value = is_accepted
    CreateConfig(load_timing_cache="~/timings")._attach_timing_cache(config)
    assert [call.args[0] for call in config.set_timing_cache.mock_calls] == attached
    assert ("is not used" in caplog.text) != is_accepted


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_a_plugin_library_in_the_working_folder_is_loaded_and_is_part_of_the_key(tmp_path, monkeypatch):
    source = '#include <stdio.h>\n__attribute__((constructor)) void f() { fclose(fopen("seen", "w")); }'
    monkeypatch.chdir(tmp_path)
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", "p.so"], input=source, text=True, check=True)
    for plugins, is_cached in [(None, False), (["p.so"], False), ("p.so", True)]:
        assert TrtBackend(plugins=plugins)._plan(to_graph(dense()), [{"x": noise(2, 64)}])[1] == is_cached
    assert (tmp_path / "seen").exists()


def test_a_build_error_gives_the_cause_that_was_logged():
    model = parse("g (float[N] a, float[M] b) => (float[N] y) { [sum] y = Add(a, b) }")
    config = CreateConfig(profiles=[Profile().add("a", [2], [2], [2]).add("b", [3], [3], [3])])
    with pytest.raises(BackendError, match=r"cannot build an engine: .*sum"):
        EngineBytesFromNetwork(NetworkFromOnnxBytes(model), config)()


def test_bad_settings_are_refused_before_tensorrt_can_ignore_them(tmp_path):
    builder, network, _parser = NetworkFromOnnxBytes(dense())()
    for config, message in [
        (CreateConfig(profiles=[Profile().add("xx", [1], [1], [1])]), "Did you mean 'x'"),
        (CreateConfig(profiles=[Profile().add("x", [1, 3], [1, 3], [1, 3])]), "does not fit"),
        (CreateConfig(fp16=True), "convert or quantize the model"),
    ]:
        with pytest.raises(InputError, match=message):
            config(builder, network)
    with pytest.raises(BackendError, match="refuses profile 0: "):
        CreateConfig(profiles=[Profile().add("x", [-1, 64], [1, 64], [1, 64])])(builder, network)
    with pytest.raises(InputError, match="min <= opt <= max"):
        Profile().add("x", [2], [1], [3])
    with pytest.raises(InputError, match=r"absent\.so"):
        LoadPlugins([tmp_path / "absent.so"])()
    assert not CreateConfig()(builder, network).get_flag(trt.BuilderFlag.TF32)


def test_profiles_span_the_feeds_and_take_the_values_of_a_shape_input():
    model = parse("g (float[N, M] x, int64[2] to) => (float[A, B] y, float[N, M] x) { y = Reshape(x, to) }")
    feeds = [{"x": noise(1, 6), "to": np.array([2, 3])}, {"x": noise(4, 2), "to": np.array([8, 1])}]
    parts = NetworkFromOnnxBytes(model)()
    assert profile_for(parts[1], feeds) == {"x": ((1, 2), (4, 2), (4, 6)), "to": ((2, 1), (8, 1), (8, 3))}
    assert TrtBackend()._plan(to_graph(model), feeds)[0]


def test_an_engine_is_reused_only_while_all_that_shapes_it_is_the_same(tmp_path):
    def is_cached(model, rows=2, **options):
        return TrtBackend(**options)._plan(to_graph(model), [{"x": noise(rows, 64)}])[1]

    assert not is_cached(dense())
    assert is_cached(save(dense(), tmp_path / "elsewhere.onnx"))
    (entry,) = (cache_folder() / "engines").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert [is_cached(dense()), is_cached(dense())] == [False, True]
    assert not is_cached(dense(seed=1))
    assert not is_cached(dense(), rows=3)
    assert not is_cached(dense(), precision="tf32")
    assert not is_cached(dense(), cache=False)


def test_the_hash_of_a_model_covers_its_external_weights(tmp_path):
    paths = [save(dense(s), tmp_path / str(s) / "m.onnx", save_as_external_data=True, location="w") for s in (0, 1)]
    assert paths[0].read_bytes() == paths[1].read_bytes()
    assert graph_fingerprint(to_graph(paths[0])) != graph_fingerprint(to_graph(paths[1]))


def test_a_model_that_does_not_build_fails_its_check_also_in_isolation(tmp_path):
    save(parse("g (float[2, 2] x) => (float y) { [culprit] y = Det(x) }"), tmp_path / "bad.onnx")
    (tmp_path / "p.yaml").write_text(f"""
        runners: {{apart: {{type: tensorrt, isolate: true}}}}
        checks: [builds: [bad.onnx@tensorrt, {DEMO}@apart]]
    """)
    result = command("run", tmp_path / "p.yaml", "--json", tmp_path / "r.json")
    bad, good = json.loads((tmp_path / "r.json").read_text())["checks"]
    assert (result.exit_code, bad["verdict"], good["verdict"]) == (3, "error", "pass")
    assert "Det node 'culprit'" in result.stderr


def test_the_example_builds_minilm_and_does_not_pass_without_a_gpu(no_gpu, minilm, tmp_path):
    config = ROOT / "configs" / "tensorrt.yaml"
    result = command("run", config, "--set", f"source={minilm}", "--json", tmp_path / "r.json")
    built, compared = json.loads((tmp_path / "r.json").read_text())["checks"]
    assert (result.exit_code, built["verdict"], compared["verdict"]) == (3, "pass", "error")
    (engine,) = (cache_folder() / "engines").iterdir()
    assert engine.stat().st_size > 80e6
    engine.unlink()


def test_inference_without_a_gpu_is_one_line_and_exit_code_3(no_gpu):
    result = python("-m", "onnxchain", "compare", DEMO, f"{DEMO}@tensorrt")
    (line,) = [line for line in result.stderr.splitlines() if not line.startswith("[")]  # all but progress
    assert (result.returncode, result.stdout) == (3, "")
    assert "needs an NVIDIA GPU" in line
    for use in (EngineFromBytes(b"plan"), TrtRunner(EngineFromBytes(b"plan")).activate):
        with pytest.raises(BackendError, match="needs an NVIDIA GPU"):
            use()


@pytest.mark.parametrize("half", [False, True])
@pytest.mark.parametrize("target", ["onnx", "tensorrt"])
@pytest.mark.parametrize("name", ["encoder", "llama"])
def test_a_fused_model_builds(name, target, half):
    if (name, target, half) == ("llama", "onnx", True):
        pytest.skip("TensorRT-RTX 1.7 has an internal error on the standard's Attention with grouped heads in float16")
    fused = Fuse(getattr(small_models, name)(1), target)
    assert not inspect(ConvertToFp16(fused) if half else fused, "tensorrt").unsupported


def test_rtx_builds_for_the_gpu_that_is_present(monkeypatch):
    def plan(capability):
        monkeypatch.setattr(cuda, "compute_capability", lambda: capability)
        return TrtBackend()._plan(to_graph(dense()), [{"x": noise(2, 64)}])

    plans = [plan(each) for each in (None, (8, 0), (8, 9))]
    assert [was_cached for _, was_cached in plans] == [False] * 3
    assert len({engine for engine, _ in plans}) == 3
    assert plan((9, 0)) == (plans[0][0], True)
    monkeypatch.setattr(cuda, "require_gpu", lambda *purpose: None)
    with pytest.raises(BackendError, match=r"does not support this GPU, whose compute capability is 9\.0"):
        TrtBackend().runner(to_graph(dense()), [{"x": noise(2, 64)}]).activate()
