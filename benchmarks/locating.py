"""Plant faults in PyTorch modules, QDQ models and a merged decoder, and count how often locate names the exact place.

python benchmarks/locating.py WORKLOADS [--only torch qdq merged] [--models NAME ...] [--faults N]

It needs torch and transformers. Each case runs in a process of its own, beside one that only runs the two sides.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from processes import measure, print_table

MODULES = {
    "minilm": ("AutoModel", "sentence-transformers/all-MiniLM-L6-v2"),
    "resnet50": ("AutoModelForImageClassification", "microsoft/resnet-50"),
    "smollm2": ("AutoModelForCausalLM", "HuggingFaceTB/SmolLM2-135M-Instruct"),
}
MODELS = {"torch": list(MODULES), "qdq": ["minilm", "resnet50"], "merged": ["smollm2"]}


def load_module(name):
    import torch
    import transformers

    kind, repo = MODULES[name]
    return getattr(transformers, kind).from_pretrained(repo, attn_implementation="eager", dtype=torch.float32).eval()


def break_module(module, number, rng):
    """Change a weight, an epsilon or an activation, and return the submodule's name."""
    import torch

    def fits(inner):
        kind = type(inner).__name__
        is_activation = any(word in kind for word in ("ReLU", "GELU", "SiLU"))
        return (kind in ("Linear", "Conv2d"), "Norm" in kind, is_activation)[number % 3]

    # A weight that is tied to the embedding would be a fault in two places.
    choices = [name for name, inner in module.named_modules() if fits(inner) and name != "lm_head"]
    inner = module.get_submodule(name := choices[rng.integers(len(choices))])
    if number % 3 == 0:
        flat = inner.weight.data.view(-1)
        flat[rng.integers(len(flat), size=len(flat) // 20)] += rng.choice([0.1, 1]) * flat.std()
    elif number % 3 == 1:
        setattr(inner, "eps" if hasattr(inner, "eps") else "variance_epsilon", 0.05)
    else:
        inner.forward = torch.nn.functional.softplus
    return name


def plant_in_module(workload, number, rng, folder):
    """Every other three faults go through the dynamo exporter, and all through Simplify."""
    import numpy as np

    from onnxchain import OnnxFromTorch, SaveOnnx, Simplify

    module = load_module(workload.name)
    name = break_module(module, number, rng)
    example = dict(np.load(folder / "feed.npz"))
    OnnxFromTorch(module, example, dynamo=number % 6 > 2).then(Simplify).then(SaveOnnx, folder / "b.onnx").run()
    return [name]


def plant_in_qdq(workload, number, rng, folder):
    """Multiply the scale of one layer's weights. Every other fault is in ONNX Runtime's quantization, not in ours."""
    import numpy as np

    from onnxchain import OnnxFromPath, QuantizeStatic, SaveOnnx, Simplify
    from onnxchain.loaders.graph.ir import edits, stored_or_default_value
    from onnxchain.loaders.sources import to_graph

    source, quantized = folder / "a.onnx", folder / f"quantized_{number % 2}.onnx"
    if not source.exists():
        OnnxFromPath(workload / "model.onnx").then(Simplify).then(SaveOnnx, source).run()
    if not quantized.exists() and number % 2:
        rivals = Path(__file__).with_name("rivals.py")
        subprocess.run([sys.executable, rivals, source, workload / "calib", "ort-static", quantized], check=True)
    elif not quantized.exists():
        QuantizeStatic(source, workload / "calib").then(SaveOnnx, quantized).run()
    graph = to_graph(quantized)
    layers = [node for node in graph.nodes() if node.op in ("Conv", "Gemm", "MatMul")]
    makers = {node: maker for node in layers if (maker := node.inputs[1].producer) and maker.op == "DequantizeLinear"}
    layers = [node for node, maker in makers.items() if stored_or_default_value(maker.inputs[0]) is not None]
    maker = makers[node := layers[rng.integers(len(layers))]]
    scale = maker.inputs[1].get_tensor_value(as_list=False) * np.float32(rng.choice([0.25, 2, 8]))
    edits.set_input(maker, 1, edits.add_constant(maker.scope, "scale", graph.weights.make_tensor(np.asarray(scale))))
    SaveOnnx(graph, folder / "b.onnx").run()
    return [node.name, maker.name]


def save_merged(graph, path):
    """Save a decoder as optimum merges one: an If whose branches share the weights, and all their names."""
    from onnx import TensorProto, helper

    from onnxchain import SaveOnnx

    model = graph.skeleton()
    outputs = [helper.make_value_info(f"{info.name}_inner", info.type) for info in model.graph.output]
    nodes = [*model.graph.node, *(helper.make_node("Identity", [o.name[:-6]], [o.name]) for o in outputs)]
    inner = {info.name: f"{info.name}_computed" for info in model.graph.output}
    for node in nodes:
        node.input[:], node.output[:] = ([inner.get(n, n) for n in names] for names in (node.input, node.output))
    branch = helper.make_graph(nodes, "branch", [], outputs)
    switch = helper.make_node("If", ["use_cache_branch"], list(inner), then_branch=branch, else_branch=branch)
    del model.graph.node[:], model.graph.value_info[:]
    model.graph.node.append(switch)
    model.graph.input.append(helper.make_tensor_value_info("use_cache_branch", TensorProto.BOOL, [1]))
    graph.adopt(model)
    SaveOnnx(graph, path).run()


def plant_in_merged(workload, number, rng, folder):
    import planting

    from onnxchain.loaders.sources import to_graph

    original = to_graph(workload / "model.onnx")
    graph, node = planting.plant(original, (planting.weight, planting.constant, planting.op)[number % 3], rng)
    name = node.name
    save_merged(graph, folder / "b.onnx")
    if not (folder / "a.onnx").exists():
        save_merged(original, folder / "a.onnx")
    return [name]


def in_child(action, part, workload, seed, folder):
    import numpy as np

    from onnxchain import BackendError, OnnxrtRunner, SessionFromOnnx, locate

    workload, folder, seed = Path(workload), Path(folder), int(seed)
    if action == "plant":
        feed = dict(np.load(min((workload / "test").glob("*.npz"))))
        np.savez(folder / "feed.npz", **feed, **({"use_cache_branch": [False]} if part == "merged" else {}))
        plant = {"torch": plant_in_module, "qdq": plant_in_qdq, "merged": plant_in_merged}[part]
        found = plant(workload, seed, np.random.default_rng(seed), folder)
    elif action == "run":
        feed, found = dict(np.load(folder / "feed.npz")), None
        runners = [
            OnnxrtRunner(SessionFromOnnx(folder / f"{name}.onnx")) for name in ("b" if part == "torch" else "ab")
        ]
        for runner in runners:
            runner.activate()
            runner.infer(feed)
        if part == "torch":
            import torch

            with torch.no_grad():
                load_module(workload.name)(*map(torch.from_numpy, list(feed.values())[:1]))
    else:
        reference = load_module(workload.name) if part == "torch" else folder / "a.onnx"
        started, found = time.perf_counter(), None
        try:
            result = locate(reference, folder / "b.onnx", inputs=folder / "feed.npz")
        except BackendError:
            result = None
        if result is not None and result.verdict == "mismatch":
            place = result.culprit and (result.culprit.module if part == "torch" else result.culprit.node)
            found = [place, time.perf_counter() - started, result.warnings]
    (folder / f"{action}.json").write_text(json.dumps(found))


def measure_model(part, workload, faults):
    exact, times, peak, plain = 0, [], 0, None
    with tempfile.TemporaryDirectory() as folder:

        def child(action, seed):
            cost = measure([sys.executable, __file__, "--child", action, part, workload, seed, folder], timeout=900)
            return cost, cost and json.loads(Path(folder, f"{action}.json").read_text())

        for seed in range(faults):
            if not (places := child("plant", seed)[1]):
                raise SystemExit(f"cannot plant fault {seed} in {workload}")
            cost, found = child("locate", seed)
            if cost and not found:
                continue  # the fault changes no output, or the model no longer runs
            place, seconds, warnings = found or (None, 0, "locate failed")
            exact, peak, plain = (
                exact + (place in places),
                max(peak, cost.megabytes if cost else 0),
                plain or child("run", seed)[0],
            )
            times.append(seconds)
            if place not in places:
                print(f"  {part} {workload.name}, fault {seed}: {place} for {places[0]} {warnings or ''}", flush=True)
    return exact, len(times), f"{max(times, default=0):.0f}", f"{peak:,.0f}", plain and f"{plain.megabytes:,.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", type=Path)
    parser.add_argument("--only", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--models", nargs="+", default=list(MODULES))
    parser.add_argument("--faults", type=int, default=6, help="for each model")
    options = parser.parse_args()
    cases = [(part, name) for part in options.only for name in MODELS[part] if name in options.models]
    rows = [(part, name, *measure_model(part, options.workloads / name, options.faults)) for part, name in cases]
    print_table(["Kind", "Model", "Exact", "Faults", "Slowest, s", "Peak MB", "Both sides, MB"], rows)
    return 0 if sum(row[2] for row in rows) >= 0.95 * sum(row[3] for row in rows) else "under 95% are exact"


if __name__ == "__main__":
    sys.exit(in_child(*sys.argv[2:]) if sys.argv[1:2] == ["--child"] else main())
