"""Each step writes the form of its target, whether or not that is installed."""

import json

import numpy as np
import onnx
import pytest

import onnxchain as oc
import small_models
from onnxchain.runner_types import PROVIDERS
from support import DEMO, command, first_output, noise, ops, parse, relative_error, save


def table(width):
    graph = f"g (int64[B, S] ids) => (float[B, S, {width}] y) {{ y = Gather(table, ids) }}"
    return parse(graph, table=noise(64, width))


def stored(model, op, position):
    tensors = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    return [tensors[node.input[position]] for node in model.graph.node if node.op_type == op]


@pytest.mark.parametrize("target", [*PROVIDERS, "web", "tensorrt"])
def test_every_step_takes_every_target(target):
    model, feeds = small_models.encoder(1), small_models.feeds("encoder", 2)
    wanted = first_output(model, **feeds[0])
    steps = oc.Fuse(model, target), oc.QuantizeWeights(model, target=target, inputs=feeds)
    for step, limit in zip((*steps, oc.QuantizeStatic(model, feeds, target=target)), (1e-5, 0.2, 0.1), strict=True):
        assert relative_error(wanted, first_output(step(), **feeds[0])) < limit


@pytest.mark.parametrize(("target", "has_own_attention"), [("cuda", True), ("webgpu", False), ("coreml", False)])
def test_attention_is_fused_only_where_the_target_runs_it(target, has_own_attention):
    assert ("MultiHeadAttention" in ops(oc.fuse(small_models.encoder(1), target))) == has_own_attention


def test_tensorrt_as_a_provider_gets_the_form_of_tensorrt():
    model, target = small_models.encoder(1), {"providers": ["tensorrt", "cuda"]}
    assert (result := oc.quantize_weights(model, target=target)) == oc.quantize_weights(model, target="tensorrt")
    assert {a.i for node in result.graph.node for a in node.attribute if a.name == "block_size"} == {64}


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("width", [48, 96, 128, 160])
def test_a_table_has_zero_points_that_fill_their_bytes(width, bits):
    model = oc.quantize_weights(table(width), bits=bits)
    (scales,), (zeros,) = (stored(model, "GatherBlockQuantized", position) for position in (2, 3))
    assert scales.shape[1] in (zeros.shape[1], 2 * zeros.shape[1])
    assert oc.inspect(model).oldest_onnxruntime.version == "1.23"


@pytest.mark.parametrize(
    ("target", "most"), [("onnxruntime", 63), ("openvino", 63), ({"vnni": True}, 127), ("cuda", 127), ("web", 127)]
)
def test_the_target_and_not_this_cpu_decides_the_bits_of_weights(target, most):
    model = oc.quantize_static(small_models.cnn(1), small_models.feeds("cnn", 2), target=target)
    weights = (onnx.numpy_helper.to_array(t) for t in model.graph.initializer if t.data_type == t.INT8)
    assert max(np.abs(weight).max() for weight in weights) == most


def test_an_npu_gets_16_bit_activations_and_integer_inputs_and_outputs(tmp_path):
    model, feeds = small_models.cnn(), small_models.feeds("cnn")
    result = oc.verify(oc.QuantizeStatic(model, feeds[:4], target="qnn"), inputs=feeds[4:])
    ports = (*result.graph.input, *result.graph.output)
    assert {port.type.tensor_type.elem_type for port in ports} == {onnx.TensorProto.UINT16}
    assert (ops(result).count("QuantizeLinear"), result.graph.node[-1].op_type) == (8, "QuantizeLinear")
    given, taken = json.loads(result.metadata_props[0].value).values()
    codes = np.rint(feeds[7]["image"] / given["scale"] + given["zero_point"]).astype(np.uint16)
    values = (first_output(result, image=codes).astype(float) - taken["zero_point"]) * taken["scale"]
    narrow = oc.quantize_static(model, feeds[:4])
    wanted = first_output(model, **feeds[7])
    assert relative_error(wanted, values) < relative_error(wanted, first_output(narrow, **feeds[7])) / 2
    oc.compare_golden(tmp_path / "golden", model, inputs=feeds, update=True)
    assert oc.compare_golden(tmp_path / "golden", result)


def test_a_fault_behind_integer_inputs_is_found_and_located():
    model, feeds = small_models.cnn(), small_models.feeds("cnn")
    wrong = small_models.cnn()
    next(node for node in wrong.graph.node if node.output == ["d1"]).op_type = "Sub"
    result = oc.locate(model, oc.QuantizeStatic(wrong, feeds, integer_io=True), inputs=feeds)
    assert result.verdict == "mismatch"
    assert result.culprit


def test_only_what_is_quantized_anyway_becomes_an_integer():
    model = parse(
        """g (float[1, 8, 8, 16] x, float[1] gain) => (float[1, 16, 1, 1] pooled, float[1, 16, 8, 8] scaled) {
        t = Transpose<perm = [0, 3, 1, 2]>(x) c = Conv(t, w) pooled = GlobalAveragePool(c) scaled = Mul(c, gain) }""",
        w=noise(16, 16, 1, 1),
    )
    feeds = [{"x": noise(1, 8, 8, 16, seed=seed), "gain": noise(1, seed=seed)} for seed in range(8)]
    result = oc.verify(oc.QuantizeStatic(model, feeds, target="qnn"), inputs=feeds)
    ports = (*result.graph.input, *result.graph.output)
    assert [p.name for p in ports if p.type.tensor_type.elem_type == onnx.TensorProto.UINT16] == ["x", "pooled"]


def test_a_runner_takes_options_on_the_command_line(tmp_path):
    result = command("compare", DEMO, f"{DEMO}@onnxruntime: {{optimization_level: none, threads: 1}}")
    assert result.exit_code == 0, result.output
    assert command("inspect", DEMO, "--target", "onnxruntime: {isolate: true}").exit_code == 0
    for runner, message in [
        ("onnxruntime: {thread: 1}", "Did you mean 'threads'"),
        ("onnxruntime: {threads: 1", "not valid YAML"),
        ("cuda: {providers: [cpu]}", "cuda is one provider"),
        ("onnxruntime: {python: /no/such@place}", "neither an interpreter"),
    ]:
        result = command("compare", DEMO, f"{DEMO}@{runner}")
        assert (result.exit_code, message in result.stderr) == (2, True), result.stderr


@pytest.mark.parametrize(
    ("model", "version", "reason"),
    [
        (parse("g (float[2] x) => (float[2] y) { y = Neg(x) }", 13), "1.16", None),
        (parse("g (float[2] x) => (float[2] y) { y = Neg(x) }", 21), "1.18", "opset 21"),
        (parse("g (float[2] x) => (float[2] y) { y = Neg(x) }", 13, ir=11), "1.23", "IR version 11"),
        (parse("g (int8[2] x) => (int8[2] y) { y = Add(x, x) }", 14), "1.21", "Add with int8"),
        (parse("g (float[2] x) => (float[2] y) { y = com.microsoft.Zap(x) }", domains=["com.microsoft"]), None, "Zap"),
        (parse("g (float[2] x) => (float[2] y) { y = mine.Op(x) }", domains=["mine"]), "1.16", None),
    ],
)
def test_inspect_states_the_oldest_runtime(tmp_path, model, version, reason):
    assert oc.inspect(model).oldest_onnxruntime.version == version
    text = command("inspect", save(model, tmp_path / "m.onnx")).stdout.splitlines()[1]
    assert (version or "No known release") in text
    assert (reason or "nothing newer") in text


def test_a_table_that_old_runtimes_misread_needs_a_new_one():
    model = parse(
        """g (int64[N] ids) => (float[N, 96] y) {
        y = com.microsoft.GatherBlockQuantized<bits = 4, block_size = 32>(codes, ids, scales, zeros) }""",
        domains=["com.microsoft"],
        codes=np.zeros((4, 48), np.uint8),
        scales=noise(4, 3),
        zeros=np.zeros((4, 2), np.uint8),
    )
    assert oc.inspect(model).oldest_onnxruntime.version == "1.27"
