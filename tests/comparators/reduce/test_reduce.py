from dataclasses import dataclass

import numpy as np
import onnx
import pytest

from onnxchain import BackendError, ConvertToFp16, InputError, OnnxrtBackend, Pipeline, Verdict, reduce
from onnxchain.comparators.reduce import crashes
from onnxchain.loaders.sources import to_graph
from support import DEMO, ROOT, load_script, noise, ops, parse, save

planting = load_script(ROOT / "benchmarks" / "planting.py")


def model(body, **weights):
    return parse(f"g (float[3, 16] x) => (float[3, 16] y) {{ {body} }}", domains=["my"], **weights)


def rerun(found):
    (result,) = Pipeline.from_yaml(found.config).run().checks
    assert result.verdict is found.verdict
    assert found.reason in result.reason
    return result


REFUSED = "a = Tanh(x) b = Sin(a) c = Cos(b) d = my.Odd(c) e = Exp(d) y = Neg(e)"


@pytest.mark.parametrize("fault", [planting.weight, planting.attribute, planting.op, planting.swap])
def test_reduces_a_fault_among_scrambled_names_to_its_node(fault, tmp_path):
    rng = np.random.default_rng(3)
    graph, node = planting.plant(to_graph(DEMO), fault, rng)
    planting.scramble(graph, rng)
    found = reduce(DEMO, graph, tmp_path)
    assert found.op_types == (node.op_type,)
    rerun(found)
    for path in tmp_path.glob("*.onnx"):
        onnx.checker.check_model(path)


def test_freezes_real_values_and_keeps_the_tolerance_and_the_runner(tmp_path):
    body, x = "a = Exp(x) b = Mul(a, k) y = Neg(b)", noise(3, 16)
    sides = (model(body, k=np.float32(k)) for k in (1, 2))
    runner = OnnxrtBackend(optimization_level="none", threads=1)
    found = reduce(*sides, tmp_path, inputs={"x": x}, tolerance={"atol": 0.01}, candidate_runner=runner)
    np.testing.assert_allclose(np.load(tmp_path / "feed.npz")["a"], np.exp(x), rtol=1e-5)
    assert rerun(found).outputs["b"].tolerance.atol == 0.01
    assert "optimization_level: none, threads: 1" in found.config.read_text()


def test_keeps_the_node_that_magnifies_a_small_error(tmp_path):
    body = "t = Tanh(x) a = Mul(t, k) b = Sub(a, t) c = Relu(b) y = Neg(c)"
    found = reduce(model(body, k=np.float32(1.01)), model(body, k=np.float32(1.01002)), tmp_path)
    assert found.op_types == ("Mul", "Sub")
    rerun(found)


def test_reduces_across_precisions_and_backends(tmp_path):
    source = model("a = Mul(x, k) b = Mul(a, a) c = Sqrt(b) y = Div(c, k)", k=np.float32(1000))
    found = reduce(source, ConvertToFp16(source), tmp_path, candidate_runner="reference")
    assert found.op_types == ("Mul",)
    rerun(found)


def test_writes_one_model_where_only_the_backends_differ(tmp_path):
    source = ConvertToFp16(
        model("a = Mul(x, k) b = Add(a, big) c = Sub(b, big) y = Neg(c)", k=np.float32(2), big=np.float32(2000))
    )
    path = save(source(), tmp_path / "m.onnx")
    found = reduce(path, path, tmp_path / "out", candidate_runner="reference")
    assert len(found.op_types) <= 2
    assert not (tmp_path / "out" / "reference.onnx").exists()
    rerun(found)


@pytest.mark.parametrize("reference", [None, "y = Neg(x)", REFUSED])
def test_reduces_a_model_that_does_not_build_to_the_refused_op(reference, tmp_path):
    found = reduce(reference and model(reference), model(REFUSED), tmp_path)
    assert (found.op_types, found.verdict, found.nodes_before) == (("Odd",), Verdict.ERROR, 6)
    assert "Odd" in rerun(found).reason


def test_reduces_a_failure_at_run_time_with_the_values_that_cause_it(tmp_path):
    body = "a = Abs(x) b = Mul(a, k) i = Cast<to = 7>(b) c = Gather(table, i) y = Neg(c)"
    found = reduce(None, model(body, k=np.float32(1000), table=noise(8)), tmp_path)
    assert found.op_types == ("Gather",)
    assert np.load(tmp_path / "feed.npz")["i"].max() >= 8
    rerun(found)


def test_a_backend_that_fails_on_anything_is_no_fault_of_a_node(tmp_path):
    with pytest.raises(BackendError, match="fails even on a trivial model"):
        reduce(None, DEMO, tmp_path, candidate_runner=OnnxrtBackend(providers=["absent"]))


def test_keeps_its_best_result_when_interrupted(tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(crashes, "minimize_nodes", interrupt)
    with pytest.raises(KeyboardInterrupt):
        reduce(None, model(REFUSED), tmp_path)
    assert ops(onnx.load(tmp_path / "candidate.onnx")) == ["Tanh", "Sin", "Cos", "Odd"]
    assert Pipeline.from_yaml(tmp_path / "config.yaml").run().verdict is Verdict.ERROR


def test_says_when_there_is_nothing_to_reduce(tmp_path):
    for reference in (None, DEMO):
        with pytest.raises(InputError, match="nothing to reduce"):
            reduce(reference, DEMO, tmp_path)
    assert not list(tmp_path.iterdir())


def test_replaces_only_its_own_files_and_never_a_source(tmp_path):
    (tmp_path / "config.yaml").write_text("mine")
    with pytest.raises(InputError, match="would replace"):
        reduce(None, model(REFUSED), tmp_path)
    assert (tmp_path / "config.yaml").read_text() == "mine"
    for _ in range(2):
        reduce(None, model(REFUSED), tmp_path / "out")
    with pytest.raises(InputError, match=r"would replace .*candidate\.onnx"):
        reduce(None, tmp_path / "out" / "candidate.onnx", tmp_path / "out")


def test_refuses_a_backend_that_no_config_can_name(tmp_path):
    @dataclass(frozen=True)
    class Unregistered(OnnxrtBackend):
        pass

    with pytest.raises(InputError, match="cannot name Unregistered"):
        reduce(None, model(REFUSED), tmp_path, candidate_runner=Unregistered())
