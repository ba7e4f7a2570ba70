"""A check reads its feeds as it goes, and a side is anything that runs."""

import weakref

import numpy as np
import pytest

import onnxchain as oc
from support import noise, parse, twins

RELU, ABS = twins("g (float[n, 64] x) => (float[n, 64] y) { y = @(x) }", "Relu", "Abs")


class Summing(oc.BaseRunner):
    """Adds up what it is fed."""

    def __init__(self, factor=1):
        super().__init__(prefix="summing")
        self.factor = factor

    def activate_impl(self):
        self.total = 0

    def get_input_metadata_impl(self):
        return oc.TensorMetadata().add("x", np.float32, (2, 64))

    def infer_impl(self, feed_dict):
        self.total = self.total * self.factor + feed_dict["x"]
        return {"y": self.total}


@pytest.mark.parametrize("is_golden", [False, True])
def test_only_a_few_feeds_are_alive_at_a_time(is_golden, tmp_path):
    made, alive = [], []

    def feeds():
        for seed in range(200):
            made.append(weakref.ref(x := noise(8, 64, seed=seed)))
            alive.append(sum(ref() is not None for ref in made))
            yield {"x": x}

    if is_golden:
        oc.compare_golden(tmp_path, RELU, update=True, inputs=feeds())
    result = oc.compare_golden(tmp_path, RELU) if is_golden else oc.compare(RELU, RELU, inputs=feeds())
    assert (result.verdict, len(result.feeds)) == ("pass", 200)
    assert max(alive) < 12


def test_a_late_feed_of_an_iterator_fails_and_is_located():
    feeds = ({"x": np.abs(noise(8, 64)) * (-1 if number == 50 else 1)} for number in range(60))
    result = oc.locate(RELU, ABS, inputs=feeds)
    assert (result.outputs["y"].feed, result.culprit.op_type) == (50, "Abs")


def test_a_stateful_runner_is_reset_before_it_repeats():
    assert oc.compare(Summing(), Summing())
    assert oc.compare(Summing(), Summing(0.5)).verdict == "mismatch"


def test_a_runner_is_a_side_beside_a_model():
    identity = parse("g (float[2, 64] x) => (float[2, 64] y) { y = Identity(x) }")
    assert oc.compare(identity, Summing(0))
    assert oc.compare(Summing(0), identity)
    assert oc.compare(oc.OnnxrtRunner(RELU), oc.ReferenceRunner(ABS)).verdict == "mismatch"


def test_auto_fp16_works_from_a_single_feed_file(tmp_path):
    model = parse("g (float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=noise(64, 64))
    np.savez(tmp_path / "feed.npz", x=noise(4, 64))
    assert oc.auto_fp16(model, tmp_path / "feed.npz") == oc.convert_to_fp16(model)
