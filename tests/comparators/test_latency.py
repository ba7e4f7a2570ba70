"""The runners here report made-up times, so no test depends on the machine's speed."""

from dataclasses import dataclass, field

import numpy as np
import pytest

from onnxchain import Backend, BaseRunner, InputError, Verdict, compare
from onnxchain.comparators import latency
from support import DEMO, command, noise, parse

MODEL = parse("g (float[2] x) => (float[2] y) { y = Identity(x) }")


class Clocked(BaseRunner):
    def __init__(self, seconds):
        super().__init__()
        self.seconds = seconds

    def infer_impl(self, feed_dict):
        self.inference_time = self.seconds()
        return {"y": feed_dict["x"]}


@dataclass(frozen=True)
class Timed(Backend):
    seconds: object
    sessions: list = field(default_factory=list)

    def runner(self, model, feeds):
        self.sessions.append(None)
        return Clocked(lambda: self.seconds(len(self.sessions)))


@pytest.fixture(autouse=True)
def one_pass_a_turn(monkeypatch):
    monkeypatch.setattr(latency, "_MAX_PASSES", 1)


def timed(reference, candidate):
    runners = {"reference_runner": Timed(reference), "candidate_runner": Timed(candidate)}
    return compare(MODEL, MODEL, inputs={"x": noise(2)}, max_slowdown=1.1, **runners)


def test_a_real_slowdown_fails_and_is_reported_with_its_spread():
    random = np.random.default_rng(0)
    result = timed(lambda _: random.lognormal(0, 0.1), lambda _: 1.4 * random.lognormal(0, 0.1))
    assert result.verdict is Verdict.MISMATCH
    assert 1.1 < result.latency.low < 1.4 < result.latency.high
    assert "max_slowdown is 1.1" in result.reason


@pytest.mark.parametrize("seed", range(15))
def test_noise_spikes_and_drift_alone_do_not_fail(seed):
    random, load = np.random.default_rng(seed), [1.0]

    def seconds(_):
        load[0] *= 1.01
        return load[0] * random.lognormal(0, 0.5) * (20 if random.random() < 0.1 else 1)

    assert timed(seconds, seconds)


def test_one_unlucky_session_does_not_fail():
    assert timed(lambda _: 1, lambda session: 2 if session == 2 else 1).latency.ratio == 1


def test_timing_that_cannot_decide_says_so():
    random = np.random.default_rng(0)
    assert "too noisy" in timed(lambda _: random.lognormal(0, 2), lambda _: random.lognormal(0, 2)).warnings[0]


def test_the_command_line_shows_the_ratio_and_refuses_a_senseless_limit():
    assert "times the reference's" in command("compare", DEMO, DEMO, "--max-slowdown", 1000).stdout
    with pytest.raises(InputError, match="max_slowdown must be"):
        compare(DEMO, DEMO, max_slowdown=0)
