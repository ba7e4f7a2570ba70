"""The pytest plugin. Pytest always loads it if onnxchain is installed, so it imports the library only on demand."""

from __future__ import annotations

from pathlib import Path

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("onnxchain", "checks in *.onnxchain.yaml files")
    group.addoption(
        "--onnxchain-update-goldens", action="store_true", help="Record the goldens (stored outputs) again."
    )
    group.addoption("--onnxchain-no-cache", action="store_true", help="Do not read or write the cache.")
    group.addoption(
        "--onnxchain-no-locate", action="store_true", help="Do not look for the node that causes a mismatch."
    )


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if not file_path.name.endswith((".onnxchain.yaml", ".onnxchain.yml")):
        return None
    from onnxchain.pipeline.pytest_items import ConfigFile

    return ConfigFile.from_parent(parent, path=file_path)
