"""The output of `onnxchain steps`, generated from the dataclasses that declare the steps and runners."""

from __future__ import annotations

import inspect

from onnxchain.errors import InputError, did_you_mean
from onnxchain.pipeline.config.declarations import Parameter, field_docs, find_step, parameters, step_names
from onnxchain.pipeline.reports.terminal import print_line, table
from onnxchain.runners.registry import backend_names, backend_type


def show_catalogue() -> None:
    """Print every step and runner with a one-line summary."""
    table(("step", ""), [(name, _paragraphs(find_step(name))[0]) for name in step_names()])
    print_line()
    table(("runner", ""), [(name, _paragraphs(backend_type(name))[0]) for name in backend_names()])
    print_line()
    print_line("`onnxchain steps NAME` shows the arguments of one.")


def show_entry(name: str) -> None:
    """Print the description and the arguments of one step or runner."""
    names = [*step_names(), *backend_names()]
    if name not in names:
        raise InputError(f"unknown step or runner {name!r}.{did_you_mean(name, names)}")
    declaration = backend_type(name) if name in backend_names() else find_step(name)
    print_line(name, bold=True)
    for paragraph in _paragraphs(declaration):
        print_line(paragraph)
    docs = field_docs(declaration)
    for parameter in parameters(declaration).values():
        print_line()
        print_line(f"  {parameter.name}{_default(parameter)}", bold=True)
        print_line(f"      {docs.get(parameter.name, '')}")


def _default(parameter: Parameter) -> str:
    if parameter.is_required:
        return " (required)"
    return "" if parameter.default in (None, (), {}) else f" (default: {parameter.default})"


def _paragraphs(declaration: type) -> list[str]:
    return [" ".join(paragraph.split()) for paragraph in (inspect.getdoc(declaration) or "").split("\n\n")]
