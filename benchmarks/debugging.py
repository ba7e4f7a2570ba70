"""Plant faults in real models, and measure locate, reduce and AutoFp16. It fails if a target is missed.

python benchmarks/debugging.py CORPUS [--only locate reduce memory fp16] [--faults N] [--big MODEL]

CORPUS is a folder of NAME.onnx files, each with a real feed as NAME.npz, as corpus.py writes them.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import planting
from onnx import helper

from onnxchain import AutoFp16, Inputs, Pipeline, SaveOnnx, Verdict, generate_feeds, locate, reduce
from onnxchain.comparators.compare import compare_sides
from onnxchain.comparators.criteria import Criteria
from onnxchain.comparators.diff.alignment import computing_nodes
from onnxchain.comparators.rounding.fp16_simulation import simulation
from onnxchain.errors import BackendError
from onnxchain.loaders.graph import dtypes, protos
from onnxchain.loaders.sources import to_graph
from onnxchain.runners.base import as_backend
from onnxchain.runners.side import ModelSide

HALVED = ("t5_enc", "distilgpt2", "minilm", "resnet50")
TWO_SESSIONS = """
import sys, numpy as np, onnxruntime
sessions = [onnxruntime.InferenceSession(path) for path in sys.argv[1:3]]
for session in sessions:
    session.run(None, dict(np.load(sys.argv[3])))
"""


def faulty_versions(path, count, rng, attempt):
    """`count` faults of each kind that change an output, every other one with scrambled names, each attempted."""
    original, number = to_graph(path), 0
    for fault in planting.FAULTS:
        found = 0
        for _ in range(5 * count):
            if found == count or not (planted := planting.plant(original, fault, rng)):
                break
            if number % 2:
                planting.scramble(planted[0], rng)
            started = time.perf_counter()
            if (outcome := attempt(planted[0])) is not None:
                kind = fault.__name__ + ", scrambled" * (number % 2)
                found, number = found + 1, number + 1
                yield kind, *planted, outcome, time.perf_counter() - started


def mismatch_of(path):
    def attempt(graph):
        try:
            result = locate(path, graph, inputs=path.with_suffix(".npz"))
        except BackendError:
            return None
        return result if result.verdict is Verdict.MISMATCH else None

    return attempt


def measure_locate(options):
    exact, total, met = 0, 0, True
    for path in options.models:
        hits, times = 0, []
        for kind, _, node, result, seconds in faulty_versions(path, options.faults, options.rng, mismatch_of(path)):
            is_exact = result.culprit is not None and result.culprit.tensor in [t.name for t in node.outputs]
            hits += is_exact
            times.append(seconds)
            if not is_exact:
                print(f"  missed {node} ({kind}): {result.culprit or result.warnings}")
        print(
            f"locate  {path.stem:<11} {hits} of {len(times)} exact, slowest {max(times, default=0):.1f} s", flush=True
        )
        exact, total = exact + hits, total + len(times)
        met &= path.stem != "minilm" or max(times) < 10
    print(f"locate  {'all':<11} {exact} of {total} exact")
    return met and exact >= 0.95 * total > 0


def measure_reduce(options):
    path, met = options.corpus / "minilm.onnx", True
    with tempfile.TemporaryDirectory() as folder:
        for kind, graph, *_ in faulty_versions(path, options.faults, options.rng, mismatch_of(path)):
            started = time.perf_counter()
            found = reduce(path, graph, folder, inputs=path.with_suffix(".npz"))
            seconds, again = time.perf_counter() - started, Pipeline.from_yaml(found.config).run().verdict
            print(f"reduce  {kind:<21} {', '.join(found.op_types)}, {seconds:.1f} s; its config gives {again}")
            met &= len(found.op_types) <= 3 and seconds < 30 and again is Verdict.MISMATCH
        graph = to_graph(path)
        node = options.rng.choice([node for node in computing_nodes(graph.index.main) if node.op == "Erf"])
        node.proto.op_type, node.proto.domain = "Refused", "example"
        graph.header.opset_import.append(helper.make_opsetid("example", 1))
        started = time.perf_counter()
        found = reduce(path, graph, folder)
        seconds, again = time.perf_counter() - started, Pipeline.from_yaml(found.config).run().verdict
        print(f"reduce  {'a refused op':<21} {', '.join(found.op_types)}, {seconds:.1f} s; its config gives {again}")
    return met and found.op_types == ("Refused",) and again is Verdict.ERROR


def peak_memory(*arguments):
    """The peak bytes, the seconds and the output of a Python process."""
    started = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
    ) as run:
        output = run.stdout.read().decode()
        usage = os.wait4(run.pid, 0)[2]
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024), time.perf_counter() - started, output


def measure_memory(options):
    if options.big is None:
        print("memory  not measured: give --big")
        return True
    with tempfile.TemporaryDirectory() as folder:
        faulty, feed = Path(folder, "faulty.onnx"), Path(folder, "feed.npz")
        for _ in range(20):
            graph, node = planting.plant(to_graph(options.big), planting.weight, options.rng)
            SaveOnnx(graph, faulty).run()
            np.savez(feed, **generate_feeds(graph)[1])
            ours, seconds, output = peak_memory("-m", "onnxchain", "locate", options.big, faulty, "--inputs", feed)
            if "PASS" not in output:
                break
            print(f"  the fault in {node} changes no output")
        plain, _, _ = peak_memory("-c", TWO_SESSIONS, options.big, faulty, feed)
    is_exact = f"culprit: {node}" in output
    print(
        f"memory  locate {ours / 1e9:.2f} GB in {seconds:.0f} s, exact: {is_exact}; two sessions {plain / 1e9:.2f} GB"
    )
    return is_exact and ours < plain + 1e9


def half_share(graph):
    sizes = dict.fromkeys(("float16", "float32"), 0)
    for tensor, _ in protos.all_tensors(graph.snapshot()):
        if (name := dtypes.name_of(tensor.data_type)) in sizes:
            sizes[name] += dtypes.byte_size(tensor.data_type, tensor.dims)
    return sizes["float16"] / sum(sizes.values())


def measure_fp16(options):
    met = True
    for path in (path for path in options.models if path.stem in HALVED):
        with tempfile.TemporaryDirectory() as folder:
            started = time.perf_counter()
            SaveOnnx(AutoFp16(path), Path(folder, "half.onnx")).run()
            seconds, graph = time.perf_counter() - started, to_graph(Path(folder, "half.onnx"))
            reference, share, errors = ModelSide("float32", to_graph(path), as_backend(None)), half_share(graph), []
            for inputs in (Inputs(seed=1000), Inputs(files=path.with_suffix(".npz"))):
                result = compare_sides(reference, simulation(graph), Criteria(inputs))
                errors.append(max(output.worst_row or 0 for output in result.outputs.values()))
                met &= bool(result)
        print(
            f"fp16    {path.stem:<11} {seconds:.1f} s, {share:.1%} of the weight bytes; "
            f"worst row {errors[0]:.1e} on fresh inputs, {errors[1]:.1e} on the real feed",
            flush=True,
        )
        met &= seconds < 60 and share >= 0.9
    return met


PARTS = {"locate": measure_locate, "reduce": measure_reduce, "memory": measure_memory, "fp16": measure_fp16}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--models", nargs="+", metavar="NAME", help="by default all of the corpus")
    parser.add_argument("--faults", type=int, default=2, help="of each of the five kinds, for each model")
    parser.add_argument("--big", type=Path, help="the model on which to measure memory")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    options.models = [
        p for p in sorted(options.corpus.glob("*.onnx")) if not options.models or p.stem in options.models
    ]
    if not options.models:
        parser.error(f"{options.corpus} holds no such model")
    options.rng = np.random.default_rng(options.seed)
    missed = [name for name in options.only if not PARTS[name](options)]
    return f"missed the targets of: {', '.join(missed)}" if missed else 0


if __name__ == "__main__":
    sys.exit(main())
