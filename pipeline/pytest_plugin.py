"""The pytest plugin. Every pytest run where onnxchain is installed loads it, so it imports nothing until it is used."""

from __future__ import annotations

from pathlib import Path

import pytest


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("onnxchain", "checks in *.onnxchain.yaml files")
    group.addoption("--onnxchain-update-goldens", action="store_true", help="Record each golden anew.")
    group.addoption("--onnxchain-no-cache", action="store_true", help="Neither use nor keep cached results.")
    group.addoption("--onnxchain-no-locate", action="store_true", help="Do not trace a mismatch to its node.")


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    if not file_path.name.endswith((".onnxchain.yaml", ".onnxchain.yml")):
        return None
    from onnxchain.pipeline.pytest_items import ConfigFile

    return ConfigFile.from_parent(parent, path=file_path)
