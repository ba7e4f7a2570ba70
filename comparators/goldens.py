"""Check a model against a golden: feeds and outputs that were recorded earlier."""

from __future__ import annotations

import platform
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnxchain.comparators.baseline import Baseline, record
from onnxchain.comparators.compare import Criteria, judge_by_presets
from onnxchain.comparators.golden_files import MANIFEST, Golden, golden_folder, read_golden, write_golden
from onnxchain.comparators.masks import require_mask_input
from onnxchain.comparators.metrics.precision import preset_of
from onnxchain.comparators.metrics.tolerance import Tolerance, ToleranceLike, parse_tolerances, require_known_outputs
from onnxchain.comparators.metrics.values import compare_values
from onnxchain.comparators.pairing import Pairing
from onnxchain.comparators.results import CheckResult
from onnxchain.comparators.verdict import Verdict
from onnxchain.errors import InputError, listed
from onnxchain.loaders.base import FilePath, ModelSource
from onnxchain.loaders.evaluation import Evaluation
from onnxchain.loaders.graph.io import graph_fingerprint
from onnxchain.runners.base import Backend
from onnxchain.runners.inputs import polygraphy_json
from onnxchain.runners.inputs.feeds import find_feed_files, model_inputs
from onnxchain.runners.inputs.spec import Inputs, InputsLike, as_inputs, dim_choices, file_patterns, given_feeds
from onnxchain.runners.random_ops import noise_sources
from onnxchain.runners.registry import as_backend
from onnxchain.runners.side import Side, label


def compare_golden(
    golden: FilePath,
    candidate: ModelSource,
    *,
    update: bool = False,
    inputs: InputsLike = None,
    tolerance: ToleranceLike = None,
    mask: str | None = None,
    runner: str | Backend | None = None,
) -> CheckResult:
    """Check whether a model still produces a golden's stored outputs for its stored feeds.

    `golden` is a folder, or a `.json` file of outputs that Polygraphy saved. For such a file, pass its feeds as
    `inputs`. With `update`, the golden is recorded again from this model and `inputs`. Otherwise a missing golden
    raises `InputError`.
    """
    criteria = Criteria(as_inputs(inputs), parse_tolerances(tolerance), mask)
    side = Side(label(candidate, "candidate"), Evaluation([candidate]).graph(candidate), as_backend(runner))
    return check_golden(label(golden, ""), Path(golden).expanduser(), side, criteria, update)


def check_golden(name: str, path: Path, candidate: Side, criteria: Criteria, update: bool) -> CheckResult:
    """Check a loaded side against the golden at `path`, as `compare_golden` does. Reports call the golden `name`."""
    candidate.graph.validate()
    path = golden_folder(path)
    if path.suffix == ".json":
        result = _judge(name, _from_polygraphy(path, candidate, criteria.inputs), candidate, criteria)
        return _warn(result, ["Polygraphy output files are read-only, so the golden was not updated"] * update)
    if not update:
        golden = read_golden(path)
        is_stale = criteria.inputs != Inputs() and not _was_recorded_with(golden, criteria.inputs, candidate)
        stale = "the golden was recorded with other inputs than the requested ones, so its stored feeds were used"
        return _warn(_judge(name, golden, candidate, criteria), [stale] * is_stale)
    golden = _record(candidate, criteria.inputs)
    result = _judge(name, golden, candidate, criteria)
    if not result and (path / MANIFEST).exists():
        return _warn(result, ["the golden was not updated, since the model would not pass against the new one"])
    write_golden(path, golden)
    return replace(result, golden_updated=True)


def _judge(name: str, golden: Golden, candidate: Side, criteria: Criteria) -> CheckResult:
    baseline, outputs = golden.baseline, list(golden.baseline.outputs[0])
    require_known_outputs(criteria.tolerances, outputs + candidate.outputs)
    require_mask_input(criteria.mask, baseline.feeds[0])
    if golden.noise != candidate.noise:
        baseline = replace(baseline, unrepeatable=baseline.noisy)
    new = [output for output in candidate.outputs if output not in outputs]
    warnings = [f"not compared, since the golden lacks them: {listed(new, 4)}"] if new else []
    criteria = replace(criteria, inputs=replace(criteria.inputs, seed=golden.seed))
    # Compare every stored output, even one that a step has since dropped: a golden exists to catch such changes.
    return judge_by_presets(name, baseline, candidate, Pairing(outputs, [], warnings), criteria, golden.preset)


def _record(side: Side, inputs: Inputs) -> Golden:
    baseline = record(side, inputs)
    versions = {
        "backend": baseline.version,
        "onnxchain": sys.modules["onnxchain"].__version__,
        "onnx": onnx.__version__,
        "numpy": np.__version__,
        "python": platform.python_version(),
    }
    origin = {
        "model": Path(side.name).name,
        "model_sha256": graph_fingerprint(side.graph),
        "versions": versions,
        "platform": f"{platform.system()} {platform.machine()}",
        "inputs": _describe(inputs),
    }
    return Golden(baseline, inputs.seed, preset_of(side), side.noise, origin)


def _was_recorded_with(golden: Golden, inputs: Inputs, candidate: Side) -> bool:
    """Return whether the golden was recorded with the requested inputs. Real feeds are compared by value."""
    try:
        real = given_feeds(inputs, candidate.graph)
    except InputError:  # the golden's own feeds may still suit the candidate
        return False
    if real:
        return compare_values(golden.baseline.feeds, real, Tolerance(rel_l2=0)).verdict is Verdict.PASS
    return bool(golden.origin.get("inputs") == _describe(inputs))


def _describe(inputs: Inputs) -> dict[str, Any]:
    """Return the input settings in the form that they have after a round trip through JSON."""
    return {
        "seed": int(inputs.seed),
        "count": inputs.count,
        "dims": {name: list(map(int, sizes)) for name, sizes in dim_choices(inputs).items()},
        "shapes": {name: list(map(int, shape)) for name, shape in inputs.shapes.items()},
        "ranges": {name: list(map(float, span)) for name, span in inputs.ranges.items()},
        "files": [path.name for path in find_feed_files(file_patterns(inputs))],
        "feeds": len(inputs.feeds),
    }


def _from_polygraphy(path: Path, candidate: Side, inputs: Inputs) -> Golden:
    if not path.is_file():
        raise InputError(f"there is no golden at {path}. Give outputs that Polygraphy saved, or a folder to record in.")
    runs = polygraphy_json.read_outputs(path)
    outputs = [dict(iteration.outputs) for _, iterations in runs[:1] for iteration in iterations]
    if not outputs or any(set(each) != set(outputs[0]) for each in outputs):
        raise InputError(f"{path} has no iterations, or its iterations do not all have the same outputs.")
    feeds = given_feeds(inputs, candidate.graph) or [{} for _ in outputs if not model_inputs(candidate.graph)]
    if len(feeds) != len(outputs):
        raise InputError(
            f"{path} holds outputs for {len(outputs)} feeds, but {len(feeds)} are given. "
            "Give the file of Polygraphy's --save-inputs as `files` under `inputs`."
        )
    baseline = Baseline(feeds, outputs)
    if len(runs) > 1:
        baseline.warnings.append(f"of the {len(runs)} runners in the file, the first is used: {runs[0][0]!r}")
    if noise_sources(candidate.graph):  # the file does not say which outputs are random
        baseline.noisy = record(candidate, Inputs(feeds=feeds)).noisy
    return Golden(baseline, inputs.seed, "fp32", [], {})


def _warn(result: CheckResult, warnings: Iterable[str]) -> CheckResult:
    return replace(result, warnings=(*result.warnings, *warnings))
