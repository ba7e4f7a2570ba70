"""The pytest collector and items that turn a config file into one test for each check."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import pytest

from onnxchain.errors import OnnxchainError
from onnxchain.pipeline.config.chains import Config
from onnxchain.pipeline.config.selection import narrow, unchecked
from onnxchain.pipeline.execution.suite import Suite, open_executor
from onnxchain.pipeline.reports.outline import outline
from onnxchain.pipeline.reports.report import Report
from onnxchain.pipeline.reports.results import with_matrix_label


class ConfigFile(pytest.File):
    """Collects a config file: one test for each check, and one that builds the models that no check uses."""

    def collect(self) -> Iterator[CheckItem]:
        try:
            self._suite = Suite([os.path.relpath(self.path)], {})
        except OnnxchainError as error:
            raise self.CollectError(str(error)) from error
        for config in self._suite.configs:
            for check in config.checks:
                yield CheckItem.from_parent(self, name=check.name, entry=config)
            if (rest := unchecked(config)).models:
                name = with_matrix_label("making the models", config.matrix)
                yield CheckItem.from_parent(self, name=name, entry=rest)

    def setup(self) -> None:
        option = self.config.option
        self._stack = ExitStack()
        executor = self._stack.enter_context(open_executor(cache=not option.onnxchain_no_cache))
        locate = not option.onnxchain_no_locate
        self._run = self._suite.start(executor, option.onnxchain_update_goldens, locate)
        self._selected_names = {item.name for item in self.session.items if item.parent is self}
        self._prepared_checks: dict[str, Callable[[], Report]] = {}

    def teardown(self) -> None:
        self._prepared_checks = {}
        self._stack.close()

    def run_item(self, config: Config, name: str) -> Report:
        """Run the named check, or only build the models if the config has no checks.

        The checks of one matrix entry share its models, which are built when the first of those checks runs.
        """
        if not config.checks:
            return self._run.report([config])
        if name not in self._prepared_checks:
            selected = narrow(config, lambda other: other == name or other in self._selected_names)
            self._prepared_checks = self._run.one_by_one(selected)
        return self._prepared_checks[name]()


class CheckItem(pytest.Item):
    """A test that runs one check, or builds the models that no check uses."""

    def __init__(self, *, entry: Config, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._entry = entry

    def runtest(self) -> None:
        assert isinstance(self.parent, ConfigFile)
        try:
            cases = outline(self.parent.run_item(self._entry, self.name)).cases
            failures = [case.text for case in cases if case.verdict != "pass"]
        except OnnxchainError as error:
            failures = [str(error)]
        if failures:
            pytest.fail("\n\n".join(failures), pytrace=False)

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, f"{self.name} in {self.path.name}"
