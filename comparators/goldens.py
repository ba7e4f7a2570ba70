"""Check a model against a golden: feeds and outputs that were recorded earlier."""

from __future__ import annotations

import itertools
import platform
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnxchain._version import __version__
from onnxchain.comparators.criteria import Criteria, DetectionsLike, OutputsLike, make_criteria
from onnxchain.comparators.golden_files import MANIFEST, Golden, golden_folder, read_golden, write_golden
from onnxchain.comparators.judging.float16 import judge
from onnxchain.comparators.metrics.tolerance import Tolerance, ToleranceLike
from onnxchain.comparators.metrics.values import compare_values
from onnxchain.comparators.pairing import Pairing, in_floats
from onnxchain.comparators.reference.baseline import Baseline, Sample
from onnxchain.comparators.reference.recording import Request, record
from onnxchain.comparators.results import CheckResult
from onnxchain.comparators.verdict import Verdict
from onnxchain.errors import InputError, listed
from onnxchain.loaders.base import FilePath, ModelSource
from onnxchain.loaders.evaluation import Evaluation
from onnxchain.loaders.graph.io import graph_fingerprint
from onnxchain.runners.base import BackendLike, as_backend
from onnxchain.runners.inputs.feeds import model_inputs
from onnxchain.runners.inputs.real import polygraphy_json
from onnxchain.runners.inputs.real.files import find_feed_files
from onnxchain.runners.inputs.real_feeds import real_feeds
from onnxchain.runners.inputs.recurrence.recurrence import find_recurrence
from onnxchain.runners.inputs.spec import Inputs, InputsLike, dim_choices, file_patterns, has_real_feeds
from onnxchain.runners.random_ops import noise_sources
from onnxchain.runners.roles.role import RolesLike
from onnxchain.runners.side import ModelSide, label

_RUN_SETTINGS = ("labels", "state", "iterations", "generate")


def compare_golden(
    golden: FilePath,
    candidate: ModelSource,
    *,
    update: bool = False,
    inputs: InputsLike = None,
    tolerance: ToleranceLike = None,
    mask: str | None = None,
    runner: BackendLike = None,
    outputs: OutputsLike = None,
    detections: DetectionsLike = None,
    roles: RolesLike = None,
) -> CheckResult:
    """Check whether a model still produces a golden's stored outputs for its stored feeds.

    `golden` is a folder, or a `.json` file of outputs that Polygraphy saved. For such a file, pass its feeds as
    `inputs`. With `update`, the golden is recorded again from this model and `inputs`. Otherwise a missing golden
    raises `InputError`.
    """
    criteria = make_criteria(inputs, tolerance, mask, outputs, detections, roles)
    side = ModelSide(label(candidate, "candidate"), Evaluation([candidate]).graph(candidate), as_backend(runner))
    return check_golden(label(golden, ""), Path(golden).expanduser(), side, criteria, update)


def check_golden(name: str, path: Path, candidate: ModelSide, criteria: Criteria, update: bool) -> CheckResult:
    """Check a loaded side against the golden at `path`, as `compare_golden` does. Reports call the golden `name`."""
    candidate.graph.validate()
    path, criteria = golden_folder(path), criteria.generating(candidate.graph)
    if path.suffix == ".json":
        result = _judge(name, _from_polygraphy(path, candidate, criteria.inputs), candidate, criteria)
        return (
            _warn(result, "Polygraphy output files are read-only, so the golden was not updated") if update else result
        )
    if not update:
        golden = read_golden(path)
        with closing(golden.baseline):
            is_stale = criteria.inputs != Inputs() and not _was_recorded_with(golden, criteria.inputs, candidate)
            stale = "the golden was recorded with other inputs than the requested ones, so its stored feeds were used"
            result = _judge(name, golden, candidate, criteria)
            return _warn(result, stale) if is_stale else result
    golden = _record(candidate, criteria)
    result = _judge(name, golden, candidate, criteria)
    if not result and (path / MANIFEST).exists():
        return _warn(result, "the golden was not updated, since the model would not pass against the new one")
    write_golden(path, golden)
    return replace(result, golden_updated=True)


def _judge(name: str, golden: Golden, candidate: ModelSide, criteria: Criteria) -> CheckResult:
    baseline = golden.baseline
    outputs, first = list(baseline.head[0].outputs), baseline.head[0].feed | baseline.head[0].outputs
    candidate = in_floats(candidate, [name for name, value in first.items() if getattr(value, "dtype", 0) == "float32"])
    if golden.noise != candidate.noise:
        baseline = replace(baseline, unrepeatable=baseline.noisy)
    new = [output for output in candidate.outputs if output not in (*outputs, *baseline.cache_outputs)]
    warnings = [f"not compared, since the golden lacks them: {listed(new, 4)}"] if new else []
    criteria = replace(criteria, inputs=replace(criteria.inputs, seed=golden.seed))
    # Compare every stored output, even one that a step has since dropped: a golden exists to catch such changes.
    pairing = Pairing(outputs, [], warnings).selecting(criteria.outputs)
    return judge(name, baseline, candidate, pairing, criteria, golden.presets)[0]


def _record(side: ModelSide, criteria: Criteria) -> Golden:
    with closing(record(side, Request(criteria.inputs, cache_by_value=criteria.named_outputs))) as live:
        baseline = live.stored()
    versions = {
        "backend": baseline.version,
        "onnxchain": __version__,
        "onnx": onnx.__version__,
        "numpy": np.__version__,
        "python": platform.python_version(),
    }
    origin = {
        "model": Path(side.name).name,
        "model_sha256": graph_fingerprint(side.graph),
        "versions": versions,
        "platform": f"{platform.system()} {platform.machine()}",
        "inputs": _describe(criteria.inputs),
    }
    return Golden(baseline, criteria.inputs.seed, side.precisions(baseline.state), side.noise, origin)


def _was_recorded_with(golden: Golden, inputs: Inputs, candidate: ModelSide) -> bool:
    """Return whether the golden was recorded with the requested inputs. Real feeds are compared by value."""
    recorded, wanted = golden.origin.get("inputs") or {}, _describe(inputs)
    if not has_real_feeds(inputs) or any(recorded.get(key) != wanted.get(key) for key in _RUN_SETTINGS):
        return bool(recorded == wanted)
    stored = (next(runs).feed for _, runs in itertools.groupby(golden.baseline, lambda sample: sample.number))
    try:
        recurrence = find_recurrence(candidate.graph, inputs)
        for old, new in itertools.zip_longest(
            stored, real_feeds(inputs, candidate.graph, recurrence.decoder, recurrence.further_runs)
        ):
            if old is None or new is None:
                return False
            pairs = ((old.get(name), value) for name, value in new.items() if name != inputs.labels)
            if any(compare_values(a, b, Tolerance(rel_l2=0)).verdict is not Verdict.PASS for a, b in pairs):
                return False
    except InputError:  # the golden's own feeds may still suit the candidate
        return False
    return True


def _describe(inputs: Inputs) -> dict[str, Any]:
    """Return the input settings in the form that they have after a round trip through JSON."""
    return {
        "seed": int(inputs.seed),
        "count": inputs.count,
        "dims": {name: list(map(int, sizes)) for name, sizes in dim_choices(inputs).items()},
        "shapes": {name: list(map(int, shape)) for name, shape in inputs.shapes.items()},
        "ranges": {name: list(map(float, span)) for name, span in inputs.ranges.items()},
        "files": [path.name for path in find_feed_files(file_patterns(inputs))],
        "feeds": len(inputs.feeds) if isinstance(inputs.feeds, tuple) else None,
        **{
            key: dict(value) if key == "state" else value
            for key in _RUN_SETTINGS
            if (value := getattr(inputs, key)) not in (None, {})
        },
    }


def _from_polygraphy(path: Path, candidate: ModelSide, inputs: Inputs) -> Golden:
    if not path.is_file():
        raise InputError(f"there is no golden at {path}. Give outputs that Polygraphy saved, or a folder to record in.")
    runs = polygraphy_json.read_outputs(path)
    outputs = [dict(iteration.outputs) for _, iterations in runs[:1] for iteration in iterations]
    if not outputs or any(set(each) != set(outputs[0]) for each in outputs):
        raise InputError(f"{path} has no iterations, or its iterations do not all have the same outputs.")
    feeds = list(real_feeds(inputs, candidate.graph)) or [{} for _ in outputs if not model_inputs(candidate.graph)]
    if len(feeds) != len(outputs):
        raise InputError(
            f"{path} holds outputs for {len(outputs)} feeds, but {len(feeds)} are given. "
            "Give the file of Polygraphy's --save-inputs as `files` under `inputs`."
        )
    baseline = Baseline(
        [Sample(feed, each, number) for number, (feed, each) in enumerate(zip(feeds, outputs, strict=True))]
    )
    if len(runs) > 1:
        baseline.warnings.append(f"of the {len(runs)} runners in the file, the first is used: {runs[0][0]!r}")
    if noise_sources(candidate.graph):  # the file does not say which outputs are random
        with closing(record(candidate, Request(Inputs(feeds=feeds, generate=0)))) as own:
            baseline.noisy = own.noisy
    return Golden(baseline, inputs.seed, {"": "fp32"}, [], {})


def _warn(result: CheckResult, warning: str) -> CheckResult:
    return replace(result, warnings=(*result.warnings, warning))
