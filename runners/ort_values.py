"""Strings and sequences beside outputs of a type that numpy lacks.

ONNX Runtime gives such an output only if all inputs are `OrtValue`s, which Python cannot make of strings or sequences.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from onnx import ValueInfoProto, helper, numpy_helper

from onnxchain.loaders.graph import ort


def run(session: Any, feed: Mapping[str, Any]) -> dict[str, Any]:
    """All outputs of a session, for any mix of types."""
    types = {output.name: output.type for output in session.get_outputs()}
    foreign = [name for name, kind in types.items() if ort._NOT_IN_NUMPY.fullmatch(kind)]
    if not foreign:
        return ort.run(session, feed)
    options = ort.runtime().RunOptions()
    options.log_severity_level = 4
    given = {name: _to_ort(value) for name, value in feed.items() if value is not None}
    tensors = [name for name, kind in types.items() if kind.startswith("tensor")]
    outputs = dict(zip(tensors, map(ort._unwrap, session.run_with_ort_values(tensors, given, options)), strict=True))
    if others := [name for name in types if name not in tensors]:  # nor can Python read these from an `OrtValue`
        outputs |= zip(others, session.run(others, given, options), strict=True)
    return {name: outputs[name] for name in types}


def _to_ort(value: Any) -> Any:
    """What Python cannot wrap, a model of constants gives as its output."""
    if not isinstance(value, list) and value.dtype.kind not in "OUS":
        return ort._wrap(value)
    items = value if isinstance(value, list) else [value]
    constants = [numpy_helper.from_array(item, str(number)) for number, item in enumerate(items)]
    op = "Identity" if items is not value else "SequenceConstruct" if items else "SequenceEmpty"
    node = helper.make_node(op, [constant.name for constant in constants], ["value"])
    graph = helper.make_graph([node], op, [], [ValueInfoProto(name="value")], constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    return ort.plain_session(model.SerializeToString()).run_with_ort_values(["value"], {})[0]
