"""What programs and scripts have been promised: the names, arguments and flags that the manual shows.

Running this file as a script records the present interface.
"""

import inspect
import json
import re
from pathlib import Path

import onnxchain
from onnxchain.loaders.graph.passes import PASSES, RULES
from onnxchain.pipeline.cli import cli
from onnxchain.pipeline.commands import run_model

RECORD = Path(__file__).with_name("interface.json")
DOCS = Path(__file__).parents[2] / "docs"


def parameters(function):
    try:
        found = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return []
    return [_spelt(parameter) for parameter in found if parameter.name != "self" and parameter.name[0] != "_"]


def _spelt(parameter):
    """As in a call: `name`, `name=default` or, if it is keyword-only, with `*, ` in front."""
    stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**", parameter.KEYWORD_ONLY: "*, "}
    is_plain = isinstance(parameter.default, int | float | str | tuple | None)
    default = "" if parameter.default is parameter.empty else f"={parameter.default!r}" if is_plain else "=..."
    return f"{stars.get(parameter.kind, '')}{parameter.name}{default}"


def interface():
    """The present signature of each name that has a section or an entry in the manual."""
    manual = "".join(page.read_text("utf-8") for page in DOCS.glob("*.md"))
    found = {f"rule {name}": [] for name in (*RULES, *PASSES) if f"`{name}`" in manual}
    reference = (DOCS / "reference.md").read_text("utf-8")
    sections = dict(re.findall(r"(?ms)^### (\w+)$(.*?)(?=^##|\Z)", reference))
    for name in onnxchain.__all__:
        value, section = getattr(onnxchain, name), sections.get(name)
        found[name] = parameters(value) if section is None or f"\n`{name}(" in section else []
        for member in re.findall(r"(?m)^- `(\w+)\(", section or ""):
            found[f"{name}.{member}"] = parameters(getattr(value, member))
        found |= {f"{name}.{member}": [] for member in re.findall(r"(?m)^- `(\w+)`", section or "")}
    for name, command in {**cli.commands, "run MODEL": run_model.run}.items():
        flags = (flag for option in command.params for flag in option.opts)
        found |= {
            f"onnxchain {name} {flag}": []
            for flag in flags
            if re.search(rf"(?<![\w-]){flag}\b", manual) and flag[0] == "-"
        }
    return found


def still_callable(old, new):
    """Whether every call that fitted the old parameters means the same under the new."""
    (old_places, old_keys), (new_places, new_keys) = (
        ([p for p in some if not p.startswith(("*, ", "**"))], {p for p in some if p.startswith(("*, ", "**"))})
        for some in (old, new)
    )
    added = [*new_places[len(old_places) :], *(new_keys - old_keys)]
    is_optional = all("=" in p or (p.startswith("*") and not p.startswith("*, ")) for p in added)
    is_kept = all(p in (q, q.partition("=")[0]) for p, q in zip(old_places, new_places, strict=False))
    return is_kept and len(new_places) >= len(old_places) and old_keys <= new_keys and is_optional


def test_what_the_manual_has_shown_can_still_be_called():
    now, released = interface(), json.loads(RECORD.read_text())
    broken = [name for name, old in released.items() if name not in now or not still_callable(old, now[name])]
    assert broken == [], f"if users gain from that, add the upgrade step to CHANGELOG.md, and run: python {__file__}"


def test_all_that_the_manual_shows_is_on_record():
    assert interface() == json.loads(RECORD.read_text()), f"run: python {__file__}"


def test_a_change_that_would_break_a_caller_is_noticed():
    assert still_callable(["a", "*, k=1"], ["a", "b=2", "*, j=0", "*, k=1"])
    assert not any(
        still_callable(["a", "b=1"], new) for new in (["b=1", "a"], ["a", "b=2"], ["a", "b=1", "*, c"], ["a"])
    )


if __name__ == "__main__":
    lines = (f" {json.dumps(name)}: {json.dumps(value)}" for name, value in sorted(interface().items()))
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
