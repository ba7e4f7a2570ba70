import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import parser

from onnxchain import FoldConstants, RenameTensors, SaveOnnx, SetInputShapes, SetMetadata, diff
from onnxchain.loaders.sources import to_graph
from support import CASES, DEMO, ROOT, load_script, noise, parse, save

planting = load_script(ROOT / "benchmarks" / "planting.py")


def model(body, **weights):
    return parse(f"g (float[N, 4] x) => (float[N, 4] y) {{ {body} }}", **weights)


def details(old, new):
    return [change.detail for change in diff(old, new)]


def test_storage_and_order_do_not_count(tmp_path):
    SaveOnnx(DEMO, tmp_path / "m.onnx", external_data_path="", size_threshold=0).run()
    reordered = onnx.load(DEMO)
    reordered.graph.node.reverse()
    assert diff(DEMO, tmp_path / "m.onnx") == diff(DEMO, reordered) == []


def test_a_default_that_is_spelt_out_does_not_count():
    assert diff(model("y = Softmax(x)"), model("y = Softmax<axis = -1>(x)")) == []


def test_nan_equals_itself():
    assert diff(*(model("y = Add(x, k)", k=np.float32("nan")) for _ in range(2))) == []


@pytest.mark.parametrize(
    ("new", "detail"),
    [
        ("a = Elu(x) y = Div(a, x)", "the Div node that makes 'y' was Sub"),
        ("a = Elu(x) y = Sub(x, a)", "the Sub node that makes 'y' has its inputs 0 and 1 swapped"),
        ("a = Elu(x) y = Sub(a, a)", "input 1 of the Sub node that makes 'y' is 'a', was 'x'"),
        ("a = Elu<alpha = 0.5>(x) y = Sub(a, x)", "the attribute 'alpha' of the Elu node that makes 'a' is 0.5, was 1"),
        ("b = Elu(x) y = Sub(b, x)", "'a' is now called 'b'"),
        ("a = Elu(x) y = Sub(a, x) dead = Neg(x)", "the Neg node that makes 'dead' is new"),
    ],
)
def test_one_change_gives_one_line(new, detail):
    assert details(model("a = Elu(x) y = Sub(a, x)"), model(new)) == [detail]


def test_lists_ports_and_metadata():
    changed = SetMetadata(RenameTensors(SetInputShapes(DEMO, {"input_ids": [1, 8]}), {"attention": "p"}), {"k": "v"})
    found = {(change.kind, change.action, change.name) for change in diff(DEMO, changed)}
    assert found >= {("input", "changed", "input_ids"), ("output", "removed", "attention"), ("output", "added", "p")}
    assert ("model", "added", "metadata entry 'k'") in found


def test_lists_what_folding_removed():
    removed = {change.name for change in diff(DEMO, FoldConstants(DEMO)) if change.action == "removed"}
    assert removed >= {"query_weight/Transpose", "query_rows"}


def test_sees_swapped_outputs_whose_nodes_are_the_same():
    sides = [
        parse(f"g (float[2] x) => (float[2] a, float[2] b) {{ {a} = Neg(x) {b} = Abs(x) }}") for a, b in ("ab", "ba")
    ]
    assert len(diff(*sides)) == 2


def test_looks_into_subgraphs_and_functions():
    branch = """y = If<then_branch = t () => (float[N, 4] p) { k = Constant<value_float = K>() p = Mul(x, k) },
        else_branch = e () => (float[N, 4] q) { q = Abs(x) }>(yes)"""
    assert details(*(model(branch.replace("K", k), yes=np.True_) for k in ("1.0", "2.0"))) == [
        "the constant 'k' is 2.0, was 1.0"
    ]
    text = """<ir_version: 8, opset_import: ["": 18, "f": 1]> g (float[2] x) => (float[2] y) { y = f.F<a = 1.0>(x) }
        <domain: "f", opset_import: ["": 18]> F <a> (p) => (q) {
            k = Constant<value_float: float = @a>() s = Mul(p, k) q = OP<alpha: float = @a>(s) }"""
    assert details(*(parser.parse_model(text.replace("OP", op)) for op in ("Elu", "Celu"))) == [
        "in the function f::F, the Celu node that makes 'q' was Elu"
    ]


def test_finds_the_last_value_of_a_weight_without_loading_it(tmp_path):
    weight = noise(4, 2_000_000)
    old = save(model("y = MatMul(x, w)", w=weight), tmp_path / "old.onnx")
    weight[-1, -1] = np.nextafter(weight[-1, -1], np.float32(9))
    new = save(model("y = MatMul(x, w)", w=weight), tmp_path / "new.onnx")
    tracemalloc.start()
    (change,) = diff(old, new)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert "differs in 1 of 8,000,000 values, first at [3, 1999999]" in change.detail
    assert peak < weight.nbytes / 2


@pytest.mark.parametrize("fault", planting.FAULTS)
def test_finds_one_fault_among_scrambled_names(fault):
    rng = np.random.default_rng(0)
    for _ in range(5):
        graph, _ = planting.plant(to_graph(DEMO), fault, rng)
        planting.scramble(graph, rng)
        assert len([change for change in diff(DEMO, graph) if change.action == "changed"]) == 2  # with the names


def test_every_unusual_model_equals_itself():
    paths = sorted(CASES.glob("*/model.onnx"))
    assert paths
    assert [change for path in paths for change in diff(path, path)] == []


def test_outputs_of_a_node_that_change_places_are_no_renaming():
    text = "g (float[4] x) => (float[2] y) {{ {} = Split<num_outputs = 2>(x) y = Sub(a, b) }}"
    assert "node" in [change.kind for change in diff(parse(text.format("a, b")), parse(text.format("b, a")))]


@pytest.mark.parametrize("parts", ["a, b", "c, d"])
def test_a_reader_that_moved_to_another_output_is_no_renaming(parts):
    split = "{} = Split<axis = 1, num_outputs = 2>(x) y = Neg({})".format
    found = details(model(split("a, b", "a")), model(split(parts, parts[-1])))
    assert f"is {parts[-1]!r}, was 'a'" in found[0]
