"""What programs and scripts have been promised. Running this file as a script records the present interface."""

import dataclasses
import inspect
import itertools
import json
from pathlib import Path

import onnxchain
from onnxchain.loaders.graph.passes import PASSES, RULES
from onnxchain.pipeline.cli import cli
from onnxchain.pipeline.commands import run_model

RECORD = Path(__file__).with_name("interface.json")
# These classes are the core's own too, and docs/surgery.md says which of their members are for users.
PUBLIC_MEMBERS = {
    "Graph": "from_onnx to_onnx to_dot copy opsets notes rename get_nodes get_node_by_name make_node make_const "
    "get_tensor_value insert_new_node_on_input insert_new_node_on_output remove_input replace_all_inputs "
    "remove_node topological_sort inputs outputs get_shape get_dtype set_tensor_value rename_tensors validate header",
    "Node": "name op_type domain attrs inputs outputs data_format is_nhwc get_onnx_attrs get_tensor_value",
    "Tensor": "name producer readers is_input is_output get_tensor_value",
    "Upstream": "graph value peek",
}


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


def members(name, owner):
    ours = [base for base in owner.__mro__ if base.__module__.startswith("onnxchain")]
    names = {member for base in ours for member in vars(base) if member[0] != "_"}
    if name in PUBLIC_MEMBERS:
        return names.intersection(PUBLIC_MEMBERS[name].split())
    if issubclass(owner, onnxchain.Loader) and name not in ("Loader", "Transform"):
        return set()
    return (
        names.difference(field.name for field in dataclasses.fields(owner))
        if dataclasses.is_dataclass(owner)
        else names
    )


def interface():
    found = {f"rule {name}": [] for name in (*RULES, *PASSES)}
    for name in onnxchain.__all__:
        value = getattr(onnxchain, name)
        is_made_by_users = inspect.isfunction(value) or (inspect.isclass(value) and name not in PUBLIC_MEMBERS)
        found[name] = parameters(value) if is_made_by_users and name not in ("Verdict", "MatchResult") else []
        for member in sorted(members(name, value)) if inspect.isclass(value) else ():
            found[f"{name}.{member}"] = parameters(getattr(value, member))
    for name, command in {**cli.commands, "run MODEL": run_model.run}.items():
        found |= {f"onnxchain {name} {flag}": [] for option in command.params for flag in option.opts}
    return found


def still_callable(old, new):
    """Whether every call that fitted the old parameters means the same under the new."""
    (old_places, old_keys), (new_places, new_keys) = (
        ([p for p in some if not p.startswith(("*, ", "**"))], {p for p in some if p.startswith(("*, ", "**"))})
        for some in (old, new)
    )
    added = [*new_places[len(old_places) :], *(new_keys - old_keys)]
    is_optional = all("=" in p or (p.startswith("*") and not p.startswith("*, ")) for p in added)
    return new_places[: len(old_places)] == old_places and old_keys <= new_keys and is_optional


def with_additions(record):
    """The record only gains entries. So a signature that has grown is added as `name #2`, beside the earlier one."""
    record = dict(record)
    for name, signature in interface().items():
        keys = (name if number == 1 else f"{name} #{number}" for number in itertools.count(1))
        record[next(key for key in keys if record.get(key, signature) == signature)] = signature
    return record


def test_nothing_that_was_released_is_gone_or_changed():
    now = interface()
    released = [(key.partition(" #")[0], old) for key, old in json.loads(RECORD.read_text()).items()]
    assert [name for name, old in released if name not in now or not still_callable(old, now[name])] == []


def test_all_that_is_public_is_on_record():
    record = json.loads(RECORD.read_text())
    assert with_additions(record) == record, f"if the change only adds, run: python {__file__}"


def test_a_change_that_would_break_a_caller_is_noticed():
    assert still_callable(["a", "*, k=1"], ["a", "b=2", "*, j=0", "*, k=1"])
    assert not any(
        still_callable(["a", "b=1"], new) for new in (["b=1", "a"], ["a", "b=2"], ["a", "b=1", "*, c"], ["a"])
    )


if __name__ == "__main__":
    lines = (
        f" {json.dumps(name)}: {json.dumps(value)}"
        for name, value in sorted(with_additions(json.loads(RECORD.read_text())).items())
    )
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
