"""Write reference.md from the docstrings of the public classes and functions."""

import ast
import dataclasses
import importlib
import inspect
from pathlib import Path

import onnxchain
from onnxchain import _lazy
from onnxchain.pipeline.config.declarations import field_docs, step_names

SHOWN_MEMBERS = {
    "Graph": "from_onnx to_onnx to_dot copy opsets notes warn rename get_nodes get_node_by_name make_node make_const "
    "get_tensor_value insert_new_node_on_input insert_new_node_on_output remove_input replace_all_inputs "
    "remove_node topological_sort inputs outputs get_shape get_dtype set_tensor_value rename_tensors validate header",
    "Node": "name op_type domain attrs inputs outputs data_format is_nhwc get_onnx_attrs get_tensor_value",
    "Tensor": "name producer readers is_input is_output get_tensor_value",
    "Upstream": "graph value peek",
    "Backend": "builds_for_feeds check_build for_submodels preset profile runner seeds_random_ops target",
}
"""The members for users, of the classes that the core uses too. """
_NOT_CALLED = ("Graph", "Node", "Tensor", "Upstream", "Verdict", "MatchResult")
TF2ONNX = [
    "GraphMatcher",
    "MatchResult",
    "OpTypePattern",
    "are_shapes_compatible",
    "are_shapes_equal",
    "attribute_to_dict",
    "extract_model",
    "merge_shapes",
    "split_nodename_and_shape",
]
POLYGRAPHY_MODULES = (".polygraphy.", ".trt.config", ".trt.engines", ".trt.network", ".trt.profiles", ".graph_pattern")
WITHOUT_EFFECT = """
## Arguments without effect

These are accepted because programs that were written for Polygraphy or tf2onnx pass them.

- `FoldConstants`: `partitioning`, `allow_onnxruntime_shape_inference`
- `InferShapes`: `save_to_disk_threshold_bytes`
- `BaseRunner.get_input_metadata`: `use_numpy_dtypes`
- `Comparator.run`: `subprocess_polling_interval`
- `Graph.topological_sort`: `ops`
"""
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
    ours = [base for base in owner.__mro__ if base.__module__.startswith("onnxchain")]
    names = {member for base in ours for member in vars(base) if member[0] != "_"}
    names -= {field.name for field in dataclasses.fields(owner)} if dataclasses.is_dataclass(owner) else set()
    if name in SHOWN_MEMBERS:
        names &= set(SHOWN_MEMBERS[name].split())
    elif issubclass(owner, onnxchain.Loader) and name not in ("Loader", "Transform"):
        names.clear()
    for member in sorted(names):
        if not any(hasattr(base, member) for base in bases):
            value = getattr(owner, member)
            text = docstring(value) if inspect.isroutine(value) or isinstance(value, property) else docs.get(member, "")
            found[signature(member, value) if inspect.isroutine(value) else member] = " ".join(text.split())
    return found


def section(name: str) -> str:
    value = getattr(onnxchain, name)
    if not (inspect.isclass(value) or inspect.isfunction(value)):
        return f"\n### {name}\n\n{constant_docstring(name)}\n"
    is_called = name not in _NOT_CALLED and inspect.isfunction(value.__init__ if inspect.isclass(value) else value)
    is_called = is_called and signature(name, value) != f"{name}()"
    parts = [f"### {name}", f"`{signature(name, value)}`" if is_called else "", docstring(value)]
    if inspect.isclass(value):
        lines = (f"- `{member}`{text and ': '}{text}" for member, text in members(name, value).items())
        parts.append("\n".join(lines))
    return "".join(f"\n{part}\n" for part in parts if part)


def part_of(name: str) -> str:
    if name in TF2ONNX:
        return "Names from tf2onnx"
    if any(word in _lazy.exports("onnxchain")[name] for word in POLYGRAPHY_MODULES):
        return "Names from Polygraphy"
    return next(title for package, title in PARTS.items() if name in _lazy.exports(f"onnxchain.{package}"))


def render() -> str:
    steps = {name.lower() for name in step_names()}
    names = sorted((name for name in onnxchain.__all__ if name.replace("_", "").lower() not in steps), key=str.lower)
    titles = [*PARTS.values(), "Names from Polygraphy", "Names from tf2onnx"]
    parts = (f"\n## {title}\n" + "".join(section(n) for n in names if part_of(n) == title) for title in titles)
    return HEAD + "".join(parts) + WITHOUT_EFFECT


if __name__ == "__main__":
    Path(__file__).with_name("reference.md").write_text(render(), "utf-8")
