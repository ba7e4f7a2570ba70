"""Measure how the peak memory of a check grows with its feeds, and what surviving a crash costs.

python benchmarks/streaming.py
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from processes import ONNXCHAIN, in_turns, measure, print_table

MAKE = """
import sys, numpy as np, onnx.parser
folder = sys.argv[1]
onnx.save(onnx.parser.parse_model(
    '<ir_version: 8, opset_import: ["": 18]> g (float[1,3,224,224] x) => (float[1,3,224,224] y) { y = Relu(x) }'
), f"{folder}/m.onnx")
for i in range(1000):
    np.savez(f"{folder}/{i:03}.npz", x=np.random.default_rng(i).standard_normal((1, 3, 224, 224), np.float32))
"""
UNSUPERVISED = "import gc; from onnxchain.pipeline.cli import cli; gc.set_threshold(200_000); cli()"
MAX_GROWTH, MAX_OVERHEAD = 1.25, 1.1


def peaks(folder, pattern):
    """The peak megabytes of each kind of check, on the feed files that match a pattern."""
    model, files, golden = folder / "m.onnx", folder / pattern, folder / f"golden{len(pattern)}"
    inputs = f"inputs: {{files: '{files}'}}"
    (folder / "check.yaml").write_text(f"models: {{m: m.onnx}}\nchecks: [{{reference: m, candidate: m, {inputs}}}]")
    (folder / "golden.yaml").write_text(
        f"models: {{m: m.onnx}}\nchecks: [{{golden: '{golden}', candidate: m, {inputs}}}]"
    )
    run = ["env", f"ONNXCHAIN_CACHE_DIR={folder / 'cache'}", *ONNXCHAIN, "run"]
    commands = {
        "compare": [*ONNXCHAIN, "compare", model, model, "--inputs", files],
        "run, with the cache": [*run, folder / "check.yaml"],
        "writing a golden": [*run, folder / "golden.yaml", "--update-goldens"],
        "checking a golden": [*run, folder / "golden.yaml"],
    }
    return {name: measure(command).megabytes for name, command in commands.items()}


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run([sys.executable, "-c", MAKE, folder], check=True)
        few, many = peaks(folder, "0*.npz"), peaks(folder, "*.npz")
        check = ["compare", folder / "m.onnx", folder / "m.onnx"]
        costs = in_turns({"with": [*ONNXCHAIN, *check], "without": [sys.executable, "-c", UNSUPERVISED, *check]}, 9)
    rows = [[name, f"{few[name]:.0f}", f"{many[name]:.0f}", f"{many[name] / few[name]:.2f}"] for name in few]
    print_table(["Check", "MB for 100 feeds", "MB for 1,000", "Ratio"], rows)
    overhead = costs["with"].seconds / costs["without"].seconds
    print(f"A small check takes {overhead:.2f} times as long under the process that watches for crashes.")
    return "missed a target" if overhead > MAX_OVERHEAD or any(many[n] > MAX_GROWTH * few[n] for n in few) else 0


if __name__ == "__main__":
    sys.exit(main())
