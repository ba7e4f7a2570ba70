"""Make every form of an encoder, a CNN and a decoder for some targets, and print verdicts and latencies.

    python tests/target_suite.py TARGET ... [--workloads FOLDER]

The models have random weights, so nothing is downloaded. With the FOLDER that benchmarks/workloads.py fills, they are
MiniLM, ResNet-50 and SmolLM2. Each check runs in a process of its own, so that a crash costs one row.

A float form is judged against the original on the CPU. A quantized one is judged against itself on the CPU, which shows
what the target adds to the quantizer's error.
"""

import argparse
import logging
import sys
import tempfile
from pathlib import Path

import onnxchain as oc
import small_models

_MODELS = {"encoder": "minilm", "cnn": "resnet50", "llama": "smollm2"}
_FEEDS, _JUDGED = 8, 2
"""How many feeds a quantizer gets, and on how many of them a result is judged and timed."""
_TIMEOUT = 900
_ANY_SLOWDOWN = 1e9


def forms(name, model, feeds, target):
    """Yield the name of each form, its chain, and whether it is quantized."""
    yield "float32", oc.Simplify(model), False
    yield "float16", oc.ConvertToFp16(oc.Simplify(model)), False
    if name != "cnn":
        yield "fused", oc.Fuse(model, target), False
        yield "fused, float16", oc.ConvertToFp16(oc.Fuse(model, target)), False
        yield "4-bit weights", oc.QuantizeWeights(oc.Fuse(model, target), target=target), True
    if name != "llama":
        yield "static int8", oc.QuantizeStatic(oc.Simplify(model), feeds, target=target), True


def rows(target, workloads=None, names=_MODELS):
    """Yield the target, model, form, verdict, error, milliseconds there and on the CPU, and remarks."""
    runner = {"type": target, "timeout": _TIMEOUT}
    for name in names:
        if workloads:
            model = workloads / _MODELS[name] / "model.onnx"
            feeds = sorted(model.parent.glob("calib/*.npz"))[:_FEEDS]
        else:
            model, feeds = getattr(small_models, name)(), small_models.feeds(name, _FEEDS)
        for form, chain, is_quantized in forms(name, model, feeds, target):
            with tempfile.TemporaryDirectory() as folder:
                try:
                    oc.SaveOnnx(chain, path := Path(folder, "model.onnx")).run()
                    options = {"inputs": feeds[:_JUDGED], "candidate_runner": runner, "max_slowdown": _ANY_SLOWDOWN}
                    yield target, name, form, *_figures(oc.compare(path if is_quantized else model, path, **options))
                except oc.OnnxchainError as error:
                    yield target, name, form, "error", "", "", "", str(error)


def _figures(result):
    error, times = max(output.rel_l2 or 0 for output in result.outputs.values()), result.latency
    seconds = (times.candidate_seconds, times.reference_seconds) if times else ()
    milliseconds = [f"{1000 * each / _JUDGED:.3g}" for each in seconds] or ["", ""]
    remarks = [result.reason, *(warning for warning in result.warnings if "fell back" in warning)]
    return result.verdict, f"{error:.1e}", *milliseconds, " ".join(filter(None, remarks))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("targets", nargs="+", metavar="TARGET")
    parser.add_argument("--workloads", type=Path, metavar="FOLDER")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    print("| Target | Model | Form | Verdict | Error | ms | ms on the CPU | Remarks |", "| --- " * 8 + "|", sep="\n")
    failures = 0
    for target in options.targets:
        for row in rows(target, options.workloads):
            print(f"| {' | '.join(row)} |", flush=True)
            failures += row[3] != "pass"
    return f"{failures} did not pass" if failures else 0


if __name__ == "__main__":
    sys.exit(main())
