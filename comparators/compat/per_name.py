"""Options that are one value for all tensors, or a mapping in which `""` stands for those not named."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any


def option_for(name: str, option: Any, default: Any) -> Any:
    value = option.get(name, option.get("")) if isinstance(option, Mapping) else option
    return default if value is None else value
