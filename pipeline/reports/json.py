"""Writing results as JSON."""

from __future__ import annotations

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any

from onnxchain.comparators.metrics.tolerance import PRESETS, Tolerance, metric_name
from onnxchain.comparators.verdict import Verdict
from onnxchain.loaders.base import FilePath
from onnxchain.pipeline.reports.files import write_text

FORMAT = 1


def write_json(path: FilePath, content: object) -> None:
    write_text(path, json.dumps(to_jsonable(content), indent=2, allow_nan=False) + "\n")


def to_jsonable(value: Any) -> Any:
    """Convert results to JSON data. Fields marked `in_json: False` are left out, and NaN and infinity become null."""
    if dataclasses.is_dataclass(value):
        names = (field.name for field in dataclasses.fields(value) if field.metadata.get("in_json", True))
        plain = {name: to_jsonable(getattr(value, name)) for name in names}
        if isinstance(value, Tolerance):
            plain["metrics"] = list(map(metric_name, value.metrics))
            plain["preset"] = str(value) if value in PRESETS.values() else None
        return plain
    if isinstance(value, Mapping):
        return {key: to_jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_jsonable(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None  # JSON has no infinity
    return value.value if isinstance(value, Verdict) else value
