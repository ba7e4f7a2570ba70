"""Read and write goldens. On disk, a golden is a folder with `golden.json` and the `.npz` file that it names.

The `.npz` file is named after its hash and is written first. Replacing `golden.json` then switches to the new golden
atomically, so a writer that is killed leaves either the old golden or the new one.
"""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxchain.comparators.metrics.tolerance import PRESETS
from onnxchain.comparators.reference.baseline import Baseline
from onnxchain.comparators.reference.baseline_files import read_baseline, write_baseline
from onnxchain.errors import InputError, one_line
from onnxchain.loaders.graph.weights import TEMPORARY_PREFIX, staging

FORMAT = 1
MANIFEST = "golden.json"
_ARRAYS = re.compile(r"arrays-[0-9a-f]{16}\.npz")
_HOW_TO_RECORD = "Record it with `onnxchain run --update-goldens`, which takes it from its first candidate."


@dataclass(frozen=True)
class Golden:
    """A stored baseline, with the details of how it was recorded."""

    baseline: Baseline
    seed: int
    presets: Mapping[str, str]
    """The lowest precision that each output was computed in, and under `""` the lowest of them all."""
    noise: list[str]
    """The backend and the random ops that were used. Only a side with the same ones can reproduce random outputs."""
    origin: Mapping[str, Any]
    """The model's hash, the library versions and the input settings at the time of recording."""


def golden_folder(path: Path) -> Path:
    """Return a golden's folder, given the path of either the folder or its `golden.json`."""
    return path.parent if path.name == MANIFEST else path


def write_golden(folder: Path, golden: Golden) -> None:
    """Write a golden to a folder, atomically replacing any golden that is there."""
    with staging(folder / MANIFEST, durable=True) as stage:
        with stage.new_file() as file:
            packed = write_baseline(golden.baseline, file, compress=True)
        cases = packed.pop("cases")  # the longest entry goes last
        data = Path(file.name)
        digest = _digest(data)
        manifest = {
            "format": FORMAT,
            "origin": golden.origin,
            "seed": golden.seed,
            "preset": golden.presets[""],
            "presets": {name: preset for name, preset in golden.presets.items() if preset != golden.presets[""]},
            "noise": golden.noise,
            **packed,
            "sha256": digest,
            "cases": cases,
        }
        text = stage.write([json.dumps(manifest, indent=1).encode(), b"\n"])
        stage.publish(data, folder / _arrays_name(digest))
        stage.publish(text, folder / MANIFEST)
        _remove_stale_arrays(folder, digest)


def read_golden(folder: Path) -> Golden:
    """Open the golden in a folder. The caller closes its baseline. Raise `InputError` if it is missing or damaged."""
    path = folder / MANIFEST
    if not path.is_file():
        if any(folder.glob(f"{TEMPORARY_PREFIX}*")):  # the first update was killed, or is still running
            with staging(path):
                if not path.exists():
                    _remove_stale_arrays(folder, "")
        raise InputError(f"there is no golden at {folder}. {_HOW_TO_RECORD}")
    # Staging locks out updates during the read, and cleans up after an update that was killed.
    with staging(path):
        try:
            return _parse(folder, json.loads(path.read_bytes()))
        except (OSError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else one_line(error)
            raise InputError(f"the golden at {folder} is damaged: {cause}. {_HOW_TO_RECORD}") from error


def _parse(folder: Path, manifest: dict[str, Any]) -> Golden:
    if manifest["format"] != FORMAT:
        raise InputError(f"{folder}: this onnxchain reads goldens of format {FORMAT}, not {manifest['format']!r}.")
    name = _arrays_name(manifest["sha256"])
    if not _ARRAYS.fullmatch(name) or _digest(folder / name) != manifest["sha256"]:
        raise ValueError(f"{name} is not the file that was stored")
    presets = {**manifest.get("presets", {}), "": manifest["preset"]}
    if unknown := [preset for preset in presets.values() if preset not in PRESETS]:
        raise ValueError(f"{unknown[0]!r} is not a tolerance preset")
    with ExitStack() as stack:
        file = stack.enter_context(open(folder / name, "rb"))
        baseline = read_baseline(manifest, file, manifest["origin"]["versions"]["backend"])
        if "is_generated" not in manifest:
            baseline.is_generated = not any(map(manifest["origin"]["inputs"].get, ("files", "feeds")))
        golden = Golden(baseline, int(manifest["seed"]), presets, manifest["noise"], manifest["origin"])
        _remove_stale_arrays(folder, manifest["sha256"])
        stack.pop_all()
    return golden


def _arrays_name(digest: str) -> str:
    return f"arrays-{digest[:16]}.npz"


def _digest(path: Path) -> str:
    with open(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _remove_stale_arrays(folder: Path, digest: str) -> None:
    """Delete every array file in the folder except the one for `digest`."""
    for path in folder.iterdir():
        if _ARRAYS.fullmatch(path.name) and path.name != _arrays_name(digest):
            with suppress(OSError):  # the folder may be read-only
                path.unlink()
