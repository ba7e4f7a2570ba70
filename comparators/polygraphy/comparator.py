"""A `Comparator` that is compatible with Polygraphy's."""

from __future__ import annotations

import copy
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxchain.comparators.polygraphy.compare_funcs import SimpleCompareFunc
from onnxchain.comparators.polygraphy.data_loader import DataLoader
from onnxchain.comparators.polygraphy.results import AccuracyResult, AccuracyResults, IterationResult, RunResults
from onnxchain.errors import InputError
from onnxchain.loaders.base import FilePath
from onnxchain.loaders.graph import dtypes
from onnxchain.runners.base import BaseRunner
from onnxchain.runners.inputs.feeds import adapt_to
from onnxchain.runners.inputs.real import polygraphy_json
from onnxchain.runners.isolation.isolated import Isolated

_log = logging.getLogger(__name__)
_Compare = Callable[[IterationResult, IterationResult], Mapping[str, Any]]


class Comparator:
    """Runs several runners on the same feeds and compares their outputs.

    Unlike `compare`, it does not test whether the feeds exercise the model.
    """

    @staticmethod
    def run(
        runners: Iterable[BaseRunner],
        data_loader: Iterable[Mapping[str, Any]] | None = None,
        warm_up: int | None = None,
        use_subprocess: bool | None = None,
        subprocess_timeout: float | None = None,
        subprocess_polling_interval: float | None = None,
        save_inputs_path: FilePath | None = None,
        save_outputs_path: FilePath | None = None,
    ) -> RunResults:
        """Run each runner in turn on the data loader's feeds, and return the outputs.

        `subprocess_polling_interval` has no effect, since a crash is detected immediately.
        """
        loader: Any = DataLoader() if data_loader is None else data_loader
        results, feeds = RunResults(), []
        for given in runners:
            with Isolated(given, subprocess_timeout) if use_subprocess else given as runner:
                inputs = runner.get_input_metadata()
                if not len(results):
                    if hasattr(loader, "input_metadata"):
                        loader.input_metadata = inputs
                    feeds = [copy.deepcopy(dict(feed)) for feed in loader]  # a generator may reuse its arrays
                    if not feeds:
                        raise InputError("the data loader gives no feed.")
                    if save_inputs_path:
                        polygraphy_json.write_inputs(Path(save_inputs_path), feeds)
                runner_feeds = [adapt_to(feed, {**inputs, **runner.get_optional_input_metadata()}) for feed in feeds]
                for _ in range(warm_up or 0):
                    runner.infer(runner_feeds[0])
                iterations = [
                    IterationResult(runner.infer(f), runner.last_inference_time(), runner.name) for f in runner_feeds
                ]
                results.append((runner.name, iterations))
        if save_outputs_path:
            results.save(save_outputs_path)
        return results

    @staticmethod
    def postprocess(
        run_results: RunResults, postprocess_func: Callable[[IterationResult], IterationResult]
    ) -> RunResults:
        """Apply a function to every iteration, in place."""
        for _, iterations in run_results:
            iterations[:] = map(postprocess_func, iterations)
        return run_results

    @staticmethod
    def default_comparisons(run_results: RunResults) -> list[tuple[int, int]]:
        """Return the index pairs that compare each runner with the next."""
        return list(itertools.pairwise(range(len(run_results))))

    @staticmethod
    def compare_accuracy(
        run_results: RunResults,
        fail_fast: bool = False,
        comparisons: Sequence[tuple[int, int]] | None = None,
        compare_func: _Compare | Sequence[_Compare] | None = None,
    ) -> AccuracyResults:
        """Compare the outputs of pairs of runners, and log each mismatch. `comparisons` lists the pairs by index."""
        pairs = Comparator.default_comparisons(run_results) if comparisons is None else comparisons
        if not pairs:
            raise InputError("there is nothing to compare: it takes the results of two runners or more.")
        functions = compare_func if isinstance(compare_func, Sequence) else [compare_func or SimpleCompareFunc()]
        return AccuracyResults(_accuracy(run_results, pairs, function, fail_fast) for function in functions)

    @staticmethod
    def validate(
        run_results: RunResults,
        check_inf: bool | None = None,
        check_nan: bool | None = None,
        fail_fast: bool | None = None,
    ) -> bool:
        """Return whether all outputs are free of NaN (unless `check_nan` is False) and, with `check_inf`, infinity."""
        faults = non_finite_outputs(run_results, check_nan is not False, bool(check_inf))
        found = list(itertools.islice(faults, 1 if fail_fast else None))
        for fault in found:
            _log.warning("%s", fault)
        return not found


def non_finite_outputs(run_results: RunResults, check_nan: bool = True, check_inf: bool = False) -> Iterator[str]:
    """Describe each output that has NaN or infinity."""
    tests = list(itertools.compress([("NaN", np.isnan), ("infinity", np.isinf)], [check_nan, check_inf]))
    runs = ((runner, number, outputs) for runner, each in run_results for number, outputs in enumerate(each))
    for runner, number, outputs in runs:
        for (name, value), (what, test) in itertools.product(outputs.items(), tests):
            if any(test(array).any() for array in _float_arrays(value)):
                yield f"{runner}: output {name!r} has {what} in iteration {number}"


def _accuracy(runs: RunResults, pairs: Sequence[tuple[int, int]], compare: _Compare, fail_fast: bool) -> AccuracyResult:
    result = AccuracyResult()
    for (first, first_runs), (second, second_runs) in ((runs[i], runs[j]) for i, j in pairs):
        if len(first_runs) != len(second_runs):
            raise InputError(f"{first} has {len(first_runs)} iterations, but {second} has {len(second_runs)}.")
        # Runners may share a name, and then a later pair must not hide an earlier one.
        iterations = result.setdefault((first, second), [])
        for number, (first_run, second_run) in enumerate(zip(first_runs, second_runs, strict=True)):
            iterations.append(compare(first_run, second_run))
            failed = {name: match for name, match in iterations[-1].items() if not match}
            for name, match in failed.items():
                reason = getattr(match, "reason", "it differs")
                _log.warning("%s against %s, iteration %d, output %r: %s", first, second, number, name, reason)
            if failed and fail_fast:
                return result
    return result


def _float_arrays(value: Any) -> Iterator[Any]:
    if isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _float_arrays(item)
    elif dtypes.is_float((array := np.asarray(value)).dtype):
        yield array
