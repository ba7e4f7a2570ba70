"""What is read from the settings of providers. test_webgpu.py runs one."""

import importlib.metadata
import importlib.util
from types import SimpleNamespace
from unittest import mock

import pytest

import onnxchain as oc
from onnxchain.loaders.graph import ort
from onnxchain.runners.base import as_backend
from onnxchain.runners.providers.loading import load_providers
from onnxchain.runners.providers.placement import fallback_warnings, require_work
from support import DEMO

IDLE = ["azure", "cpu"]
with_azure = pytest.mark.skipif(
    "AzureExecutionProvider" not in ort.runtime().get_available_providers(),
    reason="needs a provider that takes no node",
)


@pytest.mark.parametrize(
    ("provider", "preset", "gpu"),
    [
        ("cpu", "fp32", False),
        ("migraphx", "fp32", True),
        ({"migraphx": {"migraphx_fp16_enable": 1}}, "fp16", True),
        ({"migraphx": {"migraphx_fp16_enable": "0", "migraphx_bf16_enable": "true"}}, "bf16", True),
        ({"MIGraphXExecutionProvider": {"migraphx_fp8_enable": True}}, "int8", True),
        ("coreml", "fp16", True),
        ({"coreml": {"MLComputeUnits": "CPUOnly"}}, "fp32", False),
        ({"coreml": {"MLComputeUnits": "CPUAndNeuralEngine"}}, "fp16", False),
        ({"coreml": {"ModelFormat": "MLProgram"}}, "fp32", True),
        ({"coreml": {"ModelFormat": "MLProgram", "AllowLowPrecisionAccumulationOnGPU": "1"}}, "fp16", True),
        ("WebGpuExecutionProvider", "fp32", True),
        ("NvTensorRTRTXExecutionProvider", "fp16", True),
        ("qnn", "fp16", False),
        ({"qnn": {"backend_path": "C:/sdk/QnnGpu.dll"}}, "fp32", True),
        ("directml", "fp32", True),
        ("openvino", "fp32", False),
        ({"openvino": {"device_type": "GPU.1"}}, "fp16", True),
        ({"openvino": {"device_type": "GPU_FP32"}}, "fp32", True),
        ({"openvino": {"device_type": "HETERO:GPU,CPU", "precision": "FP32"}}, "fp32", True),
        ({"openvino": {"device_type": "NPU"}}, "fp16", False),
        ({"openvino": {"load_config": '{"CPU": {"INFERENCE_PRECISION_HINT": "bf16"}}'}}, "bf16", False),
    ],
)
def test_the_preset_and_the_need_for_a_gpu_follow_a_providers_settings(provider, preset, gpu):
    backend = oc.OnnxrtBackend([provider, "cpu"])
    assert (backend.preset(), (backend.target().device == "gpu")) == (preset, gpu)


@pytest.mark.parametrize(
    ("device", "gpu"), [("AUTO:GPU", True), ("HETERO:CPU,GPU.1", True), ("AUTO:-GPU", False), ("AUTO:CPU", False)]
)
def test_openvino_needs_a_gpu_if_its_device_lists_one(device, gpu):
    assert (oc.OpenVinoBackend(device).target().device == "gpu") == gpu


@with_azure
@pytest.mark.parametrize("isolate", [False, True])
def test_a_provider_that_takes_no_node_is_an_error_or_else_reported(isolate):
    with pytest.raises(oc.BackendError, match="AzureExecutionProvider started, but takes no node"):
        oc.compare(DEMO, DEMO, candidate_runner=oc.OnnxrtBackend(IDLE, isolate=isolate))
    allowed = oc.OnnxrtBackend(IDLE, isolate=isolate, allow_idle_provider=True)
    result = oc.compare(DEMO, DEMO, reference_runner=allowed, candidate_runner=allowed)
    assert result
    fallbacks = [text for text in result.warnings if "fell back from AzureExecutionProvider to the CPU" in text]
    assert [text.partition(",")[0] for text in fallbacks] == ["in the reference", "in the candidate"]


def test_a_fallback_provider_may_stay_idle_and_nodes_left_to_the_cpu_are_named():
    def part(provider, *ops):
        nodes = [SimpleNamespace(name=op.lower(), op_type=op) for op in ops]
        return SimpleNamespace(ep_name=f"{provider}ExecutionProvider", get_nodes=lambda: nodes)

    session = SimpleNamespace(
        get_providers=lambda: [f"{name}ExecutionProvider" for name in ("Tensorrt", "CUDA", "CPU")],
        get_provider_graph_assignment_info=lambda: [part("Tensorrt", "Conv", "Relu"), part("CPU", "Unique")],
    )
    require_work(session)
    assert fallback_warnings(session) == [
        "1 of 3 nodes fell back from TensorrtExecutionProvider to the CPU (1 Unique): 'unique'"
    ]


@pytest.mark.skipif("CUDAExecutionProvider" in ort.runtime().get_available_providers(), reason="needs the CPU build")
@pytest.mark.parametrize("installed", [["onnxruntime"], ["onnxruntime", "onnxruntime_gpu"]])
def test_a_missing_provider_comes_with_the_commands_that_bring_it(monkeypatch, installed):
    monkeypatch.setattr(importlib.metadata, "distributions", lambda: [SimpleNamespace(name=n) for n in installed])
    with pytest.raises(oc.BackendError) as caught:
        oc.session_from_onnx(DEMO, providers=["cuda"])
    names = " ".join(installed).replace("_", "-")
    assert f"`pip uninstall -y {names}`, then `pip install onnxruntime-gpu`" in str(caught.value)
    assert ("one has overwritten the other" in str(caught.value)) == (len(installed) == 2)


@pytest.mark.skipif(importlib.util.find_spec("onnxruntime_qnn") is not None, reason="the plugin is installed")
def test_a_missing_plugin_goes_beside_onnxruntime():
    with pytest.raises(oc.BackendError, match=r"It is a plugin. Run `pip install onnxruntime-qnn`.$"):
        oc.compare(DEMO, DEMO, candidate_runner="qnn")


def test_the_cuda_libraries_of_pip_are_loaded_once_and_settings_reach_the_provider():
    runtime = mock.Mock(get_available_providers=lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"])
    backend = as_backend({"type": "cuda", "provider_options": {"device_id": 1}})
    for _ in range(2):
        chosen = load_providers(runtime, backend.all_providers)
    assert chosen == [("CUDAExecutionProvider", {"use_tf32": 0, "device_id": 1})]
    runtime.preload_dlls.assert_called_once_with()
