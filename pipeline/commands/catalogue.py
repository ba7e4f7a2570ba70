"""The output of `onnxchain steps`, generated from the dataclasses that declare the steps and runners."""

from __future__ import annotations

from onnxchain.errors import InputError, did_you_mean
from onnxchain.pipeline.config.declarations import Parameter, field_docs, find_step, paragraphs, parameters, step_names
from onnxchain.pipeline.reports.terminal import print_line, table
from onnxchain.runner_types import PROVIDERS, backend_names, backend_type, implied_options


def show_catalogue() -> None:
    """Print every step and runner with a one-line summary."""
    table(("step", ""), [(name, paragraphs(find_step(name))[0]) for name in step_names()])
    print_line()
    table(("runner", ""), [(name, _summary(name)) for name in backend_names()])
    print_line()
    print_line("`onnxchain steps NAME` shows the arguments of one.")


def show_entry(name: str) -> None:
    """Print the description and the arguments of one step or runner."""
    names = [*step_names(), *backend_names()]
    if name not in names:
        raise InputError(f"unknown step or runner {name!r}.{did_you_mean(name, names)}")
    declaration = backend_type(name) if name in backend_names() else find_step(name)
    print_line(name, bold=True)
    for paragraph in [_summary(name)] if name in PROVIDERS else paragraphs(declaration):
        print_line(paragraph)
    docs = field_docs(declaration)
    implied = implied_options(name, ())
    for parameter in (each for each in parameters(declaration).values() if each.name not in implied):
        print_line()
        print_line(f"  {parameter.name}{_default(parameter)}", bold=True)
        print_line(f"      {docs.get(parameter.name, '')}")


def _summary(runner: str) -> str:
    if runner in PROVIDERS:
        return f"ONNX Runtime with the execution provider `{PROVIDERS[runner]}`."
    return paragraphs(backend_type(runner))[0]


def _default(parameter: Parameter) -> str:
    if parameter.is_required:
        return " (required)"
    return "" if parameter.default in (None, (), {}) else f" (default: {parameter.default})"
