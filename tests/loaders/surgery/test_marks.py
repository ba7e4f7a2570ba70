"""Marked models, written as text: none of this needs torch."""

import numpy as np
import onnx
import pytest

from onnxchain import InputError, extract_model, remove_marks
from support import command, infer, names, ops, parse, python, save

X = np.array([-1, 2], np.float32)


def mark(func, side, name="", call=0, position=0, domain="mmcv"):
    which = f'func="{func}", func_id={call}, type="{side}", id={position}'
    return f'{domain}.Mark<{which}, name="{name}", dtype=1, shape=[-1]>'


def model_of(nodes, domain="mmcv"):
    return parse(f"g (float[N] x) => (float[N] y) {{ {nodes} }}", domains=[domain, "my"], w=X)


def twice(domain="mmcv", first="a", last="b"):
    calls = (
        f"""i{call} = {mark("f", "input", first, call, domain=domain)}({source}) t{call} = {op}(i{call})
        {result} = {mark("f", "output", last, call, domain=domain)}(t{call})"""
        for call, source, op, result in ((0, "x", "Neg", "between"), (1, "between", "Relu", "y"))
    )
    return model_of(" ".join(calls), domain)


def interface(model):
    onnx.checker.check_model(model, full_check=True)
    return names(model.graph.input), ops(model), names(model.graph.output)


@pytest.mark.parametrize("domain", ["mmcv", "mmdeploy"])
def test_removing_marks_makes_a_model_run(domain):
    model = remove_marks(twice(domain))
    assert interface(model) == (["x"], ["Neg", "Relu"], ["y"])
    assert domain not in [entry.domain for entry in model.opset_import]
    assert infer(model, x=X)["y"].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("start", "end", "wanted"),
    [
        ("f:input", "f:output", (["a"], ["Neg"], ["b"])),
        ("f[1]:input", "f[1]:output", (["a"], ["Relu"], ["b"])),
        ("f[0]:output", None, (["b"], ["Relu"], ["y"])),
        (None, ["f[1]:output", "f[0]:output"], (["x"], ["Neg", "Relu"], ["b", "b_1"])),
        ("f[0]:output", "f[1]:input", (["b"], ["Identity"], ["a"])),
    ],
)
def test_a_part_is_cut_out_under_its_marks_names(start, end, wanted):
    assert interface(extract_model(twice(), start, end)) == wanted


def test_tensors_without_a_name_keep_their_own():
    model = twice(first="", last="")
    assert interface(extract_model(model, "f:input", "f:output")) == (["x"], ["Neg"], ["t0"])
    assert interface(extract_model(model, "f[1]:input", "f[1]:output")) == (["t0"], ["Relu"], ["y"])


def test_a_name_that_the_model_uses_elsewhere_is_freed():
    part = extract_model(twice(first="t0", last="x"), "f:input", "f[1]:output")
    assert infer(part, t0=X)["x"].tolist() == [1, 0]


def test_one_tensor_passed_twice_becomes_two_inputs_and_a_weight_stays_one():
    nodes = f"""p = {mark("f", "input", "a")}(x) q = {mark("f", "input", "b", position=1)}(x)
        r = {mark("f", "input", "c", position=2)}(w) d = Sub(p, q) s = Sum(d, r, w) y = {mark("f", "output", "z")}(s)"""
    part = extract_model(model_of(nodes), "f:input", "f:output")
    assert infer(part, a=3 * X, b=X, c=0 * X)["z"].tolist() == (3 * X).tolist()


def test_a_mark_supplies_the_type_that_cannot_be_inferred():
    nodes = f"u = my.Op(x) p = {mark('f', 'input', 'a')}(u) y = Abs(p)"
    assert infer(extract_model(model_of(nodes), "f:input"), a=X)["y"].tolist() == [1, 2]


def test_a_size_that_was_read_before_the_cut_comes_from_the_new_input():
    nodes = f"n = Shape(x) t = Neg(x) p = {mark('f', 'input', 'a')}(t) y = Reshape(p, n)"
    assert infer(extract_model(model_of(nodes), "f:input"), a=X)["y"].tolist() == X.tolist()


def test_marks_in_subgraphs_and_functions_are_removed_but_not_cut_at():
    branch = f"t () => (float[N] r) {{ n = my.F(x) r = {mark('f', 'output')}(n) }}"
    function = f'<domain: "my", opset_import: ["mmcv": 1]> F (p) => (q) {{ q = {mark("g", "input")}(p) }}'
    choice = f"y = If(c) <then_branch = {branch}, else_branch = {branch}>"
    model = parse(f"g (float[N] x, bool c) => (float[N] y) {{ {choice} }} {function}", domains=["mmcv", "my"])
    assert infer(remove_marks(model), x=X, c=np.array(True))["y"].tolist() == X.tolist()
    with pytest.raises(InputError, match="inside a subgraph"):
        extract_model(model, None, "f:output")


@pytest.mark.parametrize(
    ("start", "end", "message"),
    [
        ("f", "f:output", "Write NAME:input"),
        ("ff:input", "f:output", "Did you mean 'f'"),
        ("f[2]:input", "f:output", r"It has 'f\[0\]:input'"),
        ("f[1]:output", "f[0]:output", "depends on 'x'"),
        (None, None, "start, end or both"),
    ],
)
def test_a_bad_choice_of_marks_is_named(start, end, message):
    with pytest.raises(InputError, match=message):
        extract_model(twice(), start, end)


def test_the_steps_work_from_the_command_line_and_import_no_torch(tmp_path):
    path, out = save(twice(), tmp_path / "m.onnx"), tmp_path / "out.onnx"
    assert command("apply", path, out, "ExtractMarked: {start: 'f[1]:input', end: ['f[1]:output']}").exit_code == 0
    assert ops(onnx.load(out)) == ["Relu"]
    script = "import sys; from onnxchain.loaders.surgery import *; remove_marks(sys.argv[1]); print(*sys.modules)"
    imported = python("-c", script, path).stdout.split()
    assert "onnx" in imported
    assert not {"torch", "tensorflow"} & set(imported)


def test_a_size_that_was_worked_out_before_the_cut_is_worked_out_anew():
    nodes = f"""twice = Concat<axis = 0>(x, x) size = Shape(twice) t = Neg(x) p = {mark("f", "input", "a")}(t)
        top = ReduceMax(p) y = Expand(top, size)"""
    assert infer(extract_model(model_of(nodes), "f:input"), a=np.float32([1, 3, 2]))["y"].tolist() == [3] * 6
