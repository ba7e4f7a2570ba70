"""The pytest plugin. Pytest always loads it if onnxchain is installed, so it imports the library only on demand."""

from __future__ import annotations

import functools
from pathlib import Path

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("onnxchain", "checks in *.onnxchain.yaml files")
    add_flag = functools.partial(group.addoption, action="store_true")
    add_flag("--onnxchain-update-goldens", help="Record the goldens (stored outputs) again.")
    add_flag("--onnxchain-no-cache", help="Do not read or write the cache.")
    add_flag("--onnxchain-no-locate", help="Do not look for the node that causes a mismatch.")


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if not file_path.name.endswith((".onnxchain.yaml", ".onnxchain.yml")):
        return None
    from onnxchain.pipeline.pytest_items import ConfigFile

    return ConfigFile.from_parent(parent, path=file_path)
