"""Simplify and FoldConstants against four other tools: time, memory, nodes, size, and whether the result is right.

    python benchmarks/peers.py --peers PYTHON MODEL...

PYTHON is an interpreter that has the peers. A model's feed, if it has one, is the .npz file beside it.
"""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from processes import ONNXCHAIN, Cost, in_turns, print_table

OURS = ("Simplify", "FoldConstants")
PEERS = {
    "Polygraphy": "from polygraphy.backend.onnx import *; save_onnx(fold_constants(onnx_from_path(src)), dst)",
    "onnxslim": "import onnxslim; onnxslim.slim(src, dst)",
    "onnxsim": "import onnx, onnxsim; onnx.save(onnxsim.simplify(src)[0], dst, save_as_external_data=huge)",
    "onnxscript": "import onnx_ir as ir, onnxscript.optimizer as o; m = ir.load(src); o.optimize(m); "
    "ir.save(m, dst, external_data='out.data' if huge else None)",
}
COPY = "Plain copy"
"""`cp` of the model's files, which is the least that a tool that writes them can take."""
PRELUDE = "import os, sys; src, dst = sys.argv[1:]; huge = os.path.exists(src + '.data'); "


@dataclass(frozen=True)
class Outcome:
    cost: Cost
    nodes: int
    megabytes: float
    verdict: str

    def __str__(self) -> str:
        wrong = "" if self.verdict == "pass" else f", **{self.verdict}**"
        return f"{self.cost.seconds:.2f} / {self.cost.megabytes:.0f} / {self.nodes} / {self.megabytes:.0f}{wrong}"


def judge(model: Path, result: Path, cost: Cost, scratch: Path) -> Outcome:
    report, feed = scratch / "report.json", model.with_suffix(".npz")
    subprocess.run([*ONNXCHAIN, "inspect", result, "--json", report], capture_output=True, check=True)
    nodes = sum(count for op, count in json.loads(report.read_text())["ops"].items() if op != "Constant")
    options = ["--tolerance", "fp32", *(["--inputs", feed] if feed.exists() else [])]
    code = subprocess.run([*ONNXCHAIN, "compare", model, result, *options], capture_output=True).returncode
    size = sum(file.stat().st_size for file in result.parent.iterdir()) / 1e6
    return Outcome(cost, nodes, size, {0: "pass", 1: "mismatch", 4: "inconclusive"}.get(code, "does not run"))


def race(model: Path, python: str, runs: int, peers: list[str]) -> tuple[float, dict[str, Outcome | None]]:
    """Return the seconds of a plain copy, and each tool's outcome."""
    with tempfile.TemporaryDirectory() as folder:
        results = {tool: Path(folder, tool, "out.onnx") for tool in (*OURS, *PEERS, COPY)}
        commands = {step: [*ONNXCHAIN, "apply", model, results[step], step] for step in OURS}
        commands |= {peer: [python, "-c", PRELUDE + PEERS[peer], model, results[peer]] for peer in peers}
        commands[COPY] = ["cp", "--reflink=never", *model.parent.glob(f"{model.name}*"), results[COPY].parent]

        def clear(tool: str) -> None:
            shutil.rmtree(results[tool].parent, ignore_errors=True)
            results[tool].parent.mkdir()

        costs = in_turns(commands, runs, clear, patience=15)
        copying = costs.pop(COPY).seconds
        return copying, {
            tool: judge(model, results[tool], cost, Path(folder)) if cost and results[tool].exists() else None
            for tool, cost in costs.items()
        }


def against_the_best(outcomes: dict[str, dict[str, Outcome | None]]) -> None:
    rows, speedups = [], {step: [] for step in OURS}
    for name, found in outcomes.items():
        peers, ours = [found[peer] for peer in PEERS if found.get(peer)], [found[step] for step in OURS]
        if not (peers and all(ours)):
            continue
        for step in OURS:
            speedups[step].append(min(peer.cost.seconds for peer in peers) / found[step].cost.seconds)
        memory = max(one.cost.megabytes for one in ours) / min(peer.cost.megabytes for peer in peers)
        nodes = f"{ours[0].nodes} / {min(peer.nodes for peer in peers)}"
        rows.append([name, nodes, *(f"{speedups[step][-1]:.1f}x" for step in OURS), f"{memory:.2f}"])
    rows.append(["geometric mean", "", *(f"{statistics.geometric_mean(speedups[step]):.1f}x" for step in OURS), ""])
    print_table(["Model", "Nodes, ours / best", *(f"Speed-up, {step}" for step in OURS), "Memory, ours / best"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--peers", default=sys.executable)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=PEERS, default=list(PEERS), help="the peers to run")
    arguments = parser.parse_args()
    copying, outcomes = {}, {}
    for model in arguments.models:
        copying[model.stem], outcomes[model.stem] = race(model, arguments.peers, arguments.runs, arguments.only)
        print(model.stem, *outcomes[model.stem].values(), sep="; ", file=sys.stderr)
    print("Seconds / peak MB / nodes / MB on disk\n")
    rows = [
        [name, *(outcome or "fails" for outcome in found.values()), f"{copying[name]:.2f}"]
        for name, found in outcomes.items()
    ]
    print_table(["Model", *OURS, *arguments.only, COPY], rows)
    against_the_best(outcomes)


if __name__ == "__main__":
    main()
