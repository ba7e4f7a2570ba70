"""Converting command-line arguments to config entries, so that commands are validated and run like config files."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxchain.errors import InputError
from onnxchain.pipeline.config import document
from onnxchain.pipeline.config.builder import ConfigBuilder
from onnxchain.pipeline.config.chains import Config
from onnxchain.pipeline.config.declarations import step_names
from onnxchain.pipeline.config.document import Entry, wrap
from onnxchain.runners.inputs.shape_syntax import split_nodename_and_shape


def overrides(assignments: Iterable[str]) -> dict[str, Entry]:
    """Parse the `--set NAME=VALUE` options. A list, a mapping or null is read as YAML, and anything else as text."""
    values = {}
    for name, value in _assignments("--set", assignments):
        is_yaml = value.startswith(("[", "{")) or value in ("null", "~")
        values[name] = document.parse(value, f"--set {name}", with_lines=False) if is_yaml else Entry(value, "--set")
    return values


def apply_config(source: str, target: str, steps: Sequence[str], verify: Mapping[str, Entry] | None) -> Config:
    """Return the config for `onnxchain apply`. `verify` has the arguments of a `Verify` step, or is None for none."""
    name = target.partition(":")[0]
    if name.isidentifier() and not name.islower() and name in step_names():
        raise InputError(f"{target!r} is a step, where the file to write should be. The order is IN OUT STEP…")
    if ".onnx@" in target:
        raise InputError(f"OUT takes no runner, as {target!r} has. For that, add the step 'Verify: {{runner: NAME}}'.")
    entries = [document.parse(step, f"step {number}", with_lines=False) for number, step in enumerate(steps, 1)]
    if verify is not None:
        entries.append(Entry({"Verify": Entry({"reference": Entry(source, ""), **verify}, "")}, ""))
    entries.append(wrap({"SaveOnnx": {"path": target}}, ""))
    model = Entry({"from": Entry(source, ""), "steps": Entry(entries, "")}, "")
    built = ConfigBuilder(Path(), {"models": Entry({"": model}, "")}).build()
    # Leave out `sources`, which would be validated up front: the steps may be meant to repair an invalid model.
    return Config(models={target: built.models[""]})


def compare_config(
    reference: str,
    candidate: str,
    max_slowdown: float | None = None,
    max_memory: int | None = None,
    rank: int = 0,
    **options: Any,
) -> Config:
    """Return a config with one check. Each side is PATH or PATH@RUNNER. `options` go to `criteria_entries`."""
    keys = {"reference": Entry(reference, ""), "candidate": Entry(candidate, ""), **criteria_entries(**options)}
    config = ConfigBuilder(Path(), {"checks": Entry([Entry(keys, "")], "")}).build()
    (check,) = config.checks
    config.checks = [
        replace(check, criteria=replace(check.criteria, max_slowdown=max_slowdown), max_memory=max_memory, rank=rank)
    ]
    return config


def criteria_entries(
    tolerance: str | None = None,
    mask: str | None = None,
    outputs: Sequence[str] = (),
    detections: str | None = None,
    **inputs: Any,
) -> dict[str, Entry]:
    """Convert the command-line options to the entries of a check. `inputs` are those that go under that key."""
    return {
        "inputs": wrap(_inputs(**inputs), ""),
        "tolerance": document.parse(tolerance or "", "--tolerance", with_lines=False),
        "mask": Entry(mask, "--mask"),
        "outputs": wrap([name for text in outputs for name in text.split(",")] or None, "--outputs"),
        "detections": document.parse(detections or "", "--detections", with_lines=False),
    }


def _inputs(
    inputs: Sequence[str],
    dims: Sequence[str],
    shapes: Sequence[str],
    ranges: Sequence[str],
    seed: int | None,
    state: Sequence[str],
    text: str | None,
    tokenizer: str | None,
    max_length: int | None,
    images: Sequence[str],
    **others: Any,
) -> dict[str, Any]:
    sizes: dict[str, list[str]] = {}
    for name, value in _assignments("--dim", dims):
        sizes.setdefault(name, []).extend(value.split(","))
    spans = {name: value.split(",") for name, value in _assignments("--range", ranges)}
    settings = {"files": list(inputs), "dims": sizes, "shapes": _shapes(shapes), "ranges": spans, "seed": seed or 0}
    settings["state"] = dict(_assignments("--state", state))
    if text or tokenizer or max_length is not None:
        if not (text and tokenizer):
            raise InputError("text needs both --text FILE and --tokenizer FILE.")
        settings["text"] = {"file": text, "tokenizer": tokenizer, "max_length": max_length}
    numbers = {key: given.split(",") for key in ("size", "mean", "std") if (given := others.pop(f"image_{key}"))}
    if images or numbers:
        settings["images"] = {"files": list(images), **numbers}
    return settings | others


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
