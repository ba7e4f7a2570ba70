"""The judges of all outputs of one check."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from onnxchain.comparators.criteria import Criteria
from onnxchain.comparators.judging.conclusion import UNREPEATABLE
from onnxchain.comparators.judging.decoder_cache import cache_result, pattern_of
from onnxchain.comparators.judging.masks import kept_positions, mask_applies
from onnxchain.comparators.judging.near_ties import NearTies, find_decisions, outputs_after
from onnxchain.comparators.judging.output_judge import OutputJudge
from onnxchain.comparators.judging.output_plan import plan_outputs
from onnxchain.comparators.judging.partners import DetectionOutputs
from onnxchain.comparators.judging.rounding_verdicts import Rounding
from onnxchain.comparators.judging.worst_samples import WorstSamples
from onnxchain.comparators.metrics.detections import DetectionMatching
from onnxchain.comparators.metrics.distance import quick_error
from onnxchain.comparators.metrics.metric import Observation
from onnxchain.comparators.metrics.output_result import OutputResult, merge
from onnxchain.comparators.metrics.tolerance import PRESETS, TASK_LIMITS
from onnxchain.comparators.metrics.values import compare_values
from onnxchain.comparators.reference.baseline import Baseline, Outputs, Sample
from onnxchain.comparators.verdict import Verdict
from onnxchain.errors import listed
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.name_patterns import by_name, matching
from onnxchain.runners.inputs.feeds import Feed, feed_shapes
from onnxchain.runners.inputs.spec import given_roles
from onnxchain.runners.precision import Precision, lowest
from onnxchain.runners.roles.outputs import output_roles
from onnxchain.runners.roles.role import Role
from onnxchain.runners.side import Side


class OutputJudges:
    """Chooses how each output is judged, passes each run on to its judge, and collects the results."""

    def __init__(
        self,
        reference: Side | None,
        baseline: Baseline,
        candidate: Side,
        names: Sequence[str],
        criteria: Criteria,
        presets: Mapping[str, Precision],
        is_search: bool,
        is_half: bool,
    ) -> None:
        """`presets` has the default for each output. A search has rounded its candidate itself, so that is not
        measured. `is_half` says that the reference is known to round."""
        self._baseline, self._criteria = baseline, criteria
        model = reference.traceable if reference else None
        samples, given = baseline.first_runs(), given_roles(criteria.inputs)
        graph, first = (model or candidate).graph, samples[0]
        known = [*candidate.outputs, *first.outputs, *baseline.cache_outputs, *(reference.outputs if reference else ())]
        given = by_name(
            given, [*known, *first.feed], "the role of {} is given, which is neither an input nor an output."
        )
        by_value = {name for pattern in criteria.named_outputs for name in matching(pattern, baseline.cache_outputs)}
        cache = [name for name in baseline.cache_outputs if name not in by_value]
        self.cache = cache if set(names) - set(cache) else []
        self._order, names = names, [name for name in names if name in first.outputs and name not in self.cache]
        self._detections: DetectionOutputs | None = None
        if criteria.detections:
            self._detections = DetectionOutputs(criteria, criteria.detections, samples, graph, given)
            names = [name for name in names if name not in self._detections.names or name in self._detections.followers]
        self._followers = set(self._detections.followers if self._detections else ())
        trials = {name: [sample.outputs[name] for sample in samples] for name in names if name not in self._followers}
        roles = output_roles(graph, trials, given)
        self._decided = outputs_after(graph, find_decisions(graph))
        plans = plan_outputs(
            criteria,
            samples,
            names,
            graph=graph,
            roles=roles,
            presets=presets,
            is_generated=baseline.is_generated,
            others=known,
            decided=self._decided,
        )
        counts_later_runs = not baseline.is_cache or bool(criteria.inputs.generate)
        self.judges = {
            name: OutputJudge(plan, counts_later_runs=counts_later_runs) for name, plan in plans.items() if plan
        }
        self.needed = [*self.judges, *(self._detections.names if self._detections else ())]
        """The outputs that the candidate must have."""
        self.not_judged = [name for name in names if name not in self.needed]
        for judge in self.judges.values():  # the quantized presets mean the task's limits, for whoever names one
            judge.is_rounding = judge.plan.needs_task and (is_search or not judge.plan.is_default)
        self._masked = {name for name in self.judges if mask_applies(samples, name, criteria.mask, candidate.graph)}
        self._near_ties = None
        if model and candidate.traceable and self._decided:
            self._near_ties = NearTies(model, candidate.traceable, criteria.inputs.seed)
        self._runs = self._explained = 0
        own = {name: judge for name, judge in self.judges.items() if not (is_search or name in self._followers)}
        self._rounding = Rounding(reference, candidate, baseline, own, criteria.inputs.seed, is_half)
        self.worst = WorstSamples(self._image_input(first.feed))
        self.doubts: dict[str, str] = {}
        """For some outputs, why they could not have shown a fault. `results` fills it in."""

    def close(self) -> None:
        self._rounding.close()
        if self._near_ties:
            self._near_ties.close()

    def update(
        self, sample: Sample, feeds: tuple[Feed, Feed], actual: Outputs, texts: Sequence[tuple[str, str]]
    ) -> None:
        """Take in a run, with the whole feed of each side, and the `texts` that it completes."""
        self._runs += 1
        if self._detections and all(name in actual for name in self._detections.names):
            self._detections.matching.update(Observation(sample.outputs, actual, number=sample.number))
        keeps = dict(self._keeps(sample, actual))
        expected, errors = sample.outputs | self._past_near_ties(sample, feeds, actual, keeps), [0.0]
        denoisers = self._rounding.observe(sample, feeds[0], actual, keeps)
        for name, keep in keeps.items():
            values = expected[name], actual[name]
            if self._detections and name in self._followers and all(each in actual for each in self._detections.names):
                values = self._detections.between_partners(name, sample.outputs, actual)
            observation = Observation(
                *values, sample.feed, sample.labels, keep, sample.number, sample.step, sample.is_probe, texts
            )
            self.judges[name].update(observation, denoisers.get(name))
            errors.append(quick_error(*values, keep) if sample.name else 0)
        self.worst.update(sample, max(errors), self._matching())

    def results(self, missing: Mapping[str, OutputResult], feed_count: int) -> dict[str, OutputResult]:
        """Return the result of each output, given those of the outputs that the candidate lacks."""
        results, self.doubts = self._rounding.results(feed_count)
        results |= {name: judge.result() for name, judge in self.judges.items() if name not in results}
        blank = "the reference is empty or NaN on every feed"
        self.doubts |= {
            name: blank for name, judge in self.judges.items() if judge.is_blank and name not in self._followers
        }
        for name in self._detections.names if self._detections else ():
            assert self._detections is not None
            results[name] = merge([self._detections.matching.result(), *([results[name]] if name in results else [])])
        decided = [name for name in self._decided if name in self.judges]
        preset = lowest(filter(None, (self.judges[name].plan.preset for name in decided)))
        if self._near_ties and self._near_ties.too_many(self._runs, self._explained, preset):
            reason = f"{self.near_ties:,} decisions differ, which is too many to put down to near ties"
            flipped = OutputResult(verdict=Verdict.MISMATCH, reason=reason, worst_feed=0)
            results |= {name: merge([results[name], flipped]) for name in decided}
        results |= {name: result for name, result in missing.items() if name not in self.cache}
        for name in self._baseline.unrepeatable.intersection(results).difference(missing):
            results[name] = replace(results[name], verdict=Verdict.INCONCLUSIVE, reason=UNREPEATABLE, feed=0)
        ordered = {name: results[name] for name in (*self._order, *results) if name in results}
        if self.cache:
            judges = {name: judge for name, judge in self.judges.items() if name not in self._baseline.unrepeatable}
            ordered[pattern_of(self.cache)] = cache_result(judges, [name for name in self.cache if name in missing])
        return ordered

    @property
    def near_ties(self) -> int:
        return sum(self._near_ties.flips.values()) if self._near_ties else 0

    def roles(self) -> dict[str, Role]:
        """Return the roles of the outputs whose verdict rests on one."""
        judges = ((name, judge, judge.plan.role) for name, judge in self.judges.items())
        roles = {
            name: role
            for name, judge, role in judges
            if role and (judge.is_judged_by_task or set(TASK_LIMITS) & set(judge.plan.tolerance.limits()))
        }
        return roles | (self._detections.roles if self._detections else {})

    def warnings(self) -> Iterator[str]:
        yield from self._rounding.warnings
        if self._criteria.mask and not self._masked:
            yield f"the mask {self._criteria.mask!r} fits no output"
        if self._near_ties and self.near_ties:
            kinds = ", ".join(f"{count:,} of {op}" for op, count in self._near_ties.flips.items())
            yield f"decisions differ where their scores are within the tolerance and nearly tied: {kinds}"
        if unused := [name for name in self._criteria.tolerances if name and not matching(name, self.needed)]:
            yield f"the tolerance for {listed(unused, 4)} has no effect, since no such output is judged"

    def _matching(self) -> DetectionMatching | None:
        own = (
            metric
            for judge in self.judges.values()
            for metric in judge.metrics
            if isinstance(metric, DetectionMatching)
        )
        return self._detections.matching if self._detections else next(own, None)

    def _image_input(self, feed: Feed) -> str | None:
        """Return the input that holds images, if they come from files or have boxes to show."""
        names = [name for name, role in self._baseline.roles.items() if role.kind == "image"]
        shapes = feed_shapes(feed) if self._matching() else {}
        return next(
            iter(names or [name for name, shape in shapes.items() if len(shape) == 4 and 3 in shape[1::2]]), None
        )

    def _keeps(self, sample: Sample, actual: Outputs) -> Iterator[tuple[str, Array | None]]:
        """Yield each output to judge in a run, with the positions that count."""
        for name in (name for name in self.judges if name in actual):
            keep = kept_positions(sample, name, self._criteria.mask) if name in self._masked else None
            if sample.mask and keep is None and not sample.step and len(shape := np.shape(sample.outputs[name])) > 2:
                keep = kept_positions(sample, name, sample.mask)
                if keep is None and sample.feed[sample.mask].shape[-1] in shape[1:]:
                    continue  # it has padded positions, on another axis
            yield name, keep

    def _past_near_ties(
        self, sample: Sample, feeds: tuple[Feed, Feed], actual: Outputs, keeps: Mapping[str, Array | None]
    ) -> Outputs:
        """Return the reference's outputs for the candidate's decisions, if these differ and only on near ties."""
        if self._near_ties is None or not self._near_ties.is_trying:
            return {}
        plans = {
            name: self.judges[name].plan for name in self._decided if name in keeps and name not in self._followers
        }
        limits = {name: PRESETS[plan.preset] for name, plan in plans.items() if plan.preset and not plan.needs_task}
        results = (compare_values(sample.outputs[name], actual[name], limits[name], keeps[name]) for name in limits)
        if all(result.verdict is Verdict.PASS for result in results):
            return {}
        outputs = self._near_ties.explain(feeds, actual, limits)
        self._explained += outputs is not None
        return outputs or {}
