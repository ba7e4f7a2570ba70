from dataclasses import dataclass

import numpy as np
import onnx
import pytest

from onnxchain import (
    ConvertToFp16,
    ExtractSubgraph,
    FoldConstants,
    InputError,
    Inputs,
    OnnxFromPath,
    OnnxrtBackend,
    RenameTensors,
    SaveOnnx,
    Transform,
    Verdict,
    diff,
    locate,
)
from onnxchain.comparators.locate.search import CulpritSearch
from onnxchain.errors import BackendError
from onnxchain.loaders.sources import to_graph
from onnxchain.runners.tracing.submodels import SubmodelExtractor
from support import DEMO, ROOT, load_script, noise, parse

planting = load_script(ROOT / "benchmarks" / "planting.py")
W = noise(16, 16) / 4


def model(body, outputs="float[N, 16] y", **weights):
    return parse(f"g (float[N, 16] x) => ({outputs}) {{ {body} }}", **weights)


def scalar(value):
    return np.float32(value)


@pytest.mark.parametrize("scrambled", [False, True])
@pytest.mark.parametrize("fault", planting.FAULTS)
def test_names_a_planted_fault(fault, scrambled):
    rng, found = np.random.default_rng(1), 0
    for _ in range(6):
        graph, node = planting.plant(to_graph(DEMO), fault, rng)
        if scrambled:
            planting.scramble(graph, rng)
        try:
            result = locate(DEMO, graph)
        except BackendError:
            continue
        if not result:
            found += 1
            assert (result.culprit.node, result.culprit.tensor) == (node.name, node.outputs[0].name)
            assert result.culprit.differences
    assert found


def test_tells_own_error_from_inherited_and_names_the_weight():
    body = "a = Relu(x) b = MatMul(a, w) y = Tanh(b)"
    changed = W.copy()
    changed[3, 5] += 1
    culprit = locate(model(body, w=W), model(body, w=changed)).culprit
    assert (culprit.op_type, culprit.tensor, culprit.kind, culprit.inherited_error) == ("MatMul", "b", "node", 0)
    assert "the weight 'w' differs in 1 of 256 values, first at [3, 5]" in culprit.differences[0]
    assert [(one.tensor, one.is_constant) for one in culprit.inputs] == [("a", False), ("w", True)]
    a, b, y = culprit.layers
    assert a.error == 0
    assert b.own_error == b.error > 0.01
    assert y.error > y.own_error == 0


def test_a_passing_check_has_no_culprit():
    result = locate(DEMO, FoldConstants(DEMO))
    assert result
    assert result.culprit is None


def test_skips_a_difference_that_reaches_no_output():
    body = "a = Add(x, shift) b = Softmax(a) y = LeakyRelu<alpha = 0.1>(c) c = Sub(b, k)"
    result = locate(model(body, shift=scalar(1), k=scalar(0.1)), model(body, shift=scalar(2), k=scalar(0.2)))
    assert (result.culprit.tensor, result.culprit.harmless) == ("c", ("a",))


def test_skips_a_difference_that_only_masked_positions_see():
    graph = """g (float[2, 4, 16] x, int64[2, 4] mask) => (float[2, 4, 16] y) {
        m = Unsqueeze(mask, axes) keep = Cast<to = 9>(m) a = Where(keep, x, pad) y = Mul(a, k) }"""
    sides = [parse(graph, axes=[2], pad=scalar(v), k=scalar(v)) for v in (1, 2)]
    feed = {"x": noise(2, 4, 16), "mask": np.array([[1, 1, 1, 0], [1, 1, 0, 0]])}
    assert locate(*sides, inputs=feed).culprit.tensor == "a"
    assert locate(*sides, inputs=feed, mask="mask").culprit.tensor == "y"


def test_slow_drift_reads_differently_from_a_broken_node():
    body = " ".join(f"t{i + 1} = Mul(t{i}, k)" for i in range(12)).replace("t0", "x").replace("t12", "y")
    culprit = locate(model(body, k=scalar(1.5)), model(body, k=scalar(1.50003))).culprit
    assert culprit.kind == "drift"
    assert culprit.own_error < 1e-4 < culprit.layers[-1].error
    assert "exceed the tolerance at 't" in culprit.reason


def test_blames_a_small_error_that_a_later_node_magnifies():
    body = "a = Mul(x, k) b = Sub(a, x) y = Relu(b)"
    culprit = locate(model(body, k=scalar(1.01)), model(body, k=scalar(1.01002))).culprit
    assert (culprit.tensor, culprit.kind) == ("a", "node")
    assert culprit.own_error < 1e-4 < culprit.output_error


def test_finds_the_first_nan():
    body = "a = Abs(x) b = Add(a, k) c = Sqrt(b) y = Neg(c)"
    culprit = locate(model(body, k=scalar(1)), model(body, k=scalar(-1))).culprit
    assert (culprit.tensor, culprit.first_non_finite) == ("b", "c")


def test_finds_the_first_boolean_that_differs():
    body = "a = Mul(x, k) up = Greater(a, k2) n = Neg(x) y = Where(up, x, n)"
    culprit = locate(*(model(body, k=scalar(v), k2=scalar(0.5)) for v in (1, 3))).culprit
    assert (culprit.tensor, culprit.first_integer) == ("a", "up")


def test_names_the_node_that_changes_a_shape():
    sides = (model(f"a = ReduceSum<keepdims = {k}>(x, axes) y = Neg(a)", "float[] y", axes=[1]) for k in (1, 0))
    culprit = locate(*sides).culprit
    assert culprit.tensor == "a"
    assert "has the shape" in culprit.reason
    assert culprit.differences == ("the attribute 'keepdims' of the ReduceSum node that makes 'a' is 0, was 1",)


def test_an_op_that_repeats_its_input_does_not_pass_for_that_input():
    culprit = locate(
        model("a = Tanh(x) b = Relu(a) y = Exp(b)"), model("p = Tanh(x) q = Identity(p) y = Exp(q)")
    ).culprit
    assert (culprit.tensor, culprit.reference_tensor) == ("q", "b")


@pytest.mark.parametrize("names", ["ac", "pq"])
@pytest.mark.parametrize("broken", [0, 1])
def test_pairs_fused_nodes_by_value(names, broken):
    """With the first names, each fused node is called as the first of its parts was."""
    bias, (first, second) = noise(16, seed=1), names
    reference = model(
        "a = MatMul(x, w) b = Add(a, k) r = Tanh(b) c = MatMul(r, w) d = Add(c, k) y = Tanh(d)", w=W, k=bias
    )
    fused = f"{first} = Gemm(x, w, k0) s = Tanh({first}) {second} = Gemm(s, w, k1) y = Tanh({second})"
    candidate = model(fused, w=W, **{f"k{i}": bias * (1.5 if i == broken else 1) for i in range(2)})
    assert locate(reference, candidate).culprit.tensor == names[broken]


def test_names_the_node_inside_a_changed_subgraph():
    graph = """a = Tanh(x) b = If<then_branch = t () => (float[N, 16] p) { p = OP(a) },
        else_branch = e () => (float[N, 16] q) { q = Abs(a) }>(yes) y = Exp(b)"""
    culprit = locate(*(model(graph.replace("OP", op), yes=np.True_) for op in ("Neg", "Relu"))).culprit
    assert (culprit.op_type, culprit.path) == ("Relu", ("then_branch of If 'b'",))
    assert culprit.differences == ("the Relu node that makes 'p' was Neg",)


def test_follows_sequences_across_windows():
    body = "s = SplitToSequence<axis = 1>(x) a = ConcatFromSequence<axis = 1>(s) y = Mul(a, k)"
    assert locate(model(body, k=scalar(1)), model(body, k=scalar(2)), max_memory=1).culprit.tensor == "y"


def test_locates_in_a_candidate_that_was_cut_from_the_reference():
    body = "a = Tanh(x) b = Mul(a, k) y = Exp(b)"
    cut = ExtractSubgraph(model(body, k=scalar(2)), ["a"], ["b"])
    assert locate(model(body, k=scalar(1)), cut).culprit.tensor == "b"


def test_locates_an_overflow_of_float16_on_another_backend():
    source = model("a = Mul(x, k) b = Mul(a, a) c = Sqrt(b) y = Div(c, k)", k=scalar(1000))
    culprit = locate(source, ConvertToFp16(source), candidate_runner="reference").culprit
    assert (culprit.tensor, culprit.first_non_finite, culprit.step) == ("b", "b", "ConvertToFp16")


@dataclass(frozen=True)
class WrongFusion(OnnxrtBackend):
    """Fuses Neg and Exp wrongly, unless the tensor between them is an output."""

    def runner(self, model, feeds):
        model = model.copy()
        for node in model.nodes():
            (made,) = node.outputs
            if node.op == "Neg" and not made.is_output and [reader.op for reader in made.readers] == ["Exp"]:
                node.proto.op_type = "Abs"
        return super().runner(model, feeds)


@pytest.mark.parametrize("side", ["candidate", "reference"])
def test_bisects_when_exposing_tensors_hides_the_fault(side):
    source = model("a = Tanh(x) b = Sin(a) c = Neg(b) other = Cos(a) d = Exp(c) e = Add(d, other) y = Sigmoid(e)")
    culprit = locate(source, source, **{f"{side}_runner": WrongFusion()}).culprit
    assert (culprit.kind, culprit.tensor, culprit.among) == ("fusion", "d", ("c", "d"))
    assert f"the {side}'s backend" in culprit.reason


def test_small_windows_find_the_same(monkeypatch):
    graph, _ = planting.plant(to_graph(DEMO), planting.op, np.random.default_rng(0))
    inputs, sizes, run = Inputs(dims={"batch": 4, "tokens": 32}), [], SubmodelExtractor.run
    whole = locate(DEMO, graph, inputs=inputs).culprit
    monkeypatch.setattr(SubmodelExtractor, "run", lambda self, part: sizes.append(len(part.outputs)) or run(self, part))
    assert locate(DEMO, graph, inputs=inputs, max_memory=20_000).culprit == whole
    assert max(sizes) < len(whole.layers) / 2


def test_refuses_no_memory():
    with pytest.raises(InputError, match="max_memory"):
        locate(DEMO, DEMO, max_memory=0)


@dataclass(frozen=True)
class Spoil(Transform):
    def transform(self, graph):
        graph.tensor("hidden").producer.proto.op_type = "Sub"


def test_names_the_step_without_saving_again(tmp_path, monkeypatch):
    saves, save = [], SaveOnnx.transform
    monkeypatch.setattr(SaveOnnx, "transform", lambda self, graph: saves.append(self.path) or save(self, graph))
    chain = OnnxFromPath(DEMO).then(FoldConstants).then(SaveOnnx, tmp_path / "a.onnx").then(Spoil)
    chain = chain.then(RenameTensors, {"mixed": "m"}).then(SaveOnnx, tmp_path / "b.onnx")
    culprit = locate(DEMO, chain).culprit
    assert (culprit.tensor, culprit.step, len(saves)) == ("hidden", "Spoil", 2)


def test_blames_no_step_if_the_source_is_wrong_already(tmp_path):
    onnx.save(Spoil(DEMO)(), tmp_path / "wrong.onnx")
    culprit = locate(DEMO, FoldConstants(tmp_path / "wrong.onnx")).culprit
    assert (culprit.tensor, culprit.step) == ("hidden", None)


def test_a_renamed_output_has_no_culprit_and_says_why():
    result = locate(DEMO, RenameTensors(DEMO, {"hidden": "h"}))
    assert (result.verdict, result.culprit) == (Verdict.MISMATCH, None)
    assert "onnxchain diff" in result.warnings[-1]


def test_trouble_in_locating_leaves_the_verdict(monkeypatch):
    def fail(*arguments):
        raise MemoryError("no room")

    monkeypatch.setattr(CulpritSearch, "find", fail)
    result = locate(DEMO, Spoil(DEMO))
    assert (result.verdict, result.warnings) == (Verdict.MISMATCH, ("could not name the node at fault: no room",))


def test_a_broken_node_is_not_taken_for_a_later_one_whose_value_it_has():
    body = "a = Mul(x, k) b = Mul(a, two) y = Tanh(b)"
    culprit = locate(*(model(body, k=scalar(k), two=scalar(2)) for k in (2, 4))).culprit
    assert culprit.tensor == "a"


@pytest.mark.parametrize("place", range(7))
@pytest.mark.parametrize("extra", [["Sigmoid"], ["Neg", "Exp"]])
def test_an_inserted_node_is_found_though_it_shifts_the_numbers_of_the_rest(place, extra):
    def numbered(ops):
        tensors = ["x", *(f"t{number}" for number in range(1, len(ops))), "y"]
        return model(" ".join(f"{tensors[i + 1]} = {op}({tensors[i]})" for i, op in enumerate(ops)))

    ops = ["Sin", "Tanh", "Cos", "Sinh", "Erf", "Atan", "Softsign"]
    changed = numbered(ops[:place] + extra + ops[place:])
    culprit = locate(numbered(ops), changed).culprit
    assert f"t{place + 1}" in (culprit.tensor, *culprit.among)
    assert [change.action for change in diff(numbered(ops), changed) if change.kind == "node"] == [
        *["added"] * len(extra),
        "changed",
    ]
