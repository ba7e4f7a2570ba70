"""Polygraphy's interface, held against Polygraphy itself where the two are meant to agree."""

import numpy as np
import pytest

import onnxchain
from onnxchain import (
    Comparator,
    CompareFunc,
    DataLoader,
    InputError,
    IterationResult,
    OnnxrtRunner,
    PostprocessFunc,
    ReferenceRunner,
    RunResults,
    SessionFromOnnx,
    TensorMetadata,
    Verdict,
    compare,
    compare_golden,
)
from support import noise, parse, save

MODEL = parse("g (float[N, 6] x, int64[N] i) => (float[N, 6] y, int64[N] j) { y = Exp(x) j = Neg(i) }")


@pytest.fixture
def theirs():
    return pytest.importorskip("polygraphy.comparator")


def results(*outputs, library=onnxchain):
    made = library.RunResults()
    for number, each in enumerate(outputs):
        made.add([each], runner_name=f"r{number}")
    return made


@pytest.mark.parametrize("use_subprocess", [False, True])
def test_a_script_runs_compares_and_validates(use_subprocess):
    runners = [OnnxrtRunner(SessionFromOnnx(MODEL), name="ort"), ReferenceRunner(MODEL, name="ref")]
    shapes = TensorMetadata().add("x", None, (3, 6)).add("i", None, (3,))
    loader = DataLoader(iterations=2, input_metadata=shapes, val_range={"i": (5, 9)})
    run = Comparator.run(runners, data_loader=loader, warm_up=1, use_subprocess=use_subprocess)
    assert run["ort"][1]["y"].shape == (3, 6)
    assert run["ref"][0]["j"].max() <= -5
    accuracy = Comparator.compare_accuracy(run, compare_func=CompareFunc.simple(atol=1e-6))
    assert accuracy
    assert accuracy[0].stats(("ort", "ref")) == (2, 0, 2)
    assert accuracy["ort", "ref"][0]["y"].max_absdiff < 1e-6
    assert Comparator.validate(run)
    ranked = Comparator.postprocess(run, PostprocessFunc.top_k({"y": 2}))
    assert ranked["ort"][0]["y"].shape == (3, 2)
    assert Comparator.compare_accuracy(ranked, compare_func=CompareFunc.indices())


def test_a_generator_of_feeds_serves_every_runner():
    feeds = ({"x": noise(1, 6, seed=seed), "i": np.array([seed])} for seed in range(3))
    assert [len(each) for each in Comparator.run([OnnxrtRunner(MODEL), OnnxrtRunner(MODEL)], feeds).values()] == [3, 3]


@pytest.mark.parametrize("statistic", ["elemwise", "max", "mean", "median", "quantile"])
def test_simple_decides_as_polygraphy_does(theirs, statistic):
    verdicts = set()
    for seed in range(40):
        random = np.random.default_rng(seed)
        a = noise(30, seed=seed)
        b = a + noise(30, seed=seed + 99) * np.float32(10 ** random.uniform(-5, -2))
        options = {"atol": 10 ** random.uniform(-5, -3), "rtol": {"y": 1e-3}, "check_error_stat": statistic}
        ours = bool(CompareFunc.simple(**options)({"y": a}, {"y": b})["y"])
        pair = theirs.IterationResult({"y": a}), theirs.IterationResult({"y": b})
        assert ours == bool(theirs.SimpleCompareFunc(**options)(*pair)["y"]), seed
        verdicts.add(ours)
    assert verdicts == {True, False}


def test_top_k_indices_and_the_data_loader_agree_with_polygraphy(theirs):
    for seed in range(20):
        values = [noise(2, 8, seed=seed), noise(2, 8, seed=seed) + noise(2, 8, seed=seed + 99) / 4]
        ours = [PostprocessFunc.top_k(5)(IterationResult({"y": v})) for v in values]
        wanted = [theirs.TopKPostprocessFunc(5)(theirs.IterationResult({"y": v})) for v in values]
        np.testing.assert_array_equal(ours[0]["y"], wanted[0]["y"])
        for slack in (0, 1, 2):
            got = CompareFunc.indices(slack)(*ours)["y"]
            assert bool(got) == bool(theirs.IndicesCompareFunc(slack)(*wanted)["y"])
    from polygraphy.common import TensorMetadata as Theirs

    ours, wanted = (
        loader(3, 2, metadata().add("x", np.float32, (2, 3)).add("i", np.int64, (4,)), (-2, 7))[1]
        for loader, metadata in ((DataLoader, TensorMetadata), (theirs.DataLoader, Theirs))
    )
    for name in ("x", "i"):
        np.testing.assert_array_equal(ours[name], wanted[name], strict=True)


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"y": noise(2), "z": noise(2)}, {"y": noise(2)}),
        ({"y": noise(3, 1)}, {"y": noise(3)}),
        ({"y": np.array([200000])}, {"y": np.array([200001])}),
        ({"y": np.array([np.nan])}, {"y": np.array([np.nan])}),
        ({"y": np.array([np.inf])}, {"y": np.array([np.inf])}),
        ({}, {}),
    ],
)
def test_what_is_no_match(one, other):
    assert not Comparator.compare_accuracy(results(one, other))


def test_nothing_to_compare_is_no_pass_and_validate_finds_what_it_is_asked_to():
    run = results({"y": [np.array([np.inf])]})
    with pytest.raises(InputError, match="two runners"):
        Comparator.compare_accuracy(run)
    assert Comparator.validate(run)
    assert not Comparator.validate(run, check_inf=True)
    assert not Comparator.validate(results({"y": np.array([np.nan])}))


def test_files_that_polygraphy_saved_are_feeds_and_goldens(theirs, tmp_path):
    from polygraphy.backend import onnxrt

    inputs, outputs = str(tmp_path / "in.json"), str(tmp_path / "out.json")
    runner = onnxrt.OnnxrtRunner(onnxrt.SessionFromOnnx(str(save(MODEL, tmp_path / "m.onnx"))), name="p")
    theirs.Comparator.run([runner], theirs.DataLoader(iterations=2), save_inputs_path=inputs, save_outputs_path=outputs)
    assert len(compare(MODEL, MODEL, inputs=inputs).feeds) == 2
    assert compare_golden(outputs, MODEL, inputs=inputs)
    wrong = parse("g (float[N, 6] x, int64[N] i) => (float[N, 6] y, int64[N] j) { y = Abs(x) j = Neg(i) }")
    assert compare_golden(outputs, wrong, inputs=inputs, update=True).verdict is Verdict.MISMATCH
    with pytest.raises(InputError, match="outputs for 2 feeds, but 0 are given"):
        compare_golden(outputs, MODEL)
    with pytest.raises(InputError, match="holds no feeds"):
        compare(MODEL, MODEL, inputs=outputs)
    RunResults.load(outputs).save(tmp_path / "again.json")
    assert theirs.RunResults.load(str(tmp_path / "again.json")) == theirs.RunResults.load(outputs)


def test_pickled_tensors_are_refused(tmp_path):
    (tmp_path / "in.json").write_text('[{"x": {"tensor": "AAAA", "polygraphy_class": "Tensor"}}]')
    with pytest.raises(InputError, match="pickled"):
        compare(MODEL, MODEL, inputs=tmp_path / "in.json")


@pytest.mark.parametrize(
    ("function", "figure"),
    [("L2", "l2_norm"), ("CosineSimilarity", "cosine_similarity"), ("Psnr", "psnr"), ("Snr", "snr")],
)
def test_the_functions_of_one_figure_agree_with_polygraphys(theirs, function, figure):
    for seed, (scale, shift) in enumerate([(0, 0), (1e-7, 0), (0.01, 0), (0.2, 0), (2, 0), (0.1, -9)]):
        first = {"y": noise(4, 9, seed=seed) + np.float32(shift)}
        second = {"y": first["y"] + np.float32(scale) * noise(4, 9, seed=99)}
        mine, other = (
            getattr(library, f"{function}CompareFunc")()(*map(library.IterationResult, (first, second)))["y"]
            for library in (onnxchain, theirs)
        )
        assert bool(mine) == bool(other)
        assert getattr(mine, figure) == pytest.approx(getattr(other, figure), rel=1e-4)
    compare_func = getattr(onnxchain, f"{function}CompareFunc")()
    for wrong in (first["y"].T, first["y"] * np.nan):
        assert not compare_func(first, {"y": wrong})["y"]
