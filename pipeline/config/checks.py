"""The kinds of check that a config can have, and how they are parsed."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from onnxchain.comparators.criteria import Criteria, OutputsLike
from onnxchain.comparators.metrics.detections import Detections
from onnxchain.comparators.metrics.tolerance import ToleranceLike
from onnxchain.comparators.results import check_title
from onnxchain.loaders.frameworks.torch_module import TorchModule
from onnxchain.pipeline.config.binder import Binder
from onnxchain.pipeline.config.document import ABSENT, Entry
from onnxchain.runners.base import Backend
from onnxchain.runners.inputs.real.files import find_feed_files
from onnxchain.runners.inputs.spec import HINTS, Inputs, feed_sources, file_patterns, with_roles
from onnxchain.runners.roles.role import RolesLike, parse_roles

KINDS = {
    "reference": (
        "candidate",
        "tolerance",
        "mask",
        "outputs",
        "detections",
        "roles",
        "inputs",
        "max_slowdown",
        "locate",
    ),
    "golden": ("candidate", "tolerance", "mask", "outputs", "detections", "roles", "inputs"),
    "builds": ("inputs",),
}
"""The key that selects each kind of check, mapped to the other keys that the kind accepts."""


@dataclass(frozen=True)
class ModelOnRunner:
    """One side of a check: a model and the runner to run it on."""

    model: str
    runner: str
    backend: Backend

    def __str__(self) -> str:
        return f"{self.model}@{self.runner}"


@dataclass(frozen=True)
class GoldenFile:
    """The location of a golden: stored feeds and outputs that serve as a check's reference."""

    name: str
    """The path as written in the config."""
    path: Path

    def __str__(self) -> str:
        return self.name


@dataclass(frozen=True)
class ModuleReference:
    """A PyTorch module that serves as a check's reference."""

    name: str
    module: TorchModule

    def __str__(self) -> str:
        return self.name


Reference = ModelOnRunner | GoldenFile | ModuleReference


@dataclass(frozen=True)
class Check:
    """One check of a config: a candidate, its reference and the criteria for passing."""

    reference: Reference | None
    """None if the candidate only has to build."""
    candidate: ModelOnRunner
    criteria: Criteria
    shares_inputs: bool = False
    """Whether the check uses the config's top-level `inputs`, which may also name dimensions of other models."""
    locate: bool = True
    """Whether to find the node that causes a mismatch."""
    max_memory: int | None = None
    """The memory limit, in bytes, for locating a mismatch."""
    name: str = ""
    """The name that `-k` matches. It is unique within the config file."""
    records: bool = False
    """Whether updating goldens records this check's golden from its candidate."""
    rank: int = 0
    """How many of the layers that cost the most accuracy to list."""

    @property
    def title(self) -> str:
        return check_title(self.candidate, self.reference)

    @property
    def sides(self) -> list[ModelOnRunner]:
        """The sides that run a model, reference first. Feeds are generated for the first one."""
        return [side for side in (self.reference, self.candidate) if isinstance(side, ModelOnRunner)]


def read_inputs(entry: Entry, binder: Binder) -> Inputs:
    """Parse an `inputs` section, and verify that the files it names exist."""
    inputs = binder.build(Inputs, entry, "inputs")
    with entry.mapping("inputs").get("files", entry).blamed():
        find_feed_files(file_patterns(inputs))
    for name, source in feed_sources(inputs).items():
        with entry.mapping("inputs")[name].blamed():
            source.require_files()
    return inputs


def read_checks(
    entry: Entry, binder: Binder, shared: Inputs, find_side: Callable[[Entry, bool], ModelOnRunner | ModuleReference]
) -> list[Check]:
    """Parse one item of `checks` into a check for each of its candidates."""
    keys = entry.mapping("a check", [*KINDS, *KINDS["reference"]])
    kind = next((key for key in KINDS if key in keys and keys[key].items()), None)
    if kind is None:
        raise entry.error("a check needs a reference, a golden or `builds`.")
    for key, value in keys.items():
        if key != kind and key not in KINDS[kind] and value.value is not None:
            raise value.error(f"a check with `{kind}` cannot have `{key}`.")
    candidates = keys.get("builds" if kind == "builds" else "candidate", ABSENT).items()
    if not candidates:
        raise entry.error("a check needs a candidate.")
    criteria = _read_criteria(keys, binder, shared)
    reference: Reference | None = find_side(keys[kind], True) if kind == "reference" else None
    if kind == "golden":
        reference = GoldenFile(keys[kind].text(kind), Path(binder.path(keys[kind].text(kind))))
    locate = binder.convert(keys.get("locate", ABSENT), bool | None, "locate") is not False
    checks = []
    for candidate in candidates:
        if not isinstance(side := find_side(candidate, False), ModelOnRunner):
            raise candidate.error("a PyTorch module can only be the reference. To get a model, add OnnxFromTorch.")
        checks.append(Check(reference, side, criteria, "inputs" not in keys, locate))
    return checks


def _read_criteria(keys: Mapping[str, Entry], binder: Binder, shared: Inputs) -> Criteria:
    inputs = read_inputs(keys["inputs"], binder) if "inputs" in keys else shared
    tolerances = binder.convert(keys.get("tolerance", ABSENT), ToleranceLike, "tolerance") or {}
    mask = keys["mask"].text("mask") if "mask" in keys and keys["mask"].value is not None else None
    limit = keys.get("max_slowdown", ABSENT)
    max_slowdown = binder.convert(limit, float | None, "max_slowdown")
    outputs = binder.convert(keys.get("outputs", ABSENT), OutputsLike, "outputs") or ()
    detections = binder.convert(keys.get("detections", ABSENT), Detections | None, "detections")
    roles = keys.get("roles", ABSENT)
    with roles.blamed():
        inputs = with_roles(inputs, parse_roles(binder.convert(roles, RolesLike, "roles")))
    with limit.blamed():
        return Criteria(inputs, tolerances, mask, max_slowdown, tuple(outputs), detections)


def hinted_names(check: Check) -> set[str]:
    """Return the input and dimension names in the config's top-level `inputs`, if the check uses that section."""
    return {name for key in HINTS for name in getattr(check.criteria.inputs, key) if check.shares_inputs}
