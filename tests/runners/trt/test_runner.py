"""The run path. These tests use doubles, and say nothing of real hardware."""

import inspect
import re
from pathlib import Path

import numpy as np
import pytest

from onnxchain import BackendError, InputError, TrtRunner, compare
from onnxchain.runners.trt import backend, cuda
from support import assert_same_value, load_script, noise, parse

trt = pytest.importorskip("tensorrt_rtx")
real_cuda = pytest.importorskip("cuda.bindings.runtime")
doubles = load_script(Path(__file__).with_name("trt_doubles.py"))
cases = load_script(Path(__file__).with_name("trt_cases.py"))
SCALE, NONZERO = cases.SCALE, cases.NONZERO


@pytest.fixture
def device(monkeypatch):
    double = doubles.Cuda()
    monkeypatch.setattr(cuda, "runtime", lambda: double)
    yield double
    assert not double.memory
    assert not double.streams


@pytest.mark.parametrize(("double", "real"), [("Engine", "ICudaEngine"), ("Context", "IExecutionContext")])
def test_the_doubles_have_only_methods_of_the_real_classes_with_their_parameters(double, real):
    for name, member in vars(getattr(doubles, double)).items():
        if not name.startswith("_"):
            original = getattr(getattr(trt, real), name)
            assert isinstance(member, property) == isinstance(original, property), name
            if not isinstance(member, property):
                overloads = re.findall(rf"{name}\((self.*)\) ->", re.sub(r"<[\w.]+: \d+>", "", original.__doc__))
                required = [re.findall(r"(\w+): [^,=]+(?:,|$)", overload) for overload in overloads]
                assert list(inspect.signature(member).parameters) in required, name


def test_the_cuda_double_and_our_allocator_have_the_real_parameters():
    for name, member in vars(doubles.Cuda).items():
        if name.startswith("cuda") and inspect.isfunction(member):
            assert list(inspect.signature(member).parameters)[1:] == list(
                inspect.signature(getattr(real_cuda, name)).parameters
            )
    assert all(hasattr(real_cuda.cudaDeviceProp, name) for name in ("name", "major", "minor"))
    from onnxchain.runners.trt.runner import _allocator_type

    for name in ("reallocate_output_async", "notify_shape"):
        parameters = ", ".join(inspect.signature(getattr(_allocator_type(), name)).parameters)
        assert f"def {name}({parameters})" in trt.IOutputAllocator.__doc__


@pytest.mark.parametrize("case", cases.CASES)
def test_values_go_to_the_device_and_back(device, case):
    model, _, feeds = cases.CASES[case]
    cases.assert_runs(TrtRunner(doubles.Engine(model, device, on_host=("to", "s"))), model, feeds)


def test_a_shape_outside_the_profile_is_an_error_until_another_profile_is_chosen(device):
    with TrtRunner(doubles.Engine(SCALE, device, profiles=(2, 8))) as runner:
        with pytest.raises(BackendError, match=r"does not take the shape \[5, 3\] for 'x'"):
            runner.infer({"x": noise(5, 3)})
        runner.set_profile(1)
        assert runner.infer({"x": noise(5, 3)})["y"].shape == (5, 3)
    with pytest.raises(InputError, match="no profile 3"):
        TrtRunner(doubles.Engine(SCALE, device), optimization_profile=3).activate()


def test_shapes_that_clash_are_explained_by_what_was_logged(device):
    model = parse("g (float[N] a, float[M] b) => (float[N] y) { [sum] y = Add(a, b) }")
    with TrtRunner(doubles.Engine(model, device)) as runner:
        with pytest.raises(BackendError, match=r"input shapes incompatible: .*'sum'"):
            runner.infer({"a": noise(2), "b": noise(3)})
        assert_same_value(runner.infer({"a": noise(2), "b": noise(2)})["y"], 2 * noise(2))


def test_a_driver_that_is_too_old_is_not_called_a_missing_gpu(device):
    device.cudaGetDeviceCount = lambda: (real_cuda.cudaError_t.cudaErrorInsufficientDriver, None)
    with pytest.raises(BackendError, match="driver is for CUDA 12, which is too old"):
        cuda.require_gpu()


def test_bytes_of_another_type_never_reach_the_engine(device):
    with TrtRunner(doubles.Engine(SCALE, device)) as runner:
        assert_same_value(runner.infer({"x": np.ones((1, 3))}, check_inputs=False)["y"], np.full((1, 3), 2, "f"))
        with pytest.raises(InputError, match="must be float32, not int32"):
            runner.infer({"x": np.ones((1, 3), np.int32)}, check_inputs=False)


def test_an_error_inside_the_allocator_is_raised(device):
    device.most_bytes = 50
    with TrtRunner(doubles.Engine(NONZERO, device)) as runner, pytest.raises(BackendError, match="MemoryAllocation"):
        runner.infer({"x": noise(4)})


def test_a_cached_engine_that_does_not_load_is_built_once_more(device, monkeypatch):
    model = parse("g (float[N, 3] x) => (float[N, 3] y) { y = Relu(x) }")
    loads, feed = [], {"x": noise(2, 3)}

    def deserialize(plan):
        loads.append(plan)
        if len(loads) == 2:
            raise BackendError("another driver")
        return doubles.Engine(model, device)

    monkeypatch.setattr(backend, "deserialize", deserialize)
    assert all(compare(model, model, inputs=feed, candidate_runner="tensorrt") for _ in range(2))
    assert len(loads) == 3


def test_an_output_that_updates_its_input_in_place_is_bound_to_that_input(device):
    model = parse("g (float[n, 4] past, float[4] new) => (float[n, 4] present) { present = Add(past, new) }")
    with TrtRunner(doubles.Engine(model, device, aliases={"present": "past"})) as runner:
        for rows in (2, 5, 1):
            feed = {"past": noise(rows, 4), "new": noise(4)}
            expected, kept = feed["past"] + feed["new"], feed["past"].copy()
            assert_same_value(runner.infer(feed)["present"], expected)
            assert_same_value(feed["past"], kept)
