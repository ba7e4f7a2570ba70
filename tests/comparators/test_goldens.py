import itertools
import json
import os

import ml_dtypes
import numpy as np
import pytest

from onnxchain import InputError, Inputs, ModifyOutputs, Verdict, compare_golden
from onnxchain.comparators.golden_files import read_golden
from support import DEMO, assert_same_value, command, noise, parse, python, save


def scale(factor):
    return parse("g (float[N, 4] x) => (float[N, 4] y) { y = Mul(x, k) }", k=np.float32(factor))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_a_golden_is_made_only_on_request_and_then_catches_a_change(tmp_path):
    config, golden = tmp_path / "p.yaml", tmp_path / "goldens" / "m"
    config.write_text("checks: [{golden: goldens/m, candidate: m.onnx}]")
    save(scale(2), tmp_path / "m.onnx")
    missing = command("run", config)
    assert (missing.exit_code, golden.parent.exists()) == (2, False)
    assert "--update-goldens" in missing.stderr
    assert "the golden was updated" in command("run", config, "--update-goldens").stdout
    stored = contents(golden)
    manifest = json.loads(stored["golden.json"])
    assert (manifest["format"], len(manifest["origin"]["model_sha256"])) == (1, 64)
    assert manifest["origin"]["versions"]["backend"].startswith("onnxruntime 1.")
    assert command("run", config).exit_code == 0
    assert command("run", config, "--update-goldens").exit_code == 0
    save(scale(2.01), tmp_path / "m.onnx")
    assert command("run", config).exit_code == 1
    assert contents(golden) == stored


def test_an_update_records_the_first_candidate_and_judges_the_others_by_it(tmp_path):
    save(scale(2), tmp_path / "a.onnx"), save(scale(3), tmp_path / "b.onnx")
    (tmp_path / "p.yaml").write_text("checks: [{golden: g, candidate: a.onnx}, {golden: ./g/, candidate: b.onnx}]")
    assert command("run", tmp_path / "p.yaml", "--update-goldens").exit_code == 1
    assert compare_golden(tmp_path / "g", scale(2))


def test_a_lost_output_fails_and_a_new_one_is_mentioned(tmp_path):
    fewer = ModifyOutputs(DEMO, ["hidden"])
    compare_golden(tmp_path, DEMO, update=True)
    assert compare_golden(tmp_path, fewer).outputs["attention"].verdict is Verdict.MISMATCH
    compare_golden(tmp_path, fewer, update=True)
    assert "the golden lacks them: 'attention'" in compare_golden(tmp_path, DEMO).warnings[0]


def test_the_stored_feeds_are_used_whatever_is_asked_for_now(tmp_path):
    compare_golden(tmp_path, scale(2), update=True, inputs=Inputs(dims={"N": 5}, seed=3))
    assert not compare_golden(tmp_path, scale(2), inputs=Inputs(dims={"N": 5}, seed=3)).warnings
    result = compare_golden(tmp_path, scale(2), inputs=Inputs(dims={"N": 9}))
    assert (result.seed, result.feeds[0]["x"]) == (3, (5, 4))
    assert "other inputs" in result.warnings[0]


@pytest.mark.parametrize("factor", [0, np.nan])
def test_a_golden_that_shows_nothing_never_passes_nor_replaces_one(tmp_path, factor):
    compare_golden(tmp_path / "empty", scale(factor), update=True)
    assert compare_golden(tmp_path / "empty", scale(factor)).verdict is Verdict.INCONCLUSIVE
    compare_golden(tmp_path / "good", scale(2), update=True)
    assert not compare_golden(tmp_path / "good", scale(factor), update=True).golden_updated
    assert compare_golden(tmp_path / "good", scale(2))


def test_noise_is_compared_only_on_the_backend_that_drew_it(tmp_path):
    model = parse("g (float[8] x) => (float[8] y) { n = RandomNormalLike(x) y = Add(x, n) }")
    compare_golden(tmp_path, model, update=True, inputs=Inputs(seed=5))
    assert compare_golden(tmp_path, model)
    assert compare_golden(tmp_path, model, runner="reference").verdict is Verdict.INCONCLUSIVE


def test_every_kind_of_value_is_stored_exactly(tmp_path):
    model = parse(
        """g (bfloat16[2] h, string[2] s, seq(float[N]) q, bool b)
        => (bfloat16[2] h2, string[2] s2, seq(float[N]) q2, bool b2)
        { h2 = Identity(h) s2 = Identity(s) q2 = Identity(q) b2 = Not(b) }"""
    )
    feed = {
        "h": noise(2).astype(ml_dtypes.bfloat16),
        "s": np.array(["ünï\0", ""], object),
        "q": [noise(0), noise(3)],
        "b": np.array(True),
    }
    assert compare_golden(tmp_path, model, update=True, inputs=feed, runner="reference")
    assert compare_golden(tmp_path, model, runner="reference")
    for name, value in read_golden(tmp_path).baseline.head[0].feed.items():
        assert_same_value(value, feed[name], 0, 0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 2}, "goldens of format 1, not 2"),
        ({"cases": []}, "damaged"),
        ({"sha256": "../" * 30}, "damaged"),
        ({"preset": None}, "damaged"),
        (None, "is not the file that was stored"),
    ],
)
def test_a_damaged_golden_is_bad_input(tmp_path, change, message):
    compare_golden(tmp_path, scale(2), update=True)
    manifest = tmp_path / "golden.json"
    if change:
        manifest.write_text(json.dumps(json.loads(manifest.read_text()) | change))
    else:
        next(tmp_path.glob("*.npz")).write_bytes(b"version https://git-lfs")
    with pytest.raises(InputError, match=message):
        compare_golden(tmp_path, scale(2))


def test_a_first_update_that_dies_leaves_no_golden_and_then_no_litter(tmp_path):
    script = f"""if True:
        import os, onnxchain
        real = os.replace
        os.replace = lambda old, new: os._exit(9) if new.name == "golden.json" else real(old, new)
        onnxchain.compare_golden({str(tmp_path)!r}, {str(DEMO)!r}, update=True)"""
    assert python("-c", script).returncode == 9
    assert contents(tmp_path)
    with pytest.raises(InputError, match="there is no golden"):
        compare_golden(tmp_path, DEMO)
    assert not contents(tmp_path)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.posix
def test_an_update_that_dies_at_any_step_leaves_one_whole_golden_and_then_no_litter(tmp_path):
    def update_until(step):
        calls = itertools.count()
        for name in ("replace", "unlink", "fsync"):
            real = getattr(os, name)
            setattr(os, name, lambda *a, real=real, **k: os._exit(9) if next(calls) == step else real(*a, **k))
        compare_golden(tmp_path, scale(3), update=True, runner="reference")

    survivors = []
    for step in itertools.count():
        compare_golden(tmp_path, scale(2), update=True)
        if not (pid := os.fork()):
            try:
                update_until(step)
            finally:
                os._exit(0)
        was_killed = os.waitpid(pid, 0)[1]
        (survivor,) = [factor for factor in (2, 3) if compare_golden(tmp_path, scale(factor))]
        survivors.append(survivor)
        assert sorted(path.suffix for path in tmp_path.iterdir()) == [".json", ".npz"]
        if not was_killed:
            break
    assert survivors == sorted(survivors)
    assert min(survivors.count(2), survivors.count(3)) > 1


def test_real_feeds_that_have_changed_since_the_recording_are_warned_of(tmp_path):
    model, file = parse("g (float[4] x) => (float[4] y) { y = Neg(x) }"), tmp_path / "feed.npz"
    np.savez(file, x=noise(4))
    compare_golden(tmp_path / "golden", model, update=True, inputs=file)
    assert not compare_golden(tmp_path / "golden", model, inputs={"x": noise(4)}).warnings
    np.savez(file, x=noise(4, seed=1))
    assert "other inputs" in compare_golden(tmp_path / "golden", model, inputs=file).warnings[0]
