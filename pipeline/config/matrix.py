"""Expanding a config's `matrix` into every combination of its variables' values."""

from __future__ import annotations

import glob
import itertools
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from onnxchain.errors import did_you_mean
from onnxchain.loaders import hub
from onnxchain.pipeline.config.document import ABSENT, Entry
from onnxchain.pipeline.config.variables import Variables

EXCLUDE = "exclude"
_MAX_ENTRIES = 20_000
_Axis = dict[str, Entry]
"""The values of one matrix variable, by label."""


@dataclass(frozen=True)
class Combination:
    """One entry of a matrix: the label and the value of each variable."""

    labels: dict[str, str]
    variables: dict[str, Entry]


def combinations(
    matrix: Entry, variables: Variables, overrides: Mapping[str, Entry], folder: Path
) -> list[Combination]:
    """Return the entries of a matrix that are not excluded, with the first variable changing most slowly.

    A config without a matrix has one empty combination.
    """
    declared = matrix.mapping("matrix")
    exclusions = variables.expand(declared.pop(EXCLUDE, ABSENT)).items()
    axes = {name: _axis(name, entry, overrides.get(name), variables, folder) for name, entry in declared.items()}
    if (count := math.prod(map(len, axes.values()))) > _MAX_ENTRIES:
        raise matrix.error(f"the matrix has {count:,} entries, and the limit is {_MAX_ENTRIES:,}.")
    excluded = [_excluded(entry, axes, overrides) for entry in exclusions]
    found = []
    for chosen in itertools.product(*axes.values()):
        labels = dict(zip(axes, chosen, strict=True))
        if not any(all(labels[name] in left_out for name, left_out in rule.items()) for rule in excluded):
            names = {f"{name}.name": _literal(label, matrix) for name, label in labels.items()}
            found.append(Combination(labels, {name: axes[name][label] for name, label in labels.items()} | names))
    if not found:
        raise matrix.error("the matrix excludes all of its entries.")
    return found


def _axis(name: str, entry: Entry, override: Entry | None, variables: Variables, folder: Path) -> _Axis:
    if override is not None:
        # An override selects from the variable's named values if it matches their names, and otherwise replaces them.
        has_names = any(isinstance(item.value, dict | list) for item in entry.items())
        named = _axis(name, entry, None, variables, folder) if has_names else {}
        picked = [str(item.value) for item in override.items()]
        if picked and all(label in named for label in picked):
            return {label: named[label] for label in picked}
        if named and isinstance(override.value, str) and not any(isinstance(e.value, str) for e in named.values()):
            raise override.error(f"the matrix has no {name} {override.value!r}.{did_you_mean(override.value, named)}")
        entry = override
    entry = variables.expand(entry) if isinstance(entry.value, str) else entry
    axis = entry.mapping(name) if isinstance(entry.value, dict) else {}
    for number, item in enumerate([] if isinstance(entry.value, dict) else entry.items(), 1):
        for label, value in _values(item, number, variables, folder).items():
            if label in axis and axis[label].plain() != value.plain():
                label = f"{label}#{number}"
            axis[label] = value
    if not axis:
        raise entry.error(f"the matrix has no values for {name!r}.")
    return axis


def _values(item: Entry, number: int, variables: Variables, folder: Path) -> _Axis:
    """Return the values that one list item expands to: the item itself, or the files that match its glob pattern."""
    if isinstance(item.value, dict | list):
        return {_label(item) or str(number): item}
    expanded = variables.expand(item)
    text = expanded.value
    is_path = isinstance(text, str) and re.search(r"[/\\.]", text) and not hub.is_address(text)
    if not (is_path and re.search(r"[*?[]", text)) or (folder / text).exists():
        return {_label(expanded) or str(number): item}
    matches = sorted(glob.glob(os.path.expanduser(text), root_dir=folder, recursive=True))
    if not matches:
        raise item.error(f"no file matches {text}.")
    return {path: _literal(path, item) for path in matches}


def _label(item: Entry) -> str:
    """Return a value's label. A mapping uses its `name` or its only key, and a list joins its items' labels."""
    if isinstance(item.value, list):
        return "+".join(filter(None, map(_label, item.value)))
    if isinstance(item.value, dict):
        if "name" in item.value:
            return _label(item.value["name"])
        return next(iter(item.value)) if len(item.value) == 1 else ""
    return "" if item.value in (None, "") else item.text("a value")


def _literal(text: str, near: Entry) -> Entry:
    """Return an entry for `text` in which `${` is escaped, so that it is not expanded as a variable."""
    return Entry(text.replace("${", "$${"), near.place)


def _excluded(entry: Entry, axes: Mapping[str, _Axis], overrides: Mapping[str, Entry]) -> dict[str, set[str]]:
    """Return the labels that an exclusion matches, for each variable that it names."""
    rule: dict[str, set[str]] = {}
    for name, given in entry.mapping("an exclusion", axes, "variable").items():
        rule[name] = set()
        for pattern in map(_label, given.items()):
            matches = [label for label in axes[name] if label == pattern or fnmatchcase(label, pattern)]
            if not matches and name not in overrides:
                hint = did_you_mean(pattern, axes[name])
                raise given.error(f"the matrix has no {name} {pattern!r} to exclude.{hint}")
            rule[name].update(matches)
    if not rule:
        raise entry.error("an exclusion needs a variable and its value, such as {runner: openvino}.")
    return rule
