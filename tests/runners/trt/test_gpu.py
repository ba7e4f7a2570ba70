"""The run path on real hardware. The memory layer needs only a GPU and cuda-bindings."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from onnxchain import (
    CreateConfig,
    EngineFromNetwork,
    EngineFromPath,
    NetworkFromOnnxBytes,
    OnnxchainError,
    Profile,
    SaveEngine,
    TrtRunner,
    compare,
)
from onnxchain.runners.trt import cuda, library
from support import DEMO, ROOT, assert_same_value, command, load_script, noise

cases = load_script(Path(__file__).with_name("trt_cases.py"))
pytestmark = pytest.mark.gpu


def skip_without(require):
    try:
        require()
    except OnnxchainError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module", autouse=True)
def gpu():
    skip_without(cuda.require_gpu)


@pytest.fixture(scope="module")
def tensorrt():
    skip_without(library.tensorrt)


def test_memory_makes_a_round_trip_on_a_real_gpu():
    device = cuda.Device()
    arrays = [noise(3, 5), noise(0, 2), noise(1 << 20), noise(4).astype(ml_dtypes.bfloat16), np.array(True)]
    for array in arrays:
        assert device.upload("x", array) % 256 == 0
        back = device.download("x", array.shape, array.dtype)
        device.synchronize()
        assert_same_value(back, array, 0, 0)
    device.close()
    assert "CUDA" in cuda.describe_gpu()


@pytest.mark.parametrize("case", cases.CASES)
def test_a_real_engine_is_saved_loaded_and_run(tensorrt, tmp_path, case):
    if case == "data-dependent" and library.is_rtx():
        pytest.skip("TensorRT-RTX does not parse NonZero")
    model, ranges, feeds = cases.CASES[case]
    profile = Profile()
    for name, shapes in ranges.items():
        profile.add(name, *shapes)
    network = NetworkFromOnnxBytes(model, strongly_typed=True)
    SaveEngine(EngineFromNetwork(network, CreateConfig(profiles=[profile])), tmp_path / "e").run()
    cases.assert_runs(TrtRunner(EngineFromPath(tmp_path / "e")), model, feeds)


def test_the_example_passes_on_a_real_gpu(tensorrt, minilm):
    assert compare(DEMO, DEMO, candidate_runner="tensorrt")
    assert command("run", ROOT / "configs" / "tensorrt.yaml", "--set", f"source={minilm}").exit_code == 0
