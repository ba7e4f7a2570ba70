"""Converting command-line arguments to config entries, so that commands are validated and run like config files."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxchain.arguments import as_list
from onnxchain.errors import InputError
from onnxchain.pipeline.config import document
from onnxchain.pipeline.config.builder import ConfigBuilder
from onnxchain.pipeline.config.chains import Config
from onnxchain.pipeline.config.declarations import step_names
from onnxchain.pipeline.config.document import Entry, wrap
from onnxchain.runners.base import Backend
from onnxchain.runners.inputs.shape_syntax import split_nodename_and_shape


def overrides(assignments: Iterable[str]) -> dict[str, Entry]:
    """Parse the `--set NAME=VALUE` options. A list, a mapping or null is read as YAML, and anything else as text."""
    values = {}
    for name, value in _assignments("--set", assignments):
        is_yaml = value.startswith(("[", "{")) or value in ("null", "~")
        values[name] = document.parse(value, f"--set {name}", with_lines=False) if is_yaml else Entry(value, "--set")
    return values


def apply_config(source: str, output: str, steps: Sequence[str], verify: Mapping[str, Entry] | None) -> Config:
    """Return the config for `onnxchain apply`. `verify` has the arguments of a `Verify` step, or is None for none.

    Its `inputs` also go to each step that takes feeds and has none of its own."""
    name = output.partition(":")[0]
    if name.isidentifier() and not name.islower() and name in step_names():
        raise InputError(f"{output!r} is a step, where the file to write should be. The order is IN OUT STEP…")
    if ".onnx@" in output:
        raise InputError(f"OUT takes no runner, as {output!r} has. For that, add the step 'Verify: {{runner: NAME}}'.")
    entries = [document.parse(step, f"step {number}", with_lines=False) for number, step in enumerate(steps, 1)]
    if verify is not None:
        # Naming the reference also serves a chain with an opaque step, but then Verify does not follow the chain.
        names = {name for entry in entries if isinstance(entry.value, dict) for name in entry.value}
        reference = {} if names & {"Compose", "RenameTensors"} else {"reference": Entry(source, "")}
        entries.append(Entry({"Verify": Entry({**reference, **verify}, "")}, ""))
    return _chain_config(source, output, entries, {"inputs": verify["inputs"]} if verify else {})


def optimize_config(source: str, output: str, target: str, goal: str, budget: float | None, **options: Any) -> Config:
    """Return the config for `onnxchain optimize`. `options` go to `criteria_entries`."""
    if ".onnx@" in output:
        raise InputError(f"OUT takes no runner, as {output!r} has. Give it with --target.")
    own = {"target": Entry(target, "--target"), "goal": Entry(goal, "--goal"), "budget": wrap(budget, "--budget")}
    step = Entry({"Optimize": Entry(own | criteria_entries(**options), "")}, "")
    return _chain_config(source, output, [step], {})


def _chain_config(source: str, output: str, steps: list[Entry], shared: Mapping[str, Entry]) -> Config:
    entries = [*steps, wrap({"SaveOnnx": {"path": output}}, "")]
    model = Entry({"from": Entry(source, ""), "steps": Entry(entries, "")}, "")
    built = ConfigBuilder(Path(), {"models": Entry({"": model}, ""), **shared}).build()
    # Leave out `sources`, which would be validated up front: the steps may be meant to repair an invalid model.
    return Config(models={output: built.models[""]})


def compare_config(
    reference: str,
    candidate: str | Sequence[str],
    max_slowdown: float | None = None,
    max_memory: int | None = None,
    rank: int = 0,
    **options: Any,
) -> Config:
    """Return a config with a check for each candidate, as PATH or PATH@RUNNER. `options` go to `criteria_entries`."""
    keys = {"reference": Entry(reference, ""), "candidate": wrap(as_list(candidate), ""), **criteria_entries(**options)}
    config = ConfigBuilder(Path(), {"checks": Entry([Entry(keys, "")], "")}).build()
    criteria = replace(config.checks[0].criteria, max_slowdown=max_slowdown)
    checks = [replace(check, criteria=criteria, max_memory=max_memory, rank=rank) for check in config.checks]
    return replace(config, checks=checks)


def runner(text: str) -> Backend:
    """Return the backend for a runner's type, alone or with options."""
    return ConfigBuilder(Path(), {}).runner(Entry(text, ""))


def criteria_entries(
    tolerance: str | None = None,
    mask: str | None = None,
    outputs: Sequence[str] = (),
    detections: str | None = None,
    roles: Sequence[str] = (),
    **inputs: Any,
) -> dict[str, Entry]:
    """Convert the command-line options to the entries of a check. `inputs` are those that go under that key."""
    return {
        "inputs": wrap(_inputs(**inputs), ""),
        "tolerance": document.parse(tolerance or "", "--tolerance", with_lines=False),
        "mask": Entry(mask, "--mask"),
        "roles": wrap(dict(_assignments("--role", roles)) or None, "--role"),
        "outputs": wrap([name for text in outputs for name in text.split(",")] or None, "--outputs"),
        "detections": document.parse(detections or "", "--detections", with_lines=False),
    }


def _inputs(
    inputs: Sequence[str],
    dims: Sequence[str],
    shapes: Sequence[str],
    ranges: Sequence[str],
    state: Sequence[str],
    **others: Any,
) -> dict[str, Any]:
    """Return the `inputs` section. An option whose parameter is named `text__file` sets `file` under `text`."""
    sizes: dict[str, list[str]] = {}
    for name, value in _assignments("--dim", dims):
        sizes.setdefault(name, []).extend(value.split(","))
    spans = {name: value.split(",") for name, value in _assignments("--range", ranges)}
    settings: dict[str, Any] = {"files": inputs, "dims": sizes, "shapes": _shapes(shapes), "ranges": spans}
    settings["state"] = dict(_assignments("--state", state))
    for name, value in others.items():
        source, _, key = name.rpartition("__")
        if value not in (None, ()):
            section = settings.setdefault(source, {}) if source else settings
            section[key] = list(value) if isinstance(value, tuple) else value
    if "text" in settings and "file" not in settings["text"]:
        raise InputError("--tokenizer and --max-length need --text FILE.")
    if preprocessor := settings.pop("preprocessor", None):
        if not (sources := settings.keys() & {"images", "audio"}):
            raise InputError("--preprocessor needs --images or --audio.")
        settings[sources.pop()]["preprocessor"] = preprocessor
    return settings


def _shapes(specs: Sequence[str]) -> dict[str, list[int | None]]:
    shapes: dict[str, list[int | None]] = {}
    for spec in specs:
        names, given = split_nodename_and_shape(spec)
        if given is None or len(given) < len(names) or any(None in shape for shape in given.values()):
            raise InputError(f"--shape takes NAME[1,3,224,224], with all sizes for each name, not {spec!r}.")
        shapes |= given
    return shapes


def _assignments(option: str, texts: Iterable[str]) -> Iterable[tuple[str, str]]:
    for text in texts:
        name, equals, value = text.partition("=")
        if not (name and equals):
            raise InputError(f"{option} takes NAME=VALUE, not {text!r}.")
        yield name, value
