"""Time matching and rewriting on graphs of up to 100,000 nodes. It fails unless the time grows linearly.

python benchmarks/matching.py
"""

import gc
import sys
import time

from onnx import TensorProto, helper

from onnxchain import Graph, GraphMatcher, GraphPattern, OpTypePattern, Rewrite, Rule

SIZES = (10_000, 100_000)
MOST_GROWTH = 2.5
"""Of the time for one node. A quadratic cost would give 10."""


def model_of(size, wide):
    """Blocks of four nodes, in one chain or all reading the same tensor. All share one constant."""
    nodes, last = [], "x"
    for i in range(size // 4):
        nodes += [
            helper.make_node("Neg", [last], [f"a{i}"]),
            helper.make_node("Abs", [last], [f"b{i}"]),
            helper.make_node("Add", [f"a{i}", f"b{i}"], [f"c{i}"]),
            helper.make_node("Mul", [f"c{i}", "k"], [f"d{i}"]),
        ]
        last = "x" if wide else f"d{i}"
    nodes.append(helper.make_node("Sum", [f"d{i}" for i in range(size // 4)] if wide else [last], ["y"]))
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [2]) for name in "xy")
    graph = helper.make_graph(nodes, "blocks", [x], [y], [helper.make_tensor("k", TensorProto.FLOAT, [], [2])])
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 18)])


def graph_pattern(graph):
    pattern = GraphPattern()
    x = pattern.variable()
    total = pattern.add("add", "Add", [pattern.add("neg", "Neg", [x]), pattern.add("abs", "Abs", [x])])
    pattern.set_output_tensors([pattern.add("mul", "Mul", [total, pattern.constant()])])
    return len(pattern.match_all(graph))


def op_type_pattern(graph):
    pattern = OpTypePattern("Mul", inputs=["Const", OpTypePattern("Add", inputs=["Abs", "Neg"])])
    return len(list(GraphMatcher(pattern, allow_reorder=True).match_ops(graph.get_nodes())))


def rewrite(graph):
    rule = Rule("a = Neg(x) b = Abs(x) c = Add(a, b) y = Mul(c, k)", "y = my.Block<gain=@k>(x)")
    return sum(node.op_type == "Block" for node in Rewrite(graph, [rule])().graph.node)


def seconds(job, model, size):
    graph = Graph.from_onnx(model)
    gc.collect()
    started = time.process_time()
    found = job(graph)
    elapsed = time.process_time() - started
    if found != size // 4:
        sys.exit(f"{job.__name__} found {found} matches, not {size // 4}")
    return elapsed


def main():
    worst = 0
    print(f"{'':24}{SIZES[0]:>9,}{SIZES[1]:>9,}  growth per node")
    for wide in (False, True):
        models = [model_of(size, wide) for size in SIZES]
        for job in (graph_pattern, op_type_pattern, rewrite):
            small, large = (seconds(job, model, size) for model, size in zip(models, SIZES, strict=True))
            growth = large / small * SIZES[0] / SIZES[1]
            worst = max(worst, growth)
            print(f"{job.__name__:17}{'wide' if wide else 'chain':7}{small:7.2f} s{large:7.2f} s  {growth:.2f}")
    return worst > MOST_GROWTH


if __name__ == "__main__":
    sys.exit(main())
