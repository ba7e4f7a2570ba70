import itertools
import logging
import re
import time
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
from onnx import numpy_helper

import onnxchain as oc
from decoders import decoder, prompts
from onnxchain.comparators.reference.baseline import Baseline, Sample
from onnxchain.comparators.tuning import meter, search
from onnxchain.loaders.sources import to_graph
from onnxchain.runners.side import ModelSide
from support import kernels, noise, ops, parse

WIDTH = 128


def layers(fragile=None):
    """Six residual layers. The `fragile` one has a huge weight in each column, on an input that is always zero."""
    weights = {f"w{i}": noise(WIDTH, WIDTH, seed=i) / 24 for i in range(6)}
    for weight in weights.values():
        weight[:, 0] = 0
    if fragile is not None:
        weights[f"w{fragile}"][0, 1:] = 3
    body = " ".join(f"[layer{i}] m{i} = MatMul(x{i}, w{i}) x{i + 1} = Add(x{i}, m{i})" for i in range(6))
    return parse(f"g (float[N, {WIDTH}] x0) => (float[N, {WIDTH}] x6) {{ {body} }}", **weights)


def feeds(count=12, seed=0):
    rows = [noise(32, WIDTH, seed=seed + i) for i in range(count)]
    for row in rows:
        row[:, 0] = 0
    return [{"x0": row} for row in rows]


@pytest.fixture
def notes(caplog):
    with caplog.at_level(logging.INFO, "onnxchain"):
        yield caplog


def timed_as(monkeypatch, ratio):
    """The outcome of a test must not depend on how busy the machine is."""

    def seconds(timed, by_cpu_time):
        return 1 if set(ops(timed[0].graph.to_onnx())) <= {"MatMul", "Add"} else ratio

    def in_turns(rival, timed, *limits, **options):
        return SimpleNamespace(ratio=seconds(timed, True) / seconds(rival, True))

    monkeypatch.setattr(meter, "measure_seconds", seconds)
    monkeypatch.setattr(meter, "measure_latency", in_turns)


def test_it_holds_the_tolerance_on_other_feeds_and_reports_what_it_did(notes, monkeypatch):
    timed_as(monkeypatch, 0.5)
    result = oc.auto_quantize(layers(), feeds(), {"mean_cosine": 0.999})
    assert oc.compare(layers(), result, inputs=feeds(seed=50), tolerance={"mean_cosine": 0.999})
    for text in ("chose static int8", "6 feeds not used for tuning", "6 quantized kernels", "% of its limit"):
        assert text in notes.text


def test_only_the_harmful_layer_is_raised(notes):
    result = oc.auto_quantize(layers(fragile=3), feeds(), {"mean_cosine": 0.99}, goal="size")
    assert oc.compare(layers(fragile=3), result, inputs=feeds(seed=50), tolerance={"mean_cosine": 0.99})
    assert "kept 'layer3' with 8-bit weights" in notes.text
    assert "chose 4-bit weights for 5 of 6" in notes.text
    assert result.ByteSize() < layers().ByteSize() / 5


def test_it_fails_rather_than_exceed_the_tolerance():
    with pytest.raises(oc.MismatchError, match="cannot reach the tolerance"):
        oc.auto_quantize(layers(), feeds(), 1e-6, goal="size")


def test_it_fails_rather_than_return_a_slower_model(monkeypatch):
    timed_as(monkeypatch, 1.3)
    with pytest.raises(oc.StepError, match=r"1\.30 times as long"):
        oc.auto_quantize(layers(), feeds(), {"mean_cosine": 0.99})


def test_the_budget_ends_the_search():
    assert "MatMulNBits" in ops(oc.auto_quantize(layers(), feeds(), {"mean_cosine": 0.9}, goal="size", budget=1e-3))
    with pytest.raises(oc.MismatchError, match="within the budget"):
        oc.auto_quantize(layers(fragile=3), feeds(), {"mean_cosine": 0.99}, goal="size", budget=1e-3)


def test_openvino_runs_its_form_in_integers(notes, monkeypatch):
    pytest.importorskip("openvino")
    timed_as(monkeypatch, 0.5)
    assert "QuantizeLinear" in ops(oc.auto_quantize(layers(), feeds(), {"mean_cosine": 0.999}, target="openvino"))
    assert "openvino runs 6 quantized kernels" in notes.text


def test_tensorrt_gets_symmetric_activations_and_builds_them(notes, monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    timed_as(monkeypatch, 0.5)
    result = oc.auto_quantize(layers(), feeds(), {"mean_cosine": 0.999}, target="tensorrt")
    stored = {tensor.name: numpy_helper.to_array(tensor) for tensor in result.graph.initializer}
    zeros = [stored[node.input[2]] for node in result.graph.node if node.op_type == "QuantizeLinear"]
    assert [(zero.dtype, zero.item()) for zero in zeros] == [(np.int8, 0)] * 6
    assert re.search("tensorrt builds the result|speed-up of 2.00 on tensorrt", notes.text)


def test_a_decoder_gets_weights_alone_and_holds_its_tolerance_on_the_cache(notes):
    result = oc.auto_quantize(decoder(), prompts(16), {"kl": 0.02}, goal="size")
    assert "MatMulNBits" in ops(result)
    assert "QuantizeLinear" not in ops(result)
    assert oc.compare(decoder(), result, inputs=prompts(40)[16:], tolerance={"kl": 0.03}).cache


def test_both_branches_of_a_merged_decoder_are_quantized():
    result = oc.auto_quantize(decoder(merged=True), prompts(16), {"kl": 0.2}, goal="size")
    assert ops(result).count("MatMulNBits") == 6
    assert oc.compare(decoder(merged=True), result, inputs=prompts(40)[16:], tolerance={"kl": 0.3})


def test_a_convolutional_network_is_quantized_statically_and_timed_for_real(notes):
    body = " ".join(f"c{i} = Conv<pads = [1, 1, 1, 1]>(x{i}, w{i}) x{i + 1} = Relu(c{i})" for i in range(3))
    weights = {f"w{i}": noise(64, 64, 3, 3, seed=i) / 17 for i in range(3)}
    model = parse(f"g (float[1, 64, 28, 28] x0) => (float[1, 64, 28, 28] x3) {{ {body} }}", **weights)
    images = [{"x0": noise(1, 64, 28, 28, seed=seed)} for seed in range(8)]
    try:
        result = oc.auto_quantize(model, images, {"psnr": 30})
    except oc.StepError as error:  # whether int8 is faster depends on the CPU
        notes.records.append(logging.makeLogRecord({"msg": str(error)}))
    else:
        assert kernels(result).count("QLinearConv") == 3
    assert "Trying static int8" in notes.messages
    assert "Trying dynamic int8" not in notes.messages
    assert any(re.search(r"speed-up of [1-9]|takes [1-9][\d.]+ times as long", text) for text in notes.messages)


def test_a_slow_machine_gives_the_same_model(monkeypatch):
    usual = oc.auto_quantize(layers(fragile=3), feeds(), {"mean_cosine": 0.99}, goal="size")
    monkeypatch.setattr(search, "time", SimpleNamespace(monotonic=itertools.count(step=1000).__next__))
    assert oc.auto_quantize(layers(fragile=3), feeds(), {"mean_cosine": 0.99}, goal="size") == usual


@pytest.mark.posix
def test_time_spent_waiting_for_a_core_does_not_count(monkeypatch):
    run = oc.OnnxrtRunner.infer_impl

    def waiting(self, feed):
        time.sleep(0.03 if self.sess.get_modelmeta().description else 0)
        return run(self, feed)

    monkeypatch.setattr(oc.OnnxrtRunner, "infer_impl", waiting)
    delayed = layers()
    delayed.doc_string = "waits"
    original = ModelSide("", to_graph(layers()), oc.OnnxrtBackend())
    timer = meter.Meter(original, original.backend, Baseline([Sample(feeds(1)[0], {})]))
    assert timer.measure(to_graph(delayed)).seconds < 0.015


def test_the_runner_computes_the_float_model():
    loaded = []

    @dataclass(frozen=True)
    class Counting(oc.OnnxrtBackend):
        def runner(self, model, feeds):
            loaded.append(self)
            return super().runner(model, feeds)

    for step, arguments in [
        (oc.auto_quantize, {"goal": "size"}),
        (oc.quantize_weights, {}),
        (oc.quantize_static, {}),
        (oc.auto_fp16, {}),
    ]:
        loaded.clear()
        step(layers(), inputs=feeds(4), runner=Counting(), **arguments)
        assert loaded, step.__name__


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({}, "real feeds"), ({"inputs": feeds(1)}, "at least two"), ({"goal": "both"}, "goal"), ({"budget": 0}, "budget")],
)
def test_bad_input_names_its_cause(arguments, message):
    with pytest.raises(oc.InputError, match=message):
        oc.auto_quantize(layers(), **arguments)
