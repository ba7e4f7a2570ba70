"""Count false passes and false alarms of `compare` with no options. It fails if a target is missed.

python benchmarks/verdicts.py CORPUS WORKLOADS [--models NAME ...] [--faults N]

A fault counts if plain ONNX Runtime shows it on the model's real feeds: a relative L2 error above ten times the preset
of the candidate's precision, or above 0.05 for a model that was quantized to begin with. Every other fault is hidden
behind a conversion to float16.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import planting
from processes import print_table

import onnxchain as oc
from onnxchain.loaders.sources import to_graph

CORRECT_STEPS = {
    "FoldConstants": oc.FoldConstants,
    "Simplify": oc.Simplify,
    "ConvertOpset": lambda model: oc.ConvertOpset(model, 21),
    "ConvertToFp16": oc.ConvertToFp16,
}
MAX_FALSE_PASSES = 0.02


def outputs(path, feeds):
    """The first output for each feed, without any part of onnxchain."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(path, options)
    return [session.run([session.get_outputs()[0].name], feed)[0].astype(float) for feed in feeds]


def true_error(wanted, path, feeds):
    """The largest relative L2 error on the real feeds, or None if the model does not run."""
    try:
        pairs = list(zip(wanted, outputs(path, feeds), strict=True))
    except Exception:  # ONNX Runtime's errors share no narrower base
        return None
    errors = [np.linalg.norm(a - b) / np.linalg.norm(a) if a.shape == b.shape else np.inf for a, b in pairs]
    return float(np.nan_to_num(errors, nan=np.inf).max())


def passes(reference, candidate):
    try:
        return oc.compare(reference, candidate)
    except oc.BackendError:
        return False


def false_alarms(name, path, feeds, scratch):
    """The numbers of correct steps and of those that fail. A step that really breaks the model is not counted."""
    wanted, total, alarms = outputs(path, feeds), 0, 0
    for step, make in CORRECT_STEPS.items():
        try:
            oc.SaveOnnx(make(path), scratch).run()
        except oc.OnnxchainError as error:
            print(f"  {name}: {step} refuses the model: {error}")
            continue
        if (error := true_error(wanted, scratch, feeds)) is None or error > 0.05:
            print(f"  {name}: {step} breaks the model, with an error of {error}")
            continue
        total += 1
        if not (result := passes(path, scratch)):
            alarms += 1
            print(f"  {name}: false alarm for {step}: {getattr(result, 'reason', 'an error')}", flush=True)
    return total, alarms


def false_passes(name, path, feeds, scratch, options):
    """The numbers of faults and of those that pass."""
    wanted, original, total, missed = outputs(path, feeds), to_graph(path), 0, 0
    is_quantized = any("Quantize" in node.op_type for node in original.nodes())
    for fault in planting.FAULTS:
        found = 0
        for _ in range(4 * options.faults):
            if found == options.faults or not (planted := planting.plant(original, fault, options.rng)):
                break
            is_half = found % 2 and not is_quantized
            try:
                oc.SaveOnnx(oc.ConvertToFp16(planted[0]) if is_half else planted[0], scratch).run()
            except oc.OnnxchainError:
                continue
            if (error := true_error(wanted, scratch, feeds) or 0) > (0.05 if is_half or is_quantized else 1e-3):
                found, total = found + 1, total + 1
                if passes(path, scratch):
                    missed += 1
                    print(f"  {name}: false pass for {fault.__name__} in {planted[1]}, error {error:.2g}", flush=True)
    return total, missed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("workloads", type=Path)
    parser.add_argument("--models", nargs="+", metavar="NAME", help="by default all")
    parser.add_argument("--faults", type=int, default=4, help="of each of the five kinds, for each model")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    options.rng = np.random.default_rng(options.seed)
    # A workload has the same model as its namesake in the corpus, and real data for it.
    models = {path.stem: (path, [path.with_suffix(".npz")]) for path in sorted(options.corpus.glob("*.onnx"))}
    for path in sorted(options.workloads.glob("*/model.onnx")):
        models[path.parent.name] = path, sorted(path.parent.glob("test/*.npz"))[:3]
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for name in options.models or models:
            case = name, models[name][0], [dict(np.load(file)) for file in models[name][1]], Path(folder, "m.onnx")
            rows.append([name, *false_passes(*case, options), *false_alarms(*case)])
    _, faults, missed, _, alarms = total = ["all", *np.sum([row[1:] for row in rows], 0)]
    print_table(["Model", "Faults", "False passes", "Correct steps", "False alarms"], [*rows, total])
    return "missed a target" if alarms or missed >= MAX_FALSE_PASSES * faults else 0


if __name__ == "__main__":
    sys.exit(main())
