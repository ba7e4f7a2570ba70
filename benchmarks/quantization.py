"""Measure our quantizers beside other tools': time, memory, and the result's size, speed and error.

python benchmarks/quantization.py PEER_PYTHON WORKLOADS [NAME ...] [--big MODEL]

PEER_PYTHON has onnxruntime, onnx-ir and nncf. Every tool starts from the simplified model and tunes on `calib`, and
quality.py judges on `test`. MODEL is one of make_big.py's, on which only time and memory are measured.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from processes import ONNXCHAIN, measure, print_table

RIVALS = {
    "minilm": ["ort-dynamic", "ort-static", "nncf-static"],
    "resnet50": ["ort-static", "ort-percentile", "nncf-static"],
    "smollm2": ["ort-int4", "ort-int8", "ort-dynamic", "nncf-int4"],
    "distilgpt2": ["ort-int4"],
}
STEPS = {
    "minilm": {
        "AutoQuantize": "AutoQuantize: {inputs: {files: CALIB}, tolerance: {mean_cosine: 0.997}}",
        "QuantizeStatic": "QuantizeStatic: {inputs: {files: CALIB}}",
        "QuantizeDynamic": "QuantizeDynamic",
    },
    "resnet50": {
        "AutoQuantize": "AutoQuantize: {inputs: {files: CALIB}, tolerance: {kl: 0.035}}",
        "QuantizeStatic": "QuantizeStatic: {inputs: {files: CALIB}}",
    },
    "smollm2": {
        "QuantizeWeights with inputs": "QuantizeWeights: {inputs: {files: CALIB}}",
        "QuantizeWeights": "QuantizeWeights",
    },
}
STEPS["distilgpt2"] = STEPS["smollm2"]
MAKE_FEEDS = """
import sys, numpy, onnxchain
inputs = onnxchain.Inputs(count=64, dims={"batch": 1, "seq": 32})
for number, feed in enumerate(onnxchain.generate_feeds(sys.argv[1], inputs)):
    numpy.savez(f"{sys.argv[2]}/{number}.npz", **feed)
"""
BIG_STEPS = {
    "QuantizeWeights": "QuantizeWeights",
    "QuantizeDynamic": "QuantizeDynamic",
    "QuantizeWeights, 64 feeds": "QuantizeWeights: {inputs: {files: CALIB}}",
}


def at_scale(model):
    rows = []
    for name, step in BIG_STEPS.items():
        with tempfile.TemporaryDirectory() as folder:
            if "CALIB" in step:
                subprocess.run([sys.executable, "-c", MAKE_FEEDS, model, folder], check=True)
            steps = "Simplify", step.replace("CALIB", repr(folder))
            cost = measure([*ONNXCHAIN, "apply", model, Path(folder, "out.onnx"), *steps], timeout=1800)
        rows.append([name, *([f"{cost.seconds:.0f}", f"{cost.megabytes:,.0f}"] if cost else ["fails", ""])])
    print_table([model.stem, "Seconds", "Peak MB"], rows)


def quantize(peer, workload, folder):
    """Yield each tool's name, its cost and the model that it made."""
    source, calib = folder / f"{workload.name}.onnx", workload / "calib"
    measure([*ONNXCHAIN, "apply", workload / "model.onnx", source, "ConvertOpset: 17", "Simplify"])
    for number, tool in enumerate([*STEPS[workload.name], *RIVALS[workload.name]]):
        result = folder / f"{workload.name}_{number}.onnx"
        if step := STEPS[workload.name].get(tool):
            command = [*ONNXCHAIN, "apply", source, result, step.replace("CALIB", repr(str(calib)))]
        else:
            command = [peer, Path(__file__).with_name("rivals.py"), source, calib, tool, result]
        if (cost := measure(command, timeout=900)) is None and not step:  # NNCF cannot read a tied embedding
            command[2], tool = folder / "unsimplified.onnx", f"{tool}, without Simplify"
            measure([*ONNXCHAIN, "apply", workload / "model.onnx", command[2], "ConvertOpset: 17"])
            cost = measure(command, timeout=900)
        yield tool, cost, result


def beside_rivals(peer, workloads, names):
    with tempfile.TemporaryDirectory() as folder:
        # All are made before this process grows, since children inherit its peak.
        made = {name: list(quantize(peer, Path(workloads, name), Path(folder))) for name in names or STEPS}
        import quality

        rows = []
        for name, results in made.items():
            for tool, cost, path in results:
                if cost is None:
                    rows.append([name, tool, "fails", *[""] * 5])
                    continue
                found = quality.judge(Path(workloads, name), path)
                figures = f"{found['mb']:.0f}", f"{found['speedup']:.2f}", f"{found['error']:.2g}"
                top1 = f"{found['top1']:.2f}" if "top1" in found else ""
                rows.append([name, tool, f"{cost.seconds:.0f}", f"{cost.megabytes:,.0f}", *figures, top1])
    print_table(["Workload", "Tool", "Seconds", "Peak MB", "File MB", "Speed-up", "Error", "Top-1"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("peer")
    parser.add_argument("workloads")
    parser.add_argument("names", nargs="*")
    parser.add_argument("--big", type=Path)
    options = parser.parse_args()
    if options.big:
        at_scale(options.big)
    beside_rivals(options.peer, options.workloads, options.names)
