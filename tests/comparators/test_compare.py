import numpy as np
import onnx
import pytest

import onnxchain as oc
from support import DEMO, noise, parse


def graph(body, inputs="float[n, 4] x", outputs="float[?, ?] y", **options):
    return parse(f"g ({inputs}) => ({outputs}) {{ {body} }}", **options)


RELU = graph("y = Relu(x)")
TWO = graph("h = Neg(x) y = Relu(h) z = Abs(x)", outputs="float[?, ?] y, float[?, ?] z")


def test_a_result_is_true_only_if_it_passed():
    assert oc.compare(RELU, graph("a = Abs(x) s = Add(x, a) y = Div(s, two)", two=np.float32(2)))
    result = oc.compare(RELU, graph("y = Abs(x)"))
    assert (bool(result), result.verdict, result.outputs["y"].feed) == (False, "mismatch", 0)


def test_outputs_pair_by_name():
    assert oc.compare(TWO, oc.onnx_from_bytes(oc.BytesFromOnnx(oc.ModifyOutputs(TWO, ["z", "y"]))))
    assert oc.compare(TWO, oc.RenameTensors(TWO, {"z": "other"})).verdict == "mismatch"


def test_only_an_output_that_a_step_dropped_may_be_missing():
    assert list(oc.compare(TWO, oc.ModifyOutputs(TWO, ["y"])).outputs) == ["y"]
    assert oc.compare(TWO, oc.modify_outputs(TWO, ["y"])).outputs["z"].verdict == "mismatch"


def test_a_part_is_judged_by_the_tensors_around_it():
    assert list(oc.compare(TWO, oc.ModifyOutputs(TWO, ["h"])).outputs) == ["h"]
    assert oc.compare(TWO, oc.ExtractSubgraph(TWO, ["h"], ["y"]))


def test_other_inputs_are_a_mismatch():
    result = oc.compare(RELU, graph("y = Relu(other)", "float[n, 4] other"))
    assert (result.verdict, "lacks 'other'" in result.reason) == ("mismatch", True)


def test_a_candidate_with_fixed_sizes_is_fed_those_and_a_warning_says_so():
    result = oc.compare(RELU, oc.SetInputShapes(RELU, {"x": [6, 4]}))
    assert result
    assert "fixes sizes of 'x'" in result.warnings[0]


def test_a_size_that_is_built_in_by_mistake_is_caught():
    assert oc.compare(RELU, graph("r = Relu(x) y = Reshape(r, s)", s=[2, -1])).verdict == "mismatch"


@pytest.mark.parametrize(
    ("body", "doubt"),
    [
        ("y = Slice(x, zero, zero)", "empty or NaN"),
        ("e = Exp(x) n = Neg(e) y = Sqrt(n)", "empty or NaN"),
        ("y = Sub(x, x)", "does not respond"),
    ],
)
def test_a_check_that_could_not_have_failed_is_inconclusive(body, doubt):
    model = graph(body, zero=[0])
    result = oc.compare(model, model)
    assert result.verdict == "inconclusive"
    assert doubt in result.reason
    assert "Supply real feeds" in result.reason


def test_a_difference_counts_even_where_the_reference_does_not_respond():
    assert oc.compare(graph("y = Sub(x, x)"), RELU).verdict == "mismatch"


def test_random_ops_get_the_same_seed_on_both_sides():
    noisy = graph("r = RandomNormalLike(x) y = Add(x, r)")
    assert oc.compare(noisy, graph("c = Identity(x) r = RandomNormalLike(c) y = Add(r, x)"))
    assert oc.compare(noisy, graph("r = RandomNormalLike(x) y = Sub(x, r)")).verdict == "mismatch"
    result = oc.compare(noisy, graph("other = RandomNormalLike(x) y = Add(x, other)"))
    assert (result.verdict, "differs from run to run" in result.reason) == ("inconclusive", True)


def test_other_sizes_are_tried_where_the_reference_refuses_the_usual_ones():
    model = graph("y = Det(x)", "float[n, s, t] x", "float[n] y")
    result = oc.compare(model, model)
    assert result
    assert "failed on the usual generated inputs" in result.warnings[0]
    assert "its error was" in result.warnings[0]


def test_the_default_tolerance_follows_the_lowest_precision():
    half = oc.ConvertToFp16(DEMO)
    assert {str(output.tolerance) for output in oc.compare(DEMO, half).outputs.values()} == {"fp16"}
    result = oc.compare(DEMO, half, tolerance={"hidden": "fp32"})
    assert [output.verdict for output in result.outputs.values()] == ["mismatch", "pass"]
    with pytest.raises(oc.InputError, match="Did you mean 'hidden'"):
        oc.compare(DEMO, half, tolerance={"hiden": "fp32"})
    with pytest.raises(oc.InputError, match="Did you mean 'rtol'"):
        oc.compare(DEMO, half, tolerance={"atol": 1, "rtl": 1})


def test_a_mask_ignores_padding():
    inputs, outputs = "float[b, s, 4] x, float[b, s] mask", "float[?, ?, ?] y"
    plain = graph("y = Relu(x)", inputs, outputs)
    zeroed = graph("m = Unsqueeze(mask, last) r = Relu(x) y = Mul(r, m)", inputs, outputs, last=[-1])
    assert [oc.compare(plain, zeroed, mask=mask).verdict for mask in (None, "mask")] == ["mismatch", "pass"]
    all_padding = {"x": noise(1, 2, 4), "mask": np.zeros((1, 2), np.float32)}
    assert oc.compare(plain, zeroed, mask="mask", inputs=all_padding).verdict == "inconclusive"


def test_minilm_with_one_layer_blinded_fails(minilm):
    model = onnx.load(minilm)
    readers = [node for node in model.graph.node if node.name.endswith(("query/MatMul", "key/MatMul"))]
    blinded = {node.input[1] for node in readers if "layer.3/" in node.name}
    assert len(blinded) == 2
    for tensor in (tensor for tensor in model.graph.initializer if tensor.name in blinded):
        tensor.raw_data = bytes(len(tensor.raw_data))
    assert oc.compare(minilm, model).verdict == "mismatch"


def test_a_model_for_audio_gets_enough_samples():
    model = graph("y = Conv(x, w)", "float[n, 1, samples] x", "float[?, ?, ?] y", w=noise(2, 1, 400))
    result = oc.compare(model, model)
    assert result
    assert min(shapes["x"][2] for shapes in result.feeds) >= 400


def test_a_fault_behind_any_combination_of_switches_is_found():
    def gated(a, b):
        body = f"n = Neg(x) p = {a}(a) q = {b}(b) both = And(p, q) y = Where(both, n, x)"
        return graph(body, "float[n, 4] x, bool a, bool b")

    plain = graph("y = Identity(x)", "float[n, 4] x, bool a, bool b")
    verdicts = {oc.compare(plain, gated(a, b)).verdict for a in ("Not", "Identity") for b in ("Not", "Identity")}
    assert verdicts == {"mismatch"}


@pytest.mark.parametrize("test", ["Equal(mode, k)", "Greater(mode, k)", "Greater(k, mode)", "LessOrEqual(mode, k)"])
def test_an_integer_that_chooses_a_branch_takes_both(test):
    def branching(yes, no):
        body = f"c = {test} p = {yes}(x) q = {no}(x) y = Where(c, p, q)"
        return graph(body, "float[n, 4] x, int64 mode", k=np.int64(500))

    assert not oc.compare(branching("Neg", "Abs"), branching("Exp", "Abs"))
    assert not oc.compare(branching("Neg", "Abs"), branching("Neg", "Exp"))


def test_a_leftover_of_lower_precision_does_not_loosen_the_check():
    body = "q, s, z = DynamicQuantizeLinear(x) r = Relu(x) y = Mul(r, k)"
    result = oc.compare(RELU, graph(body, k=np.float32(1.001), unused=np.float16(1)))
    assert (result.verdict, str(result.outputs["y"].tolerance)) == ("mismatch", "fp32")


def test_a_mask_spares_no_features_that_are_as_many_as_its_positions():
    def pooled(factors):
        return graph("y = Mul(x, k)", "float[n, 4] x, int64[n, s] mask", "float[n, 4] y", k=np.float32(factors))

    feed = {"x": noise(1, 4), "mask": np.array([[1, 1, 1, 0]])}
    assert not oc.compare(pooled([1, 1, 1, 1]), pooled([1, 1, 1, -5]), inputs=feed, mask="mask")


def test_what_makes_a_setting_idle_is_warned_of():
    feeds = ({"x": noise(2, 4)} for _ in range(2))
    result = oc.compare(RELU, RELU, inputs=oc.Inputs(feeds=feeds, dims={"n": 3}), tolerance=1e4)
    assert len(result.feeds) == 2
    assert result.warnings == (
        "real feeds are given, so these have no effect: dims",
        "under a relative L2 error of 10000, even an output of zeros passes",
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (lambda: {"candidate_runner": oc.ReferenceRunner}, "a type's name or a Backend"),
        (lambda: {"inputs": noise(2, 4)}, "a feed is a mapping"),
        (lambda: {"inputs": oc.Inputs(dims={"n": 2}, shapes={"x": [3, 4]})}, "has 3 for 'n', and dims has"),
        (lambda: {"inputs": oc.Inputs(ranges={"x": (-1e308, 1e308)})}, "the range of 'x'"),
    ],
)
def test_a_slip_in_the_arguments_is_named(options, cause):
    with pytest.raises(oc.InputError, match=cause):
        oc.compare(RELU, RELU, **options())


def test_a_dropped_outputs_name_counts_again_once_it_is_reused():
    cut = oc.FoldConstants(oc.ModifyOutputs(TWO, ["h", "z"]))
    assert oc.compare(TWO, oc.RenameTensors(cut, {"h": "y"})).verdict == "mismatch"


def test_the_rows_of_a_mask_differ_along_every_axis():
    def masked(body):
        return graph(f"{body} y = Mul(x, m)", "float[n, s, s] x, float[n, s, s] mask", "float[?, ?, ?] y", first=[0])

    assert not oc.compare(masked("m = Identity(mask)"), masked("m = Gather<axis = 1>(mask, first)"))


def test_two_quantized_models_that_differ_are_a_mismatch():
    def quantized(factor):
        body = "q, s, z = DynamicQuantizeLinear(x) d = DequantizeLinear(q, s, z) y = Mul(d, k)"
        return graph(body, k=np.float32(factor))

    assert not oc.compare(quantized(1), quantized(1)).warnings
    assert oc.compare(quantized(1), quantized(1.1)).verdict == "mismatch"


def test_an_integer_that_is_also_computed_with_gets_ordinary_values_too():
    def scaled(op):
        body = f"c = Greater(t, zero) f = Cast<to = 1>(t) a = Abs(f) p = {op}(a) m = Mul(x, p) y = Add(m, x) z = Not(c)"
        return graph(body, "float[n, 4] x, int64[1] t", zero=[0])

    assert not oc.compare(scaled("Identity"), scaled("Sqrt"))


def test_a_mask_applies_despite_a_stale_length_and_warns_where_it_fits_nothing():
    def padded(value):
        body = "m = Cast<to = 9>(mask) y = Where(m, x, k)"
        return graph(body, "float[n, s] x, int64[n, s] mask", "float[1, 7] y", k=np.float32(value))

    assert oc.compare(padded(0), padded(1), mask="mask")
    summed = graph("y = ReduceSum(x)", "float[n, s] x, int64[n, s] mask")
    assert oc.compare(summed, summed, mask="mask").warnings == ("the mask 'mask' fits no output",)
