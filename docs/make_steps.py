"""Write steps.md from the declarations of the steps."""

import inspect
from pathlib import Path

from onnxchain.loaders.graph.passes import PASSES, RULES
from onnxchain.pipeline.config.declarations import field_docs, find_step, parameters, step_names, takes_input

HEAD = """\
# Steps

`make docs` writes this page from the declarations; `onnxchain steps NAME` shows the same text.
To add a step, see [Writing a step](writing-steps.md).

Each step is a class in `onnxchain`, and has a twin in snake case (`fold_constants`) that does the work at once.
A step that follows another takes that one's result as its first argument, which is not listed below. A model may be
a loader, any callable, a path, `hf://owner/repo/file`, bytes, a `ModelProto` or a `gs.Graph`. `None` means the default.
"""


def section(name: str) -> str:
    step = find_step(name)
    docs, rows = field_docs(step), []
    for parameter in parameters(step).values():
        default = "" if parameter.default in (None, (), {}) else f"`{parameter.default}`"
        meaning = docs.get(parameter.name, "").replace("|", "\\|")
        rows.append(f"| `{parameter.name}` | {'required' if parameter.is_required else default} | {meaning} |\n")
    table = "\n| Argument | Default | Meaning |\n| --- | --- | --- |\n" + "".join(rows) if rows else ""
    start = "" if takes_input(step) else " (starts a chain)"
    return f"\n## {name}{start}\n\n{inspect.getdoc(step)}\n{table}"


def rules() -> str:
    summaries = {name: rule.summary for name, rule in RULES.items()} | PASSES
    rows = "".join(f"| `{name}` | {summary} |\n" for name, summary in summaries.items())
    return f"\n## The rules of Simplify\n\n| Rule | What it does |\n| --- | --- |\n{rows}"


def render() -> str:
    ours = (name for name in step_names() if find_step(name).__module__.startswith("onnxchain."))
    return HEAD + "".join(map(section, ours)) + rules()


if __name__ == "__main__":
    Path(__file__).with_name("steps.md").write_text(render(), "utf-8")
