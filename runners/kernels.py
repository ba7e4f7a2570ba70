"""What a backend's own profiler says about the kernels that it runs."""

from __future__ import annotations

import json
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from onnxchain.loaders.graph.ir import op_traits


@dataclass(frozen=True)
class Kernel:
    """One node as a backend runs it, after its own fusions."""

    name: str
    op_type: str
    seconds: float
    """The time in one run of the model: the median over the runs."""
    device: str
    is_quantized: bool
    """Whether it computes on integer weights or activations."""


def read_onnxrt_profile(path: Path, skipped_runs: int) -> list[Kernel]:
    """Read the trace that ONNX Runtime has written. The first runs warm up, and do not count."""
    runs: list[dict[tuple[str, str, str], float]] = [{}]
    for event in json.loads(path.read_bytes()):
        if event["name"] == "model_run":
            runs.append({})
        elif event["cat"] == "Node" and event["name"].endswith("_kernel_time"):
            key = event["name"].removesuffix("_kernel_time"), event["args"]["op_name"], event["args"]["provider"]
            runs[-1][key] = runs[-1].get(key, 0) + event["dur"] / 1e6
    return [
        Kernel(name, op, seconds, provider.removesuffix("ExecutionProvider"), _computes_on_integers(op))
        for (name, op, provider), seconds in median_times(runs[skipped_runs:-1])
        if op not in ("If", "Loop", "Scan")  # the nodes inside are listed too
    ]


def median_times(runs: list[dict[tuple[str, str, str], float]]) -> Iterable[tuple[tuple[str, str, str], float]]:
    keys = dict.fromkeys(key for run in runs for key in run)
    return ((key, statistics.median(run[key] for run in runs if key in run)) for key in keys)


def _computes_on_integers(op: str) -> bool:
    return op_traits.is_quantized(op) and op not in op_traits.QUANTIZERS
