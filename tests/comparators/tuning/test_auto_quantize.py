import logging

import pytest

import onnxchain as oc
from onnxchain.comparators.tuning import auto_quantize
from support import noise, ops, parse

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
    monkeypatch.setattr(auto_quantize._Meter, "_slowdown", lambda self, graph: ratio)


def test_it_holds_the_tolerance_on_other_feeds_and_reports_what_it_did(notes, monkeypatch):
    timed_as(monkeypatch, 0.5)
    result = oc.auto_quantize(layers(), feeds(), {"mean_cosine": 0.999})
    assert oc.compare(layers(), result, inputs=feeds(seed=50), tolerance={"mean_cosine": 0.999})
    for text in ("chose static int8", "6 feeds not used for tuning", "6 quantized kernels", "against a limit of 0.999"):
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


@pytest.mark.parametrize("target", ["openvino", "tensorrt"])
def test_other_targets_are_checked_on_their_backends(target, notes, monkeypatch):
    pytest.importorskip(target.replace("tensorrt", "tensorrt_rtx"))
    timed_as(monkeypatch, 0.5)
    assert "QuantizeLinear" in ops(oc.auto_quantize(layers(), feeds(), {"mean_cosine": 0.999}, target=target))
    assert "openvino runs 6 quantized kernels" in notes.text or target == "tensorrt"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({}, "real feeds"), ({"inputs": feeds(1)}, "at least two"), ({"goal": "both"}, "goal"), ({"budget": 0}, "budget")],
)
def test_bad_input_names_its_cause(arguments, message):
    with pytest.raises(oc.InputError, match=message):
        oc.auto_quantize(layers(), **arguments)
