"""Timing whole processes."""

import os
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

ONNXCHAIN = [str(Path(sys.executable).with_name("onnxchain"))]
_ENVIRONMENT = os.environ | {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1", "NNCF_CI": "1"}


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float


def measure(command: Sequence[object], timeout: float = 300) -> Cost | None:
    """Wall time and peak resident memory, or None if the command fails.

    A child starts out with its parent's peak, so call this only from a process that has stayed small.
    """
    started = time.perf_counter()
    quiet = subprocess.DEVNULL
    process = subprocess.Popen([str(word) for word in command], stdout=quiet, stderr=quiet, env=_ENVIRONMENT)
    timer = threading.Timer(timeout, process.kill)
    timer.start()
    _, process.returncode, usage = os.wait4(process.pid, 0)
    seconds = time.perf_counter() - started
    timer.cancel()
    return None if process.returncode else Cost(seconds, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3))


def in_turns(
    commands: Mapping[str, Sequence[object]], runs: int, before: Callable[[str], object] = id, patience: float = 300
) -> dict[str, Cost | None]:
    """The median cost of each command. They take turns, so that a machine that drifts is fair to all.

    A command that takes more than `patience` seconds is not repeated.
    """
    costs: dict[str, list[Cost | None]] = {name: [] for name in commands}
    for _ in range(runs):
        for name, command in commands.items():
            if all(cost and cost.seconds <= patience for cost in costs[name]):
                before(name)
                costs[name].append(measure(command))
    return {name: None if None in found else _median(found) for name, found in costs.items()}


def _median(costs: list[Cost]) -> Cost:
    return Cost(statistics.median(c.seconds for c in costs), statistics.median(c.megabytes for c in costs))


def print_table(heads: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    for row in (heads, ["---"] * len(heads), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
    print()
