import numpy as np
import pytest

from onnxchain import InputError, Tolerance
from onnxchain.comparators.metrics.tolerance import PRESETS, parse_tolerances
from onnxchain.comparators.metrics.values import compare_values
from support import noise

ANYTHING = Tolerance(rel_l2=1e9)
NAN, INF = np.nan, np.inf


def verdict(reference, candidate, tolerance=PRESETS["fp32"], keep=None):
    return compare_values(reference, candidate, tolerance, keep).verdict


@pytest.mark.parametrize(
    ("reference", "candidate"),
    [
        (np.ones((3, 1)), np.ones(3)),
        (np.array(1.0), np.ones(1)),
        (np.ones((0, 4)), np.ones((1, 4))),
        (np.array([200000]), np.array([200001])),
        (np.array([2**62]), np.array([2**62 + 1])),
        (np.uint8([0]), np.uint8([255])),
        (np.int8([-1]), np.uint8([255])),
        (np.array([True]), np.array([1.0])),
        (np.array([1]), np.array([1.0])),
        (np.array(["a"]), np.array(["b"], object)),
        (np.array([NAN]), np.array([0.0])),
        (np.array([0.0]), np.array([NAN])),
        (np.array([INF]), np.array([-INF])),
        (np.array([INF]), np.array([1e308])),
        ([np.ones(1)], [np.ones(1), np.ones(1)]),
        ([np.ones(1)], np.ones((1, 1))),
        ([{"a": 1.0}], [{"b": 1.0}]),
        (None, np.ones(1)),
    ],
)
def test_these_differ_under_every_tolerance(reference, candidate):
    assert verdict(reference, candidate, ANYTHING) == "mismatch"
    assert verdict(reference, reference) == "pass"


def test_nan_in_the_same_place_passes_with_a_warning_and_hides_nothing():
    assert "NaN" in compare_values(np.array([NAN, 1, INF]), np.array([NAN, 1, INF]), PRESETS["fp32"]).warnings[0]
    assert verdict(np.array([NAN, 1, INF]), np.array([NAN, 2, INF])) == "mismatch"


def test_one_broken_token_among_thousands_fails():
    reference = noise(8, 8000, 16)
    candidate = reference.copy()
    candidate[3, 77] *= 1.2
    result = compare_values(reference, candidate, PRESETS["fp16"])
    assert result.rel_l2 < 5e-3
    assert result.reason.startswith("row [3, 77]")


def test_rounding_in_rows_that_are_near_zero_by_chance_passes():
    reference = noise(10_000, 1)
    assert verdict(reference, reference + 1e-6 * noise(10_000, 1, seed=1)) == "pass"


def test_a_fill_value_does_not_drown_other_errors():
    reference = np.float32([[-1e9, 1, 2, 3]])
    assert verdict(reference, np.float32([[-1e9, 1, 2, 4]])) == "mismatch"
    assert verdict(reference, np.float32([[0, 1, 2, 3]])) == "mismatch"


@pytest.mark.parametrize("scale", [1e-300, 1e-20, 1e300])
def test_the_scale_of_the_values_does_not_matter(scale):
    reference = noise(4, 8).astype(np.float64) * scale
    assert [verdict(reference, reference * factor) for factor in (1 + 1e-6, 1.01, 0)] == [
        "pass",
        "mismatch",
        "mismatch",
    ]


def test_each_limit_that_is_given_holds():
    reference, candidate = np.array([1.0, 100.0]), np.array([1.1, 100.0])
    limits = [{"atol": 0.2}, {"atol": 0.05}, {"rtol": 0.2}, {"rtol": 0.05}, {"cosine": 0.99}, {"cosine": 1}]
    assert [verdict(reference, candidate, Tolerance(**one)) for one in limits] == ["pass", "mismatch"] * 3


def test_masked_positions_are_ignored():
    reference, keep = noise(2, 3, 4), np.array([[1, 1, 1], [1, 1, 0]], bool)
    candidate = np.where(keep[..., None], reference, NAN)
    assert (verdict(reference, candidate, keep=keep), verdict(reference, candidate)) == ("pass", "mismatch")


@pytest.mark.parametrize("given", ["fp17", "nan", -1, {"atol": "x"}, {}, {"cosine": 0}])
def test_a_tolerance_that_could_not_fail_or_be_read_is_refused(given):
    with pytest.raises(InputError):
        parse_tolerances(given)


@pytest.mark.parametrize("mask", [-1e4, -1e5, -1e9, np.finfo(np.float32).min / 2])
@pytest.mark.parametrize("size", [1, 60])
def test_masks_that_are_added_to_logits_and_to_each_other_hide_no_error(mask, size):
    masks = (np.triu(np.ones((32, 32)), 1) + (np.arange(32) > 28)).astype(np.float32) * np.float32(mask)
    logits = size * noise(32, 32)
    assert verdict(logits + masks, logits * np.float32(1 + 1e-6) + masks) == "pass"
    assert verdict(logits + masks, logits * np.float32(1.001) + masks) == "mismatch"


def test_each_tier_of_fills_is_judged_apart_but_peaks_of_the_data_are_not():
    data = np.float32([[0.5, 2e4, 3e4, -3e38]])
    assert verdict(data, data * np.float32([1, 2, 2, 1])) == "mismatch"
    spectrum = np.float32([[1e-3, 1.3e5, -2e-3, 9e4]])
    assert verdict(spectrum, spectrum * np.float32([-1, 1, 2, 1])) == "pass"
