"""Reading config files. A file gives one `Config` for each entry of its matrix."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from onnxchain.comparators.golden_files import golden_folder
from onnxchain.errors import InputError, did_you_mean
from onnxchain.loaders.graph.io import require_file
from onnxchain.pipeline.config import document
from onnxchain.pipeline.config.builder import ConfigBuilder
from onnxchain.pipeline.config.chains import Config
from onnxchain.pipeline.config.checks import GoldenFile
from onnxchain.pipeline.config.document import ABSENT, Entry
from onnxchain.pipeline.config.matrix import EXCLUDE, combinations
from onnxchain.pipeline.config.saved_files import require_own_files
from onnxchain.pipeline.config.variables import Variables
from onnxchain.pipeline.reports.results import with_matrix_label

FORMAT = 1
SECTIONS = ("format", "vars", "matrix", "models", "inputs", "runners", "checks")


def read_configs(paths: Sequence[Path], overrides: Mapping[str, Entry]) -> list[Config]:
    """Read and validate config files. Each override must name a variable of at least one of them."""
    files = {path: _read_sections(path) for path in paths}
    known = [name for sections in files.values() for name in _variable_names(sections)]
    for name in overrides:
        if name not in known:
            where = ", ".join(map(str, paths))
            raise InputError(f"{where}: there is no variable {name!r} to set.{did_you_mean(name, known)}")
    configs = [config for path, sections in files.items() for config in _expand(path, sections, overrides)]
    _name_checks(configs)
    return configs


def _read_sections(path: Path) -> dict[str, Entry]:
    require_file(path)
    if path.suffix == ".onnx":
        raise InputError(f"{path} is a model, not a config. Use `apply`, `compare`, `inspect` or `run --onnxrt`.")
    try:
        root = document.parse(path.read_bytes(), str(path))
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from error
    if isinstance(root.value, dict) and (version := root.value.get("format")) and str(version.value) != str(FORMAT):
        raise version.error(f"this onnxchain reads configs of format {FORMAT}, not {version.value!r}. Upgrade it.")
    return dict.fromkeys(("vars", "matrix"), ABSENT) | root.mapping("the config", SECTIONS)


def _variable_names(sections: Mapping[str, Entry]) -> list[str]:
    declared = list(sections["vars"].mapping("vars"))
    return declared + [name for name in sections["matrix"].mapping("matrix") if name != EXCLUDE]


def _expand(path: Path, sections: dict[str, Entry], overrides: Mapping[str, Entry]) -> list[Config]:
    # The folder is absolute because a worker, or this process later on, may have a different working directory.
    folder = path.parent.absolute()
    names = _variable_names(sections)
    file_vars = {name: overrides.get(name, entry) for name, entry in sections.pop("vars").mapping("vars").items()}
    matrix = sections.pop("matrix")
    configs = []
    for entry in combinations(matrix, Variables(file_vars), overrides, folder):
        variables = Variables(file_vars | entry.variables)
        try:
            expanded = {name: variables.expand(section) for name, section in sections.items()}
            config = ConfigBuilder(folder, expanded, needs_files=not entry.labels).build()
        except InputError as error:
            raise InputError(with_matrix_label(str(error), entry.labels)) from error
        if not config.models:
            raise InputError(f"{path} has neither models nor checks, so there is nothing to do.")
        configs.append(replace(config, path=str(path), matrix=entry.labels, variables=names))
    require_own_files(configs, matrix)
    return configs


def _name_checks(configs: list[Config]) -> None:
    """Give each check a unique name, and mark the first check of each golden as the one that records it.

    When goldens are updated, the later checks of a golden are compared with that new recording.
    """
    seen: Counter[tuple[str | None, str]] = Counter()
    goldens: set[Path | None] = set()
    for config in configs:
        for position, check in enumerate(config.checks):
            name = with_matrix_label(check.title, config.matrix)
            seen[config.path, name] += 1
            if (count := seen[config.path, name]) > 1:
                name += f" #{count}"
            golden = golden_folder(check.reference.path).resolve() if isinstance(check.reference, GoldenFile) else None
            config.checks[position] = replace(check, name=name, records=golden is not None and golden not in goldens)
            goldens.add(golden)
