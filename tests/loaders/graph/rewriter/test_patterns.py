import random

import onnx
import onnx_graphsurgeon as gs
import pytest

from onnxchain import Graph, GraphMatcher, GraphPattern, InputError, OnnxFromPath, OpTypePattern as Op
from onnxchain.loaders.graph.rewriter import Tree
from onnxchain.loaders.graph.rewriter.pattern import OpSet
from support import PEER_MODELS, names, needs_peer_models, parse, save

PEERS = PEER_MODELS / "graphsurgeon"
TOY = """g (float[2] x) => (float[2] o1, float[2] o2 {outputs}) {{
    [n1] i = O(x)  [n2] a = A(i)  [n3] b = B(i)  [n4] c = C<x={x}>(a, b)  [n5] o1 = D(c)  [n6] o2 = E(c)  {more} }}"""


def toy(outputs="", x=1, more=""):
    return parse(TOY.format(outputs=outputs, x=x, more=more))


def plugin_pattern(kind, also=()):
    pattern = kind()
    x = pattern.variable()
    a, b = pattern.add("A", "A", inputs=[x]), pattern.add("B", "B", inputs=[x])
    c = pattern.add("C", "C", inputs=[a, b], check_func=lambda node: node.attrs["x"] < 2)
    ends = [pattern.add("D", "D", inputs=[c]), pattern.add("E", "E", inputs=[c])]
    pattern.set_output_tensors(ends + [b] * len(also))
    return pattern


def constant_pattern(kind):
    pattern = kind()
    a = pattern.add("A", "A", inputs=[pattern.variable()])
    pattern.set_output_tensors([pattern.add("B", "B", inputs=[a, pattern.constant("k")])])
    return pattern


def nested_pattern(kind):
    inner = kind()
    inner.set_output_tensors([inner.add("B", "B", inputs=[inner.add("A", "A", inputs=[inner.variable()])])])
    pattern = kind()
    sides = [pattern.add(name, inner, inputs=[pattern.variable()]) for name in ("left", "right")]
    pattern.set_output_tensors([pattern.add("C", "C", inputs=sides)])
    return pattern


def summary(mapping):
    if mapping.onnx_node is not None:
        return mapping.onnx_node.name
    constants = {key: tensor.name for key, tensor in mapping.constants.items()}
    return (
        {key: summary(part) for key, part in mapping.items()},
        names(mapping.inputs),
        names(mapping.outputs),
        constants,
    )


@needs_peer_models
@pytest.mark.parametrize("build", [plugin_pattern, constant_pattern, nested_pattern])
def test_matches_agree_with_graphsurgeon_on_its_own_models(build):
    found = 0
    for path in sorted(PEERS.glob("test_*.onnx")):
        theirs = gs.import_onnx(onnx.load(path)).fold_constants()  # its matcher takes no Constant node for a constant
        wanted = [summary(match) for match in build(gs.GraphPattern).match_all(theirs)]
        for model in (path, theirs):
            assert [summary(match) for match in build(GraphPattern).match_all(model)] == wanted, path.name
        found += len(wanted)
    assert found


@pytest.mark.parametrize("seed", range(20))
def test_matches_agree_with_graphsurgeon_on_random_graphs(seed):
    rng, lines = random.Random(seed), []
    for number in range(1, 150):
        op = rng.choice("AABBC")
        inputs = [f"t{max(0, number - rng.choice([1, 1, 1, 1, 2]))}" for _ in range(2 if op == "C" else 1)]
        lines.append(f"[n{number}] t{number} = {op}({', '.join(inputs)})")
    model = parse(f"g (float t0) => (float t149, float t{rng.randrange(1, 149)}) {{ {' '.join(lines)} }}")
    found = []
    for kind, given in ((gs.GraphPattern, gs.import_onnx(model)), (GraphPattern, model)):
        pattern = kind()
        pattern.set_output_tensors([pattern.add("B", "B", inputs=[pattern.add("A", "A", inputs=[pattern.variable()])])])
        found.append([summary(match) for match in pattern.match_all(given)])
    assert found[0] == found[1] != []


def test_a_match_holds_the_nodes_of_the_graph_that_was_given(tmp_path):
    graph, surgeon = Graph.from_onnx(toy()), gs.import_onnx(toy())
    pattern = plugin_pattern(GraphPattern)
    assert pattern.match_all(graph)[0].get("C") is graph.get_node_by_name("n4")
    assert pattern.match_all(surgeon)[0].get("C") is surgeon.nodes[3]
    assert pattern.match_all(surgeon)[0].inputs[0] is surgeon.nodes[0].outputs[0]
    (match,) = pattern.match_all(OnnxFromPath(save(toy(), tmp_path / "m.onnx")))
    assert summary(match) == ({"A": "n2", "B": "n3", "C": "n4", "D": "n5", "E": "n6"}, ["i"], ["o1", "o2"], {})


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (toy(outputs=", float[2] b"), "the inner tensor 'b' is also a graph output"),
        (toy(more="[n7] f = F(b)"), "the inner tensor 'b' is also read by F node 'n7'"),
        (toy(more="f = If(x) <then_branch = t () => (float r) { [n8] r = F(b) }>"), "also read by F node 'n8'"),
    ],
)
def test_an_inner_tensor_that_is_seen_outside_must_be_declared(model, reason):
    assert plugin_pattern(GraphPattern).match_all(model) == []
    assert reason in plugin_pattern(GraphPattern).explain(model, "n4")
    assert len(plugin_pattern(GraphPattern, also="b").match_all(model)) == 1


def test_a_miss_is_explained_from_any_node_of_the_pattern():
    pattern = plugin_pattern(GraphPattern)
    assert [pattern.explain(toy(), f"n{number}") for number in range(2, 7)] == [None] * 5
    assert pattern.explain(toy(), "n1") == "the pattern has no O node"
    assert pattern.explain(toy(x=3), "n2") == "at C node 'n4', check_func rejected it (pattern node 'C')"
    surgeon = gs.import_onnx(toy(x=3))
    assert "check_func" in pattern.explain(surgeon, surgeon.nodes[4])


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ("a = A(x, x) [b] y = B(a, k)", "has 2 inputs, not 1"),
        ("a, more = A(x) [b] y = B(a, k)", "has 2 outputs, not 1"),
        ("a = A(x) [b] y = B(a, x)", "'x' is not a constant"),
        ("a = A(x) [b] y = B(a, default)", "'default' is not a constant"),
        ("[b] y = B(x, k)", "'x' has no producer"),
    ],
)
def test_counts_and_constants_must_fit(nodes, reason):
    model = parse(f"g (float x, float default) => (float y) {{ {nodes} }}", k=1.0, default=1.0)
    assert constant_pattern(GraphPattern).match_all(model) == []
    assert reason in constant_pattern(GraphPattern).explain(model, "b")


def test_a_sub_pattern_gives_a_nested_mapping():
    model = parse("g (float x) => (float y) { a = A(x) [l] b = B(a) c = A(x) [r] d = B(c) y = C(b, d) }")
    (match,) = nested_pattern(GraphPattern).match_all(model)
    assert [match.get(side).get("B").name for side in ("left", "right")] == ["l", "r"]
    misfit = GraphPattern()
    misfit.add("all", nested_pattern(GraphPattern), [misfit.variable()])
    assert misfit.match_all(model) == []
    assert "has 2 inputs, and is added with 1" in misfit.explain(model, "l")


def test_both_notations_match_inside_subgraphs_but_not_across_their_border():
    text = """g (float x) => (float y) { outer = A(x)
        y = If(x) <then_branch = t () => (float r) { a = A(x) [inside] r = B(a, k) },
                   else_branch = e () => (float r) { [across] r = B(outer, k) }> }"""
    graph = Graph.from_onnx(parse(text, k=1.0))
    for model in (graph, gs.import_onnx(parse(text, k=1.0))):
        assert [match.get("B").name for match in constant_pattern(GraphPattern).match_all(model)] == ["inside"]
    matcher = GraphMatcher(Op("B", "b", ["A", "Const"]))
    assert [match.get_op("b").name for match in matcher.match_ops(graph.get_nodes())] == ["inside"]
    assert "comes from outside the subgraph" in matcher.explain(graph.get_node_by_name("across"))


def test_add_takes_its_arguments_in_either_order():
    for arguments in (lambda x: ([x], lambda node: node.name == "n2"), lambda x: (lambda node: node.name == "n2", [x])):
        pattern = GraphPattern()
        pattern.set_output_tensors([pattern.add("any", "A|B", *arguments(pattern.variable()))])
        assert [match.get("any").name for match in pattern.match_all(toy())] == ["n2"]


def test_a_pattern_in_two_pieces_is_refused():
    pattern = GraphPattern()
    for op in "AB":
        pattern.add(op, op, [pattern.variable()])
    with pytest.raises(InputError, match="no tensor joins 'A' to 'B'"):
        pattern.match_all(toy())


TREE = "g (float x) => (float y) { [s] s = Sub(x, k) [a] a = Add(x, x) [m] y = Mul(s, a) [other] z = my.Add(x, x) }"


def tree_matches(pattern, **options):
    return list(GraphMatcher(pattern, **options).match_ops(Graph.from_onnx(parse(TREE, k=3.0)).get_nodes()))


def test_inputs_change_places_only_if_that_is_allowed():
    flipped = Op("Mul", "root", [Op("Add", "first"), Op("Sub|Div", "second")])
    assert tree_matches(flipped) == []
    (match,) = tree_matches(flipped, allow_reorder=True)
    assert [match.get_op(name).name for name in ("root", "first", "second")] == ["m", "a", "s"]
    assert names(match.get_nodes()) == ["m", "a", "s"]
    assert match.get_op("absent") is None
    assert tree_matches(Op("Mul", inputs=flipped.inputs, allow_reorder=False), allow_reorder=True) == []


def test_leaves_match_inputs_and_constants():
    (match,) = tree_matches(Op("*", inputs=[Op("*", "x"), Op("Const", "k")]))
    assert (match.get_tensor("x").name, match.get_op("k").get_tensor_value()) == ("x", 3)
    assert names(tree_matches(Op("Mul", inputs=["*", "*"]))[0].get_nodes()) == ["m", "s", "a"]


def test_one_name_is_one_tensor_and_a_standard_name_is_the_standard_op():
    same = [Op("*", "x"), Op("*", "x")]
    assert [match.get_op("n").name for match in tree_matches(Op("Add|Sub", "n", same))] == ["a"]
    assert [match.get_op("n").name for match in tree_matches(Op("my::Add", "n", same))] == ["other"]
    assert tree_matches(Op("Mul", inputs=[Op("Add|Sub", "n"), Op("Add|Sub", "n")])) == []


def test_steps_reorder_only_commutative_ops_and_can_turn_an_order_down():
    graph = Graph.from_onnx(parse(TREE, k=3.0))
    assert Tree(Op("Sub", inputs=["Const", "*"])).match(graph.get_node_by_name("s")) is None
    tree = Tree(Op("Mul", inputs=[Op("*", "first"), "*"]))
    assert tree.match(graph.get_node_by_name("m"), lambda match: match["first"].name == "a")["first"].name == "a"


@pytest.mark.parametrize("ends", [("Neg", "Add"), ("Sin", None)])
def test_the_work_grows_linearly_where_one_tensor_has_many_readers(ends, monkeypatch):
    looked, admits = [], OpSet.admits
    monkeypatch.setattr(OpSet, "admits", lambda *args: looked.append(1) or admits(*args))
    pattern = GraphPattern()
    x = pattern.variable()
    sides = [pattern.add("other", ends[0], [x]), pattern.add("abs", "Abs", [x])]
    pattern.set_output_tensors([pattern.add("end", ends[1], sides)] if ends[1] else sides)
    work = []
    for count in (100, 400):
        nodes = " ".join(f"a{i} = Neg(x) b{i} = Abs(x) c{i} = Add(a{i}, b{i})" for i in range(count))
        looked.clear()
        assert len(pattern.match_all(parse(f"g (float x) => (float c0) {{ {nodes} }}"))) == (count if ends[1] else 0)
        work.append(len(looked))
    assert work[1] <= 4 * work[0]
