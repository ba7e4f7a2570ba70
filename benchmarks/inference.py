"""The time that ONNX Runtime takes for a simplified model, as a share of the original's.

    python benchmarks/inference.py MODEL...

Each model needs its feed as the .npz file beside it.
"""

import statistics
import sys
import time
from pathlib import Path

import numpy as np
from processes import print_table

from onnxchain import OnnxrtRunner, SessionFromOnnx, Simplify


def ratios(path: Path, seconds: float = 6) -> list[float]:
    """One thread each, since the idle threads of one session would spin against the other's."""
    feed, found = dict(np.load(path.with_suffix(".npz"))), []
    before, after = (OnnxrtRunner(SessionFromOnnx(model, threads=1)) for model in (path, Simplify(path)))
    with before, after:
        end = time.monotonic() + seconds
        while time.monotonic() < end or len(found) < 8:
            for runner in (before, after)[:: 1 if len(found) % 2 else -1]:
                runner.infer(feed)
            found.append(after.inference_time / before.inference_time)
    return found[2:]


if __name__ == "__main__":
    rows = []
    for path in map(Path, sys.argv[1:]):
        low, median, high = statistics.quantiles(ratios(path))
        rows.append([path.stem, f"{median:.2f}", f"{low:.2f} to {high:.2f}"])
    print_table(["Model", "Inference time, simplified / original", "Quartiles"], rows)
