"""Measure `onnxchain optimize` beside ONNX Runtime's quantizers. The results are judged without onnxchain.

python benchmarks/optimizing.py PEER_PYTHON MODEL_FOLDER ...

Each folder has a model.onnx and the feeds calib and test. The rivals start from the simplified model. The error is the
relative L2 error of the first output over all test feeds, and the speed is as quality.py takes it.
"""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from processes import ONNXCHAIN, measure, print_table

RIVALS, OURS = ("ort-static", "ort-dynamic"), "optimize"
LEAST_GAIN, MOST_SECONDS = 1.1, 180


def make(peer, source, folder):
    """Return each tool's model and cost."""
    plain, paths = folder / "plain.onnx", {tool: folder / f"{source.name}_{tool}.onnx" for tool in (OURS, *RIVALS)}
    measure([*ONNXCHAIN, "apply", source / "model.onnx", plain, "ConvertOpset: 17", "Simplify"])
    commands = {OURS: [*ONNXCHAIN, OURS, source / "model.onnx", paths[OURS], "--inputs", source / "calib"]}
    commands |= {t: [peer, Path(__file__).with_name("rivals.py"), plain, source / "calib", t, paths[t]] for t in RIVALS}
    return {tool: (paths[tool], cost) for tool, command in commands.items() if (cost := measure(command, timeout=600))}


def judge(source, path):
    import numpy as np
    import quality

    models = quality.session(source / "model.onnx"), quality.session(path)
    feeds = [dict(np.load(file)) for file in sorted(source.glob("test/*.npz"))]
    wanted, got = (np.concatenate([model.run(None, feed)[0].ravel() for feed in feeds]) for model in models)
    return quality.speedup(*models, feeds[0]), float(np.linalg.norm(got - wanted) / np.linalg.norm(wanted))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer")
    parser.add_argument("sources", nargs="+", type=Path)
    options, rows, gains, missed = parser.parse_args(), [], [], False
    with tempfile.TemporaryDirectory() as folder:
        for source, made in [(source, make(options.peer, source, Path(folder))) for source in options.sources]:
            if OURS not in made or len(made) < 2:
                sys.exit(f"a tool failed on {source.name}")
            figures = {tool: judge(source, path) for tool, (path, _) in made.items()}
            rival = max(figures.keys() - {OURS}, key=figures.get)
            (speed, error), (rival_speed, rival_error), seconds = figures[OURS], figures[rival], made[OURS][1].seconds
            ours, theirs = [f"{speed:.2f}", f"{error:.2g}"], [rival, f"{rival_speed:.2f}", f"{rival_error:.2g}"]
            rows.append([source.name, f"{seconds:.0f}", *ours, *theirs])
            gains.append(speed / rival_speed)
            missed |= error > rival_error or seconds > MOST_SECONDS
    print_table(["Model", "Seconds", "Speed-up", "Error", "Faster rival", "Its speed-up", "Its error"], rows)
    flags = Path("/proc/cpuinfo").read_text("ascii") if sys.platform == "linux" else "vnni"
    print(f"{statistics.geometric_mean(gains):.2f} times as fast as the faster rival, in the geometric mean")
    print("" if "vnni" in flags else "This CPU has no VNNI, for which the target is set.")
    sys.exit("missed a target" if missed or statistics.geometric_mean(gains) < LEAST_GAIN else 0)


if __name__ == "__main__":
    main()
