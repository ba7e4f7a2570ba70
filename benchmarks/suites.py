"""How the cost of a suite grows with its checks, and what the cache saves.

    python benchmarks/suites.py             # up to 1,000 tiny checks
    python benchmarks/suites.py --corpus    # also configs/suite.yaml, with the extras hub, openvino and dask

It ends with 1 if a target is missed.
"""

from __future__ import annotations

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import onnx
from click.testing import CliRunner

from onnxchain.pipeline.cli import cli

SUITE = Path(__file__).resolve().parent.parent / "configs" / "suite.yaml"
SIZES = (100, 1000)
MOST_GROWTH = 1.5
"""Of the time for one check, from the smallest suite to the largest. Quadratic work would make it 10."""
MODEL = """<ir_version: 8, opset_import: ["": 18]> g (float[n, 4] x) => (float[n, 4] y) {
    a = Constant<value_float=%d.0>()  b = Sqrt(a)  y = Mul(x, b) }"""


def matrix(count: int) -> dict[str, object]:
    return {
        "matrix": {"n": list(range(count))},
        "models": {"folded": {"from": "${n}.onnx", "steps": ["FoldConstants"]}},
        "checks": [{"reference": "${n}.onnx", "candidate": "folded"}],
    }


def listed(count: int) -> dict[str, object]:
    return {
        "models": {f"m{n}": {"from": f"{n}.onnx", "steps": ["FoldConstants"]} for n in range(count)},
        "checks": [{"reference": f"{n}.onnx", "candidate": f"m{n}"} for n in range(count)],
    }


def timed(*arguments: object) -> float:
    """The CPU time of a command in this process, so that neither starting up nor other programs count."""
    started = time.process_time()
    result = CliRunner().invoke(cli, list(map(str, arguments)))
    if result.exit_code:
        sys.exit(result.output)
    return time.process_time() - started


def measure(folder: Path, form: Callable[[int], dict[str, object]], count: int) -> list[float]:
    os.environ["ONNXCHAIN_CACHE_DIR"] = str(folder / f"cache-{form.__name__}-{count}")
    config = folder / "suite.yaml"
    config.write_text(json.dumps(form(count)))
    reports = [f"--{kind}={folder / kind}" for kind in ("json", "junit", "markdown", "html")]
    return [timed("run", config), timed("run", config, "--plan"), timed("run", config, *reports)]


def growth(folder: Path) -> bool:
    for number in range(max(SIZES)):
        onnx.save(onnx.parser.parse_model(MODEL % (number + 2)), folder / f"{number}.onnx")
    measure(folder, matrix, 2)  # imports
    print("Milliseconds for each check\nconfig   checks  first run  --plan  cached, with all reports")
    is_linear = True
    for form in (matrix, listed):
        each = [[1e3 * seconds / count for seconds in measure(folder, form, count)] for count in SIZES]
        for count, (first, plan, cached) in zip(SIZES, each, strict=True):
            print(f"{form.__name__:8} {count:6} {first:10.1f} {plan:7.1f} {cached:7.1f}")
        is_linear &= all(large <= MOST_GROWTH * small for small, large in zip(each[0], each[-1], strict=True))
    return is_linear


def corpus(folder: Path) -> bool:
    def run(cache: str, *options: str) -> tuple[float, list[str]]:
        words = [sys.executable, "-m", "onnxchain", "run", SUITE, "--json", folder / "report.json", *options]
        started = time.perf_counter()
        subprocess.run(
            words, env=os.environ | {"ONNXCHAIN_CACHE_DIR": str(folder / cache)}, capture_output=True, check=True
        )
        seconds = time.perf_counter() - started
        return seconds, [check["verdict"] for check in json.loads((folder / "report.json").read_text())["checks"]]

    runs = {"first run": run("one"), "second run": run("one"), "first run with --jobs 2": run("two", "--jobs", "2")}
    for name, (seconds, verdicts) in runs.items():
        print(f"{name:24} {seconds:5.1f} s  {verdicts.count('pass')} of {len(verdicts)} pass")
    first, second, spread = runs.values()
    return second[0] <= first[0] / 5 and first[1] == second[1] == spread[1]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", action="store_true")
    with tempfile.TemporaryDirectory() as scratch:
        parts = [growth, corpus] if parser.parse_args().corpus else [growth]
        is_met = all([part(Path(scratch)) for part in parts])  # noqa: C419
    print("The targets are met." if is_met else "A target is missed.")
    sys.exit(not is_met)
