import logging
import random

import numpy as np
import onnx
import pytest

from onnxchain import GraphPattern, InputError, OpTypePattern, Rule, StepError, attribute_to_dict, rewrite
from support import ROOT, assert_same_outputs, command, names, noise, ops, parse, save

FEED = {"x": noise(4)}
SWAP = Rule("n = Neg(x) y = Add(n, z)", "y = Sub(z, x)")


def model_of(nodes, outputs="y", **weights):
    declared = ", ".join(f"float[4] {name}" for name in outputs.split())
    return parse(f"g (float[4] x) => ({declared}) {{ {nodes} }}", domains=["my"], **weights)


@pytest.fixture
def report(caplog):
    caplog.set_level(logging.INFO, "onnxchain")
    return caplog


def test_a_rule_replaces_commuted_matches_and_keeps_tensor_names(report):
    model = model_of("a = Neg(x) b = Add(a, x) c = Neg(b) y = Add(k, c)", k=noise(4))
    result = rewrite(model, [SWAP])
    assert [(node.op_type, *node.output) for node in result.graph.node] == [("Sub", "b"), ("Sub", "y")]
    assert "rule 1 replaced 2 matches" in report.text
    assert_same_outputs(model, result, FEED)


def test_overlaps_are_skipped_and_counted(report):
    model = model_of("a = Neg(x) b = Neg(a) y = Neg(b)")
    result = rewrite(model, [Rule("n = Neg(x) y = Neg(n)", "y = Identity(x)", name="twice")])
    assert ops(result) == ["Neg"]
    assert "rule 'twice' replaced 1 match (skipped 1 for overlap)" in report.text
    assert_same_outputs(model, result, FEED)


def test_a_rule_does_not_match_what_it_made():
    assert ops(rewrite(model_of("y = Abs(x)"), [Rule("y = Abs(x)", "a = Abs(x) y = Abs(a)")])) == ["Abs", "Abs"]


def test_a_scratch_name_on_both_sides_is_no_output():
    model = model_of("t = Neg(x) y = Abs(t)", "y t")
    assert rewrite(model, [Rule("t = Neg(x) y = Abs(t)", "t = Mul(x, x) y = Sqrt(t)")]) == model


SIBLINGS = Rule("a = Add(x, p) b = Sub(x, q)", "a, b = my.AddAndSub(x, p, q)")


@pytest.mark.parametrize("between", ["Relu(a)", "If(a) <then_branch = t () => (float[4] s) { s = Abs(a) }>"])
def test_a_match_whose_output_leads_to_its_input_is_skipped(between, report):
    model = model_of(f"a = Add(x, x) r = {between} y = Sub(x, r)")
    assert rewrite(model, [SIBLINGS]) == model
    assert "skipped 1 to avoid a cycle" in report.text


def test_two_matches_that_are_harmless_alone_make_no_cycle_together():
    nodes = "u = Abs(x) v = Neg(x) a = Add(u, x) c = Add(v, x) b = Sub(u, c) d = Sub(v, a) y = Mul(b, d)"
    result = rewrite(model_of(nodes), [SIBLINGS])
    assert ops(result).count("AddAndSub") == 1
    onnx.checker.check_model(result)


@pytest.mark.parametrize("seed", range(25))
def test_random_graphs_compute_the_same_after_true_rules(seed):
    rng, made, lines = random.Random(seed), ["x"], []
    for number in range(40):
        op = rng.choice(["Add", "Sub", "Neg", "Neg", "Tanh"])
        lines.append(f"t{number} = {op}({', '.join(rng.choices(made[-4:], k=2 if op in ('Add', 'Sub') else 1))})")
        made.append(f"t{number}")
    model = model_of(" ".join(lines), " ".join(["t39", *rng.sample(made[1:-1], 4)]))
    joined = "all = Concat<axis=0>(p, m) xs = Concat<axis=0>(x, x) sum = Add(xs, all) a, b = Split<num_outputs=2>(sum)"
    rules = [Rule("n = Neg(x) y = Neg(n)", "y = Identity(x)"), SWAP, Rule(SIBLINGS.pattern, f"m = Neg(q) {joined}")]
    result = rewrite(model, rng.sample(rules, 3))
    assert ops(result) != ops(model)
    assert_same_outputs(model, result, FEED, atol=1e-4)


def test_a_rule_works_in_subgraphs_and_drops_the_constants_that_it_used_up():
    text = """g (float[4] x, bool flag) => (float[4] y) {
        y = If(flag) <then_branch = t () => (float[4] r) { r = Pow(x, two) },
                      else_branch = e () => (float[4] r) { three = Constant<value_float=3.0>() r = Pow(x, three) }> }"""
    model = parse(text, two=np.float32(2))
    result = rewrite(model, [Rule("k = Constant<value_int=2>() y = Pow(x, k)", "y = Mul(x, x)", expect=1)])
    assert (ops(result), names(result.graph.initializer)) == (["If", "Mul", "Constant", "Pow"], [])
    assert_same_outputs(model, result, *({**FEED, "flag": np.array(flag)} for flag in (True, False)))


def test_attributes_come_from_attributes_defaults_and_constants():
    model = model_of('a = my.Op<mode="fast", n=[1, 2], skip=1>(x) b = LeakyRelu(a) y = Mul(b, k)', k=np.float32(0.5))
    rule = Rule(
        "a = my.Op<skip=1, _=@rest>(x) b = LeakyRelu<alpha=@slope>(a) y = Mul(b, k)",
        "y = other.Fused<_=@rest, slope=@slope, gain=@k, table: tensor = @k, version=2>(x)",
    )
    result = rewrite(model, [rule])
    (node,) = result.graph.node
    wanted = {"mode": "fast", "n": [1, 2], "slope": pytest.approx(0.01), "gain": 0.5, "table": 0.5, "version": 2}
    assert attribute_to_dict(node.attribute) == wanted
    assert (node.domain, result.opset_import[-1].domain, len(result.graph.initializer)) == ("other", "other", 0)


@pytest.mark.parametrize(
    ("nodes", "pattern", "reason"),
    [
        ("y = Elu<alpha=2.0>(x)", "y = Elu(x)", "does not mention alpha"),
        ("y = Elu(x)", "y = Elu<alpha=2>(x)", "alpha is 1.0, not 2"),
        (
            "a = Elu(x) y = Elu<alpha=2.0>(a)",
            "a = Elu<alpha=@s>(x) y = Elu<alpha=@s>(a)",
            "@s has two different values",
        ),
        ("y = Sub(k, x)", "c = Constant() y = Sub(x, c)", "'x' is not a constant"),
        ("y = Add(x, k)", "c = Constant<value_float=1.0>() y = Add(c, x)", "not"),
        ("y = Pow(x, k)", "c = Constant<value_float=1.0>() y = Pow(x, c)", r"has the shape \[1\], not \[\]"),
        ("y = Clip(x, k, k)", 'y = Clip(x, "", top)', "leaves an input out"),
        ("y = Abs(x)", "(float[3] x) => (y) { y = Abs(x) }", "not known to have the type"),
        ("y = Add(x, k)", "(float[N] x, float[N] z) => (y) { y = Add(x, z) }", "not known to have the type"),
        ("y = Abs(x)", "y = Exp(x)", "no Exp node"),
    ],
)
def test_expect_fails_with_the_nearest_miss(nodes, pattern, reason):
    with pytest.raises(StepError, match=f"rule 1 expects 1 match, but replaced 0 matches; .*{reason}"):
        rewrite(model_of(nodes, k=np.ones(1, np.float32)), [Rule(pattern, "y = Abs(x)", expect=1)])


def test_a_tensor_that_cannot_become_the_attribute_is_left():
    model = model_of("y = Mul(x, k)", k=noise(4))
    assert rewrite(model, [Rule("y = Mul(x, k)", "y = Elu<alpha=@k>(x)", expect=0)]) == model


def test_headers_pair_tensors_by_position():
    model = model_of("y = Add(x, x)")
    rule = Rule("p (float[N] a) => (b) { b = Add(a, a) }", "(u) => (v) <float two = {2}> { v = Mul(u, two) }", 1)
    assert_same_outputs(model, rewrite(model, [rule]), FEED)


def test_pattern_objects_take_text_or_a_function(report):
    model = model_of("[first] a = Neg(x) b = Add(a, x) [second] c = Neg(b) y = Add(c, x)")
    pattern = GraphPattern()
    x, z = pattern.variable(), pattern.variable()
    pattern.set_output_tensors([pattern.add("add", "Add", [pattern.add("neg", "Neg", [x]), z])])
    tree = OpTypePattern("Add", "y", [OpTypePattern("*", "z"), OpTypePattern("Neg", inputs=[OpTypePattern("*", "x")])])

    def only_first(graph, match):
        node = graph.make_node("Sub", match.inputs[::-1])
        return node if match.get("neg").name == "first" else None

    for rule, wanted in (
        (Rule(pattern, "(a, b) => (c) { c = Sub(b, a) }"), ["Sub", "Sub"]),
        (Rule(tree, "y = Sub(z, x)"), ["Sub", "Sub"]),
        (Rule(pattern, only_first), ["Sub", "Neg", "Add"]),
    ):
        result = rewrite(model, [rule])
        assert ops(result) == wanted
        assert_same_outputs(model, result, FEED)
    assert "skipped 1 as declined" in report.text


def test_a_function_builds_in_the_subgraph_of_the_match():
    text = """g (float[4] x, bool flag) => (float[4] y) {
        y = If(flag) <then_branch = t () => (float[4] r) { r = Abs(x) },
                      else_branch = e () => (float[4] r) { r = Neg(x) }> }"""
    result = rewrite(parse(text), [Rule("y = Abs(x)", lambda graph, match: graph.make_node("Relu", match.outputs))])
    assert ops(result) == ["If", "Abs", "Relu", "Neg"]
    assert_same_outputs(parse(text), result, {**FEED, "flag": np.array(True)})


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        ("a = Abs(x)\ny = Neg(a x)", "y = Abs(x)", r"line 2 of the pattern, 'y = Neg\(a x\)'"),
        ("y = Abs(x) } z = Neg(y)", "y = Abs(x)", "braces"),
        ("", "y = Abs(x)", "has no nodes"),
        ("y = Abs(x)", "y = Abs(xx)", "reads 'xx', which the pattern lacks"),
        ("y = Abs(x)", "z = Abs(x)", "does not define 'y'"),
        ("y = Abs(x)", "y = Elu<alpha=@a>(x)", "uses @a"),
        ("y = Abs(x)", "y = Elu<alfa=1.0>(x)", "no attribute 'alfa'"),
        ("y = Abs(x)", "y = Cast(x)", "needs the attribute 'to'"),
        ("y = Abs(x)", "y = Add(x)", "cannot take 1 inputs"),
        ("y = Abs(x)", "y = Gelu(x)", "needs opset 20, and the model has 18. Run ConvertOpset"),
        ("y = Abs(x)", "y = Plugin(x)", "Give a custom one its domain"),
        ("y = Abs(x)", lambda graph, match: ["x", "x"], "gives 2 tensors for the pattern's 1"),
    ],
)
def test_a_bad_rule_is_named(pattern, replacement, message):
    with pytest.raises(InputError, match=message):
        rewrite(model_of("y = Abs(x)"), [Rule(pattern, replacement)])


@pytest.mark.parametrize(
    ("extra", "code", "text"),
    [("expect: 1", 0, "replaced 1 match"), ("expect: 2", 3, "expects 2 matches"), ("expct: 2", 2, "expct")],
)
def test_rules_come_from_yaml_alone(tmp_path, extra, code, text):
    path = save(model_of("y = Abs(x)"), tmp_path / "m.onnx")
    step = f"Rewrite: {{rules: [{{pattern: 'y = Abs(x)', replacement: 'y = Relu(x)', {extra}}}]}}"
    result = command("apply", path, tmp_path / "out.onnx", step)
    assert (result.exit_code, (tmp_path / "out.onnx").exists()) == (code, not code)
    assert text in result.output


def test_the_plugin_example_carries_attributes_over(tmp_path):
    assert command("run", ROOT / "configs" / "plugin.yaml", "--set", f"out={tmp_path}").exit_code == 0
    model = onnx.load(tmp_path / "demo_plugin.onnx")
    onnx.checker.check_model(model)
    (node,) = (node for node in model.graph.node if node.domain)
    assert attribute_to_dict(node.attribute) == {"axis": -1, "filler": -10000, "plugin_version": "1"}
    assert not {"Where", "Softmax"} & set(ops(model))


def test_the_layer_norm_example_fuses_minilm_and_passes(tmp_path, minilm):
    config = ROOT / "configs" / "fuse_layer_norm.yaml"
    assert command("run", config, "--set", f"source={minilm}", "--set", f"out={tmp_path}").exit_code == 0
    fused = ops(onnx.load(tmp_path / "minilm_fused.onnx"))
    assert (fused.count("LayerNormalization"), fused.count("ReduceMean")) == (13, 0)


def test_a_replacement_of_the_wrong_type_is_not_handed_on():
    rule = Rule("y = Neg(x)", "k = Constant<value_float=-1.0>() y = Mul(x, k)")
    with pytest.raises(StepError, match="do not fit the model's types"):
        rewrite(parse("g (float16[2] x) => (float16[2] y) { y = Neg(x) }"), [rule])


def test_a_match_that_lacks_an_input_is_replaced_only_by_what_can_do_without(report):
    model = model_of('y = Clip(x, "", top)', top=np.float32(0.5))
    assert rewrite(model, [Rule("y = Clip(x, low, high)", "m = Max(x, low) y = Min(m, high)")]) == model
    assert "'low' is left out" in report.text
    result = rewrite(model, [Rule("y = Clip(x, low, high)", "m = Clip(x, low) y = Min(m, high)", expect=1)])
    assert_same_outputs(model, result, FEED)


@pytest.mark.parametrize("replacement", ["y = ReduceMax(x)", "y = Cast<to = 7>(x)", "y = Concat<axis = 0>(x, x)"])
@pytest.mark.parametrize("size", [4, "N"])
def test_a_replacement_may_not_change_an_output(replacement, size):
    with pytest.raises(StepError, match="the output 'y' is"):
        rewrite(parse(f"g (float[{size}] x) => (float[{size}] y) {{ y = Neg(x) }}"), [Rule("y = Neg(x)", replacement)])


def test_an_output_that_was_declared_wrongly_before_is_no_fault_of_the_rule():
    model = parse("g (float[N] x) => (float[1] y) { y = Neg(x) }")
    assert ops(rewrite(model, [Rule("y = Neg(x)", "y = Abs(x)")])) == ["Abs"]


@pytest.mark.parametrize("op", ["com.microsoft.Gelu", "my.Op"])
def test_shapes_are_checked_after_an_op_that_onnx_does_not_know(op):
    body = f"g (float[4] x) => (float[4] y, float[4] z) {{ u = {op}(x) z = Abs(u) n = Neg(z) y = Add(n, x) }}"
    model = parse(body, domains=["com.microsoft", "my"])
    assert "Neg" not in ops(rewrite(model, [SWAP]))
    with pytest.raises(StepError, match="do not fit"):
        rewrite(model, [Rule("y = Neg(x)", "y = Concat<axis = 0>(x, x)")])
