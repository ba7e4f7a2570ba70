"""Translating the options of `polygraphy run` to checks, and running them."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from onnxchain.comparators.criteria import Criteria
from onnxchain.comparators.polygraphy import metric_funcs
from onnxchain.comparators.polygraphy.as_metric import as_tolerances
from onnxchain.comparators.polygraphy.comparator import Comparator, non_finite_outputs
from onnxchain.comparators.polygraphy.compare_funcs import ByOutput, SimpleCompareFunc
from onnxchain.comparators.polygraphy.data_loader import NO_INPUT, DataLoader
from onnxchain.comparators.polygraphy.results import RunResults
from onnxchain.comparators.verdict import Verdict
from onnxchain.errors import InputError
from onnxchain.loaders.evaluation import Evaluation
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.io import require_file
from onnxchain.loaders.tensor_metadata import TensorMetadata
from onnxchain.name_patterns import by_name
from onnxchain.pipeline.config.builder import ConfigBuilder
from onnxchain.pipeline.config.chains import Config
from onnxchain.pipeline.config.checks import Check, GoldenFile, ModelOnRunner
from onnxchain.pipeline.config.document import wrap
from onnxchain.pipeline.execution.run import local_run
from onnxchain.pipeline.reports.report import Report
from onnxchain.pipeline.reports.results import PipelineCheck
from onnxchain.runners.inputs.feeds import Feed, feed_shapes, fits, model_inputs
from onnxchain.runners.inputs.real import polygraphy_json
from onnxchain.runners.inputs.real_feeds import real_feeds
from onnxchain.runners.inputs.spec import Inputs
from onnxchain.runners.onnxrt import OnnxrtBackend
from onnxchain.runners.trt.backend import TrtBackend

_log = logging.getLogger(__name__)
_Shapes = Mapping[str, list[int]]
_FUNCTIONS: dict[str, tuple[Any, dict[str, float]]] = {
    "simple": (SimpleCompareFunc, {"atol": 1e-5, "rtol": 1e-5}),
    "l2": (metric_funcs.L2CompareFunc, {"l2_threshold": 1e-5}),
    "cosine_similarity": (metric_funcs.CosineSimilarityCompareFunc, {"cosine_similarity_threshold": 0.997}),
    "psnr": (metric_funcs.PsnrCompareFunc, {"psnr_threshold": 30.0}),
    "snr": (metric_funcs.SnrCompareFunc, {"snr_threshold": 20.0}),
}
"""The class of each compare function, and its limits with their defaults."""


@dataclass(frozen=True, kw_only=True)
class PolygraphyRun:
    """The options of one command, named as its flags are."""

    model: str
    runners: Sequence[str]
    functions: Sequence[str]
    limits: Mapping[str, Mapping[str, float]]
    """For each flag such as `atol`, its values by output name."""
    fp16: bool
    trt_min_shapes: _Shapes
    trt_opt_shapes: _Shapes
    trt_max_shapes: _Shapes
    providers: Sequence[str]
    onnx_outputs: Sequence[str]
    trt_outputs: Sequence[str]
    exclude_outputs: Sequence[str]
    output_types: Sequence[str]
    input_shapes: _Shapes
    val_range: Mapping[str, tuple[float, float]]
    iterations: int | None
    seed: int | None
    load_inputs: Sequence[str]
    save_inputs: str | None
    load_outputs: Sequence[str]
    save_outputs: str | None
    validate: bool
    no_locate: bool

    def report(self) -> Report:
        """Run the model, save what was asked for, and return the results of the checks."""
        self._require_valid()
        config = replace(self._config, checks=self._checks())
        if self.save_inputs:
            polygraphy_json.write_inputs(Path(self.save_inputs), self._feeds)
        # The checks come first, since they may read the file that the outputs are then saved to.
        report = local_run(config, not self.no_locate).report([config]) if config.checks else Report()
        if not (self.save_outputs or self.validate or not config.checks):
            return report
        return replace(report, checks=(*report.checks, *self._run_alone(is_all=not config.checks)))

    def _require_valid(self) -> None:
        if not self.runners:
            raise InputError("name a runner: --onnxrt, --trt or both.")
        for path in filter(None, (self.save_inputs, self.save_outputs, *self.load_outputs)):
            if not path.endswith(".json"):
                raise InputError(f"{path}: saved inputs and outputs are one file, whose name ends in .json.")
        for path in self.load_outputs:
            require_file(Path(path).expanduser())
        for name, (_, defaults) in _FUNCTIONS.items():
            for key in (key for key in defaults if self.limits[key] and name not in self.functions):
                raise InputError(f"--{key.replace('_', '-')} has no effect without `--compare {name}`.")
        if self.providers and "onnxrt" not in self.runners:
            _log.warning("--providers has no effect without --onnxrt.")
        if (self._shape_ranges_given or self.fp16) and "trt" not in self.runners:
            _log.warning("--fp16 and the --trt-…-shapes flags have no effect without --trt.")
        self._by_input(self.input_shapes)

    @property
    def _seed(self) -> int:
        return DataLoader(self.seed).seed

    @property
    def _shape_ranges_given(self) -> _Shapes:
        """For each input that has a range, the shape to feed by default."""
        given = map(self._by_input, (self.trt_max_shapes, self.trt_min_shapes, self.trt_opt_shapes))
        return {name: shape for shapes in given for name, shape in shapes.items()}

    def _by_input(self, shapes: _Shapes) -> _Shapes:
        return by_name(shapes, model_inputs(self._graph), NO_INPUT)

    @cached_property
    def _config(self) -> Config:
        lists = [list(names) for names in (self.onnx_outputs, self.trt_outputs)]
        marked = "all" if ["mark", "all"] in lists or ["*"] in lists else [*lists[0], *lists[1]]
        options = {"outputs": marked, "exclude_outputs": [*self.exclude_outputs], "mark_types": [*self.output_types]}
        steps = (
            [{"ModifyOutputs": {key: value or None for key, value in options.items()}}] if any(options.values()) else []
        )
        models = wrap({self.model: {"from": self.model, "steps": steps}}, "")
        return ConfigBuilder(Path(), {"models": models}).build()

    @cached_property
    def _graph(self) -> Graph:
        chain = self._config.models[self.model].chain
        graph = Evaluation([chain]).graph(chain)
        graph.validate()
        return graph

    @cached_property
    def _feeds(self) -> list[Feed]:
        """The feeds. Generated ones equal Polygraphy's, so that outputs which it saved compare without their inputs."""
        if self.load_inputs:
            return list(real_feeds(Inputs(files=self.load_inputs), self._graph))
        inputs, shapes = model_inputs(self._graph), TensorMetadata()
        for name, shape in {**self._shape_ranges_given, **self._by_input(self.input_shapes)}.items():
            shapes.add(name, None, shape)
        loader = DataLoader(self._seed, self.iterations or self._saved_iterations(), shapes, dict(self.val_range))
        loader.input_metadata = inputs
        feeds: list[Feed] = [dict(feed) for feed in loader]
        for name, value in feeds[0].items():
            if not fits(value.shape, declared := inputs[name].shape):
                raise InputError(f"input {name!r} has the shape {list(declared or ())}, not {list(value.shape)}.")
        return feeds

    def _saved_iterations(self) -> int | None:
        runs = polygraphy_json.read_outputs(Path(self.load_outputs[0])) if self.load_outputs else []
        return len(runs[0][1]) or None if runs else None

    @cached_property
    def _sides(self) -> dict[str, ModelOnRunner]:
        fed = feed_shapes(self._feeds[0])
        given = list(map(self._by_input, (self.trt_min_shapes, self.trt_opt_shapes, self.trt_max_shapes)))
        ranges = {name: [shapes.get(name, fed[name]) for shapes in given] for name in self._shape_ranges_given}
        sides = {"onnxrt": ModelOnRunner(self.model, "onnxruntime", OnnxrtBackend(list(self.providers) or None))}
        if "trt" in self.runners:
            backend = TrtBackend("fp16" if self.fp16 else "fp32", shape_ranges=ranges)
            sides["trt"] = ModelOnRunner(self.model, "tensorrt", backend)
        return {name: sides[name] for name in self.runners}

    def _checks(self) -> list[Check]:
        def check(reference: ModelOnRunner | GoldenFile, candidate: ModelOnRunner, reference_is_first: bool) -> Check:
            tolerances = as_tolerances([self._function(name) for name in self.functions], reference_is_first)
            # With `generate=0`, a decoder's cache is compared by its values, like any other output.
            inputs = Inputs(feeds=self._feeds, seed=self._seed, generate=0)
            return Check(reference, candidate, Criteria(inputs, tolerances))

        sides = self._sides
        checks = [check(sides["onnxrt"], sides["trt"], self.runners[0] == "onnxrt")] if len(sides) > 1 else []
        saved = [GoldenFile(path, Path(path).expanduser()) for path in self.load_outputs]
        return checks + [check(golden, side, False) for golden in saved for side in sides.values()]

    def _function(self, name: str) -> ByOutput:
        kind, defaults = _FUNCTIONS[name]
        function: ByOutput = kind(**{key: {"": default, **self.limits[key]} for key, default in defaults.items()})
        return function

    def _run_alone(self, is_all: bool) -> list[PipelineCheck]:
        """Run each runner for its outputs. `is_all` means that this is all that the command does."""
        results = RunResults()
        checks = []
        warnings = ("there is one runner and no --load-outputs, so nothing was compared",) if is_all else ()
        for name, side in self._sides.items():
            runner = side.backend.runner(self._graph, self._feeds)
            runner.name = f"{name}-runner"
            own = Comparator.run([runner], self._feeds)
            results.extend(own)
            fault = next(non_finite_outputs(own, check_inf=True), None) if self.validate else None
            if self.validate or is_all:
                check = PipelineCheck(
                    name=f"{'validating' if self.validate else 'running'} {side}",
                    reference="",
                    candidate=str(side),
                    verdict=Verdict.MISMATCH if fault else Verdict.PASS,
                    reason=fault,
                    seed=self._seed,
                    has_run=True,
                    feeds=tuple(map(feed_shapes, self._feeds)),
                    warnings=warnings,
                )
                checks.append(check)
        if self.save_outputs:
            results.save(self.save_outputs)
        return checks
