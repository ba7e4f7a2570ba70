"""A baseline as JSON data and one `.npz` file, for goldens and the cache. Samples are written and read one by one."""

from __future__ import annotations

import itertools
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np

from onnxchain.comparators.reference.baseline import HEAD_FEEDS, Baseline, Sample
from onnxchain.errors import InputError, one_line
from onnxchain.runners.array_json import pack, unpack
from onnxchain.runners.inputs.real.files import write_arrays
from onnxchain.runners.roles.role import Role

_OUTPUT_SETS = ("noisy", "unrepeatable", "unresponsive")


def write_baseline(baseline: Baseline, file: IO[bytes], compress: bool = False) -> dict[str, Any]:
    """Write a baseline's arrays to a file, and return the rest of it, except for its version, as JSON data."""
    cases: list[dict[str, Any]] = []

    def arrays() -> Iterator[tuple[str, Any]]:
        pending: dict[str, Any] = {}  # it keeps the keys of written arrays, by whose count `pack` numbers new ones
        for sample in baseline:
            case: dict[str, Any] = {
                key: {name: pack(value, pending, name) for name, value in values.items()}
                for key, values in (("feed", sample.feed), ("outputs", sample.outputs))
            }
            rest = {"number": sample.number, "step": sample.step, "is_probe": sample.is_probe}
            rest |= {key: text for key in ("name", "mask") if (text := getattr(sample, key))}
            cases.append(case | rest | {"labels": pack(sample.labels, pending, "labels")})
            new = list(itertools.takewhile(lambda key: pending[key] is not None, reversed(pending)))
            yield from ((key, pending[key]) for key in reversed(new))
            pending.update(dict.fromkeys(new))

    write_arrays(file, arrays(), compress)
    return {
        **{flag: sorted(getattr(baseline, flag)) for flag in _OUTPUT_SETS},
        "state": dict(baseline.state),
        "is_cache": baseline.is_cache,
        "is_generated": baseline.is_generated,
        "warnings": baseline.warnings,
        "unreached": baseline.unreached,
        "roles": {name: [role.kind, role.evidence] for name, role in baseline.roles.items()},
        "cases": cases,
    }


def read_baseline(data: Mapping[str, Any], file: IO[bytes], version: str | None) -> Baseline:
    """Open a baseline that `write_baseline` stored. Closing the baseline closes the file."""
    cases = data["cases"]
    if not cases or any(set(case["outputs"]) != set(cases[0]["outputs"]) for case in cases):
        raise ValueError("it has no feeds, or its feeds do not all have the same outputs")
    arrays = np.load(file, allow_pickle=False)
    return Baseline(
        [_sample(case, index, arrays) for index, case in enumerate(cases[:HEAD_FEEDS])],
        _StoredTail(cases, arrays),
        state=dict(data.get("state", {})),
        is_cache=bool(data.get("is_cache")),
        is_generated=bool(data.get("is_generated")),
        count=int(cases[-1].get("number", len(cases) - 1)) + 1,
        warnings=list(data["warnings"]),
        unreached=list(data.get("unreached", ())),
        roles={name: Role(*role) for name, role in data.get("roles", {}).items()},
        version=version,
        close=file.close,
        **{flag: set(data[flag]) for flag in _OUTPUT_SETS},
    )


class _StoredTail:
    def __init__(self, cases: Sequence[Mapping[str, Any]], arrays: Mapping[str, Any]) -> None:
        self._cases, self._arrays = cases, arrays

    def __iter__(self) -> Iterator[Sample]:
        for index in range(HEAD_FEEDS, len(self._cases)):
            try:
                sample = _sample(self._cases[index], index, self._arrays)
            except (OSError, ValueError, KeyError, TypeError, AttributeError, zipfile.BadZipFile) as error:
                raise InputError(f"the stored case {index} is damaged: {one_line(error)}.") from error
            yield sample


def _sample(case: Mapping[str, Any], index: int, arrays: Mapping[str, Any]) -> Sample:
    feed, outputs = ({name: unpack(value, arrays) for name, value in case[key].items()} for key in ("feed", "outputs"))
    number, step = int(case.get("number", index)), int(case.get("step", 0))
    return Sample(
        feed,
        outputs,
        number,
        step,
        unpack(case.get("labels"), arrays),
        bool(case.get("is_probe")),
        case.get("name"),
        case.get("mask"),
    )
