"""Measure Fuse beside ONNX Runtime's transformer optimizer: layers fused, time, memory, and the result's latency.

python benchmarks/fusion.py PEER_PYTHON MODEL.onnx ...

PEER_PYTHON has onnxruntime and torch, which that optimizer imports. Latency is the median on one thread, in turns with
the original, on a prompt of 128 tokens or on one image.
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from processes import ONNXCHAIN, measure, print_table

PEER = """
import sys
from onnxruntime.transformers.optimizer import optimize_model
optimize_model(sys.argv[1], model_type=sys.argv[3], opt_level=0).save_model_to_file(sys.argv[2])
"""
ATTENTION_OPS = {"Attention", "GroupQueryAttention", "MultiHeadAttention"}


def model_type(path):
    name = str(path).lower()
    return "vit" if "vit" in name else "gpt2" if "gpt" in name or "smol" in name else "bert"


def judge(original, results):
    """For each result: its attention ops, its latency against the original's, and the verdict of a check."""
    import onnxruntime

    import onnxchain as oc
    from onnxchain.loaders.sources import to_graph

    sizes = {"batch": 1, "batch_size": 1, "seq": 128, "sequence_length": 128}
    graph = to_graph(original)
    names = {size for tensor in graph.inputs for size in graph.get_shape(tensor) or ()}
    feed = oc.generate_feeds(original, oc.Inputs(dims={name: n for name, n in sizes.items() if name in names}))[0]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    sessions = [onnxruntime.InferenceSession(path, options) for path in (original, *results)]
    times = [[] for _ in sessions]
    for _ in range(9):
        for session, taken in zip(sessions, times, strict=True):
            started = time.process_time()
            session.run(None, feed)
            taken.append(time.process_time() - started)
    for path, taken in zip(results, times[1:], strict=True):
        count = sum(node.op_type in ATTENTION_OPS for node in to_graph(path).nodes())
        verdict = oc.compare(original, path, inputs=oc.Inputs(count=3)).verdict
        yield count, f"{statistics.median(taken) / statistics.median(times[0]):.2f}", verdict


def main(peer, *models):
    with tempfile.TemporaryDirectory() as folder:
        made = {}
        for number, model in enumerate(models):  # before this process grows, since children inherit its peak
            outputs = [Path(folder, f"{number}_{i}.onnx") for i in range(3)]
            commands = {
                "Fuse": [*ONNXCHAIN, "apply", model, outputs[0], "Fuse"],
                "Fuse: onnxruntime": [*ONNXCHAIN, "apply", model, outputs[1], "Fuse: onnxruntime"],
                "onnxruntime.transformers": [peer, "-c", PEER, model, outputs[2], model_type(model)],
            }
            costs = zip(commands, map(measure, commands.values()), outputs, strict=True)
            made[model] = [(tool, cost, path) for tool, cost, path in costs if cost]
        rows = []
        for model, results in made.items():
            name = Path(model).parent.name if Path(model).stem == "model" else Path(model).stem
            for (tool, cost, _), figures in zip(results, judge(model, [path for *_, path in results]), strict=True):
                rows.append([name, tool, f"{cost.seconds:.1f}", f"{cost.megabytes:.0f}", *figures])
    print_table(["Model", "Tool", "Seconds", "Peak MB", "Attentions", "Latency", "Verdict"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
