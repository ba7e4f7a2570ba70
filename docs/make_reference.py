"""Write reference.md from the docstrings of the public classes and functions."""

import ast
import dataclasses
import importlib
import inspect
import json
from pathlib import Path

import onnxchain
from onnxchain import _lazy
from onnxchain.pipeline.config.declarations import field_docs, step_names

RECORD = json.loads((Path(__file__).parent.parent / "tests/released/interface.json").read_text("utf-8"))
"""The record of the public interface, which says what members of a class are for users."""
PARTS = {
    "comparators": "Checks and their results",
    "runners": "Runners and inputs",
    "loaders": "Graphs, patterns and errors",
    "pipeline": "Pipelines",
}
HEAD = """\
# Python reference

`make docs` writes this page from the docstrings. Import every name from `onnxchain`. The steps and their twins in snake
case are under [Steps](steps.md).
"""


def signature(name: str, value: object) -> str:
    """Return a call with the names and the plain defaults of the parameters."""
    parameters = []
    for parameter in inspect.signature(value).parameters.values():
        is_plain = parameter.default is parameter.empty or isinstance(parameter.default, int | float | str | None)
        default = parameter.default if is_plain or parameter.default == () else ...
        if parameter.name != "self" and not parameter.name.startswith("_"):
            parameters.append(parameter.replace(annotation=parameter.empty, default=default))
    return f"{name}{inspect.Signature(parameters)}".replace("=Ellipsis", "=...")


def docstring(value: object) -> str:
    """Return an object's own docstring, and neither an inherited one nor the one that `dataclass` makes up."""
    text = inspect.cleandoc(value.__doc__ or "")
    return "" if text.startswith(f"{getattr(value, '__name__', '')}(") else text


def constant_docstring(name: str) -> str:
    """Return the string that follows a module's constant or type alias."""
    module = importlib.import_module(_lazy.exports("onnxchain")[name])
    body = ast.parse(inspect.getsource(module)).body
    line = next(i for i, line in enumerate(body) if ast.unparse(line).startswith((f"{name} =", f"{name}:")))
    return ast.get_docstring(ast.Module(body[line + 1 : line + 2], [])) or ""


def members(name: str, owner: type) -> dict[str, str]:
    """Return the description of each field and member. One that a public base class describes is left to it."""
    found, docs = {}, field_docs(owner)
    bases = [base for base in owner.__mro__[1:] if _lazy.is_built_in(base)]
    for field in dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ():
        if field.name in docs and not any(field.name in field_docs(base) for base in bases):
            found[field.name] = docs[field.name]
    for member in (key.partition(".")[2] for key in RECORD if key.startswith(f"{name}.") and "#" not in key):
        if not any(hasattr(base, member) for base in bases):
            value = getattr(owner, member)
            text = docstring(value) if inspect.isroutine(value) or isinstance(value, property) else ""
            found[signature(member, value) if inspect.isroutine(value) else member] = " ".join(text.split())
    return found


def section(name: str) -> str:
    value = getattr(onnxchain, name)
    if not (inspect.isclass(value) or inspect.isfunction(value)):
        return f"\n### {name}\n\n{constant_docstring(name)}\n"
    is_called = RECORD[name] and inspect.isfunction(value.__init__ if inspect.isclass(value) else value)
    parts = [f"### {name}", f"`{signature(name, value)}`" if is_called else "", docstring(value)]
    if inspect.isclass(value):
        lines = (f"- `{member}`{text and ': '}{text}" for member, text in members(name, value).items())
        parts.append("\n".join(lines))
    return "".join(f"\n{part}\n" for part in parts if part)


def render() -> str:
    steps, text = {name.lower() for name in step_names()}, HEAD
    for package, title in PARTS.items():
        names = importlib.import_module(f"onnxchain.{package}").__all__
        names = [name for name in names if name.replace("_", "").lower() not in steps]
        text += f"\n## {title}\n" + "".join(map(section, sorted(names, key=str.lower)))
    return text


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(render(), "utf-8")
