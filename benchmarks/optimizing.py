"""Measure `onnxchain optimize` beside ONNX Runtime's quantizers and Olive. The results are judged without onnxchain.

python benchmarks/optimizing.py PEER_PYTHON MODEL_FOLDER ...

Each folder has a model.onnx and the feeds calib and test. The rivals start from the simplified model. `optimize` runs
twice: with its own tolerance, and with the error of the faster of ONNX Runtime's results on calib as the limit for each
feed. The error is the relative L2 error of the first output over all feeds. Speed is as quality.py takes it.
"""

import argparse
import json
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import quality
from processes import ONNXCHAIN, measure, print_table

RUNTIME, OLIVE = ("ort-static", "ort-dynamic"), "olive"
MATCHED, STRICT = "optimize, at the rival's error", "optimize"
LEAST_GAIN, MOST_SECONDS = 1.1, 180
NO_LIMIT = 1e6


def error_on(source, path, part):
    models = quality.session(source / "model.onnx"), quality.session(path)
    feeds = (dict(np.load(file)) for file in sorted(source.glob(f"{part}/*.npz")))
    runs = ([model.run(None, feed)[0] for model in models] for feed in feeds)
    gaps, sizes = np.array([(np.linalg.norm(got - wanted), np.linalg.norm(wanted)) for wanted, got in runs]).T
    return float(np.linalg.norm(gaps) / np.linalg.norm(sizes))


def speedups(source, paths):
    feed = dict(np.load(min(source.glob("test/*.npz"))))
    models = [quality.session(path) for path in (source / "model.onnx", *paths.values())]
    return dict(zip(paths, quality.speedups(models, feed), strict=True))


def race(peer, source, folder):
    """Return the faster of ONNX Runtime's quantizers, and each tool's seconds, speed-up and error."""
    plain, paths, seconds = folder / "plain.onnx", {}, {}

    def make(tool, *command):
        """`...` in the command stands for the result."""
        path = folder / f"{source.name}_{len(paths)}.onnx"
        if cost := measure([path if word is ... else word for word in command], timeout=600):
            paths[tool], seconds[tool] = path, cost.seconds
        else:
            sys.exit(f"{tool} failed on {source.name}")

    measure([*ONNXCHAIN, "apply", source / "model.onnx", plain, "ConvertOpset: 17", "Simplify"])
    for tool in RUNTIME:
        make(tool, peer, Path(__file__).with_name("rivals.py"), plain, source / "calib", tool, ...)
    rival = max(found := speedups(source, paths), key=found.get)
    make(OLIVE, peer, Path(__file__).with_name("rivals.py"), plain, source / "calib", OLIVE, ...)
    limits = {"rel_l2": error_on(source, paths[rival], "calib"), "worst_row": NO_LIMIT, "worst_column": NO_LIMIT}
    ours = [*ONNXCHAIN, "optimize", source / "model.onnx", ..., "--inputs", source / "calib"]
    make(MATCHED, *ours, "--tolerance", json.dumps(limits))
    make(STRICT, *ours)
    paths = {tool: path for tool, path in paths.items() if tool == rival or tool not in RUNTIME}
    speeds = speedups(source, paths)
    return rival, {tool: (seconds[tool], speeds[tool], error_on(source, path, "test")) for tool, path in paths.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer")
    parser.add_argument("sources", nargs="+", type=Path)
    options, rows, gains, missed = parser.parse_args(), [], {MATCHED: [], STRICT: []}, False
    for source in options.sources:
        with tempfile.TemporaryDirectory() as folder:
            rival, figures = race(options.peer, source, Path(folder))
        rows += [[source.name, tool, f"{t:.0f}", f"{x:.2f}", f"{e:.2g}"] for tool, (t, x, e) in figures.items()]
        for tool, own in gains.items():
            seconds, speed, error = figures[tool]
            own.append(speed / figures[rival][1])
            missed |= error > figures[rival][2] or seconds > MOST_SECONDS
            missed |= speed < figures[OLIVE][1] and error > figures[OLIVE][2]
    print_table(["Model", "Tool", "Seconds", "Speed-up", "Error"], rows)
    for tool, own in gains.items():
        print(f"{tool}: {statistics.geometric_mean(own):.2f} times as fast as the faster rival, in the geometric mean")
    flags = Path("/proc/cpuinfo").read_text("ascii") if sys.platform == "linux" else "vnni"
    print("" if "vnni" in flags else "This CPU has no VNNI, for which the target is set.")
    sys.exit("missed a target" if missed or statistics.geometric_mean(gains[MATCHED]) < LEAST_GAIN else 0)


if __name__ == "__main__":
    main()
