"""Count false passes and false alarms of `compare` with no tolerance. It fails if a target is missed.

    python benchmarks/verdicts.py CORPUS WORKLOADS ... [--models NAME ...] [--faults N]

A fault is planted at a random node, and the model is then left as it is, converted to float16 or quantized. The fault
counts if it at least doubles the error that plain ONNX Runtime shows on real feeds. Every other one is judged on
those feeds, and the rest on generated ones.
"""

import argparse
import itertools
import logging
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import planting
from processes import print_table

import onnxchain as oc
from onnxchain.loaders.sources import to_graph

EXACT_STEPS = {
    "FoldConstants": oc.FoldConstants,
    "Simplify": oc.Simplify,
    "ConvertOpset": lambda model: oc.ConvertOpset(model, 21),
}
FORMS = {
    "float32": lambda model, feeds: model,
    "float16": lambda model, feeds: oc.ConvertToFp16(model),
    "8-bit": lambda model, feeds: oc.QuantizeWeights(model, bits=8),
    "4-bit": lambda model, feeds: oc.QuantizeWeights(model, bits=4),
    "static": oc.QuantizeStatic,
}
BROKEN = {"float32": 1e-3, "float16": 0.02, "8-bit": 0.2, "4-bit": 0.5, "static": 0.25}
"""With a larger error, a step has really broken the model, and does not count as correct."""
LEAST_FAULT = 1e-3
MAX_FALSE_PASSES = 0.01
FLOAT16_MAX = 65_504


def session(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model, options)


class Subject:
    """One model, with real feeds to judge it by and perhaps others to calibrate on."""

    def __init__(self, name, path, tests, calibration, scratch):
        self.name, self.path, self.scratch, self.counts = name, path, scratch, Counter()
        self.feeds, self.calibration = ([dict(np.load(file)) for file in files] for files in (tests, calibration))
        self.wanted = self.outputs(path)

    def outputs(self, path):
        """The first output for each feed, without any part of onnxchain."""
        runtime = session(path)
        return [runtime.run([runtime.get_outputs()[0].name], feed)[0].astype(np.float32) for feed in self.feeds]

    def error(self, model):
        """Save a model, and return its relative L2 error on the real feeds. None if it cannot be made or run."""
        try:
            oc.SaveOnnx(model, self.scratch).run()
            pairs = list(zip(self.wanted, self.outputs(self.scratch), strict=True))
        except Exception:  # ONNX Runtime's errors share no narrower base
            return None
        errors = [np.linalg.norm(a - b) if a.shape == b.shape else np.inf for a, b in pairs]
        size = np.linalg.norm([np.linalg.norm(a) for a in self.wanted])
        return float(np.nan_to_num(np.linalg.norm(errors) / size, nan=np.inf))

    def overflows(self):
        """Whether a tensor is too large for float16, which plain ONNX Runtime would hide. Masks are negative."""
        model = onnx.load(self.path)
        model.graph.output.extend(onnx.ValueInfoProto(name=node.output[0]) for node in model.graph.node if node.input)
        values = session(model.SerializeToString()).run(None, self.feeds[0])
        floats = (value for value in values if getattr(value, "dtype", None) == np.float32)
        return any(value.max(initial=0) > FLOAT16_MAX for value in floats)

    def verdict(self, is_real, **options):
        try:
            result = oc.compare(self.path, self.scratch, inputs=self.feeds if is_real else None, **options)
        except oc.BackendError as error:
            return "error", str(error)
        return result.verdict, result.reason

    def say(self, text):
        print(f"  {self.name}: {text}", flush=True)

    def try_correct(self, step, error, limit, is_real, **options):
        if error is None or error > limit:
            return self.say(f"{step} refuses or breaks the model, with an error of {error}")
        verdict, reason = self.verdict(is_real, **options)
        self.counts.update(["correct", {"pass": "passes", "inconclusive": "inconclusive"}.get(verdict, "alarms")])
        return verdict == "pass" or self.say(f"{verdict} for {step}: {reason}")

    def try_faults(self, form, source, least, count, rng):
        found = 0
        for fault in itertools.islice(itertools.cycle(rng.permutation(planting.FAULTS)), 4 * count):
            planted = found < count and planting.plant(source, fault, rng)
            if planted and (error := self.error(FORMS[form](planted[0], self.calibration)) or 0) >= least:
                found += 1
                is_missed = self.verdict(is_real := bool(found % 2))[0] == "pass"
                self.counts.update([form, *(["missed"] if is_missed else [])])
                if is_missed:
                    where = (
                        f"{fault.__name__} in {planted[1]} behind {form}, on {'real' if is_real else 'generated'} feeds"
                    )
                    self.say(f"false pass for {where}: error {error:.2g}, and {least / 2:.2g} without it")

    def measure(self, count, rng):
        is_quantized = any("Quantize" in node.op_type for node in to_graph(self.path).nodes())
        limit = BROKEN["8-bit" if is_quantized else "float32"]
        for step, make in EXACT_STEPS.items():
            self.try_correct(step, self.error(make(self.path)), limit, is_real=False)
        if "Random" not in " ".join(node.op_type for node in to_graph(self.path).nodes()):
            self.try_correct("OpenVINO", self.error(self.path), limit, is_real=False, candidate_runner="openvino")
        source, unchanged = to_graph(oc.Simplify(oc.ConvertOpset(self.path, 21))()), 0
        for form in ["float32"] if is_quantized else FORMS:
            error = self.error(FORMS[form](source, self.calibration)) if self.calibration or form != "static" else None
            if form == "float32":
                unchanged = error
            elif error is None or error <= 2 * unchanged:  # the step finds nothing to do
                continue
            elif form == "float16" and self.overflows():
                self.say("float16 overflows")
                continue
            else:
                self.try_correct(form, error, BROKEN[form], is_real=True)
            if error <= BROKEN[form] or is_quantized:
                self.try_faults(form, source, max(2 * error, LEAST_FAULT), count * (5 if is_quantized else 1), rng)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path)
    parser.add_argument("workloads", type=Path, nargs="+")
    parser.add_argument("--models", nargs="+", metavar="NAME", help="by default all")
    parser.add_argument("--faults", type=int, default=5, help="for each model and form")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    # A workload has the same model as its namesake in the corpus, and more data for it.
    models = {path.stem: (path, [path.with_suffix(".npz")], []) for path in sorted(options.corpus.glob("*.onnx"))}
    for path in sorted(path for folder in options.workloads for path in folder.glob("*/model.onnx")):
        count = 24 if path.stat().st_size < 400e6 else 3
        tests, calibration = (sorted(path.parent.glob(f"{part}/*.npz")) for part in ("test", "calib"))
        models[path.parent.name] = path, tests[:count], calibration[: count // 3]
    counts = {}
    with tempfile.TemporaryDirectory() as folder:
        for name in options.models or models:
            subject = Subject(name, *models[name], Path(folder, "m.onnx"))
            subject.measure(options.faults, np.random.default_rng([options.seed, *name.encode()]))
            counts[name] = subject.counts
    total = counts["all"] = sum(counts.values(), Counter())
    keys = *FORMS, "missed", "correct", "inconclusive", "alarms"
    headers = ["Model", *FORMS, "False passes", "Correct steps", "Inconclusive", "False alarms"]
    print_table(headers, [[name, *(own[key] for key in keys)] for name, own in counts.items()])
    is_missed = total["alarms"] or total["missed"] >= MAX_FALSE_PASSES * sum(total[form] for form in FORMS)
    return "missed a target" if is_missed else 0


if __name__ == "__main__":
    sys.exit(main())
