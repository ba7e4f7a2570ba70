"""Judge what a tool made of a trap case. It prints "ok", or prints the fault and exits with 1.

    python tests/cases/judge.py CASE RESULT.onnx

It uses only onnx and ONNX Runtime, so a fault in onnxchain cannot hide itself here.
"""

import argparse
import json
import math
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort

Values = dict[str, Any]

FP32_TOLERANCE = {"rtol": 1e-5, "atol": 1e-6}
FP16_TOLERANCE = {"rtol": 2e-2, "atol": 2e-2}
LARGE_WEIGHT = 256
"""In an fp16 case, a weight with at least this many elements must be stored as float16."""
EXPECTATIONS = {"drops_ops", "keeps_ops", "max_bytes", "random"}


class _Fault(Exception):
    """What is wrong with the result model."""


def judge(case_dir: Path, result_model: Path) -> str | None:
    """None if the result is right for the case, and otherwise its fault in one line.

    It raises only if the case itself is broken.
    """
    try:
        _check(case_dir, result_model)
    except _Fault as fault:
        return " ".join(str(fault).split())[:240]
    return None


def _check(case_dir: Path, result_path: Path) -> None:
    case = json.loads((case_dir / "case.json").read_text())
    step: str = case["step"]
    expect: dict[str, Any] = case.get("expect", {})
    if unknown := expect.keys() - EXPECTATIONS:
        raise ValueError(f"{case_dir / 'case.json'}: unknown expectations {sorted(unknown)}")
    original = onnx.load(case_dir / "model.onnx")
    try:
        result = onnx.load(result_path)
        session = _session(result)
    except Exception as error:
        raise _Fault(f"does not load: {error}") from error

    reference = _session(original)
    if step == "extract":
        inputs, outputs = case["args"]["inputs"], case["args"]["outputs"]
        reference = _session(_exposing(original, inputs + outputs))
        _check_names("inputs", inputs, _names(session.get_inputs()))
    else:
        outputs = _names(reference.get_outputs())
        _check_inputs(reference, session)
    if step == "mark_all":
        reference = _session(_exposing(original, _intermediates(original)))
        _check_marked(outputs, reference, session)
    else:
        _check_names("outputs", outputs, _names(session.get_outputs()))

    for index in (0, 1):
        with np.load(case_dir / f"inputs_{index}.npz") as archive:
            feed = dict(archive)
        wanted = _run(reference, feed)
        if step == "extract":
            known = feed | wanted
            feed = {name: known[name] for name in inputs}
        try:
            got, again = _run(session, feed), _run(session, feed)
        except Exception as error:
            raise _Fault(f"feed {index} does not run: {error}") from error
        for name in (name for name in got if name in wanted):
            where = f"feed {index}, output {name!r}"
            if expect.get("random"):
                _check_random(where, wanted[name], got[name], again[name])
            else:
                _check_value(where, wanted[name], got[name], fp16=step == "fp16")

    if step == "fp16":
        _check_weights_are_fp16(result)
    _check_expectations(expect, result)


def _session(model: onnx.ModelProto) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])


def _run(session: ort.InferenceSession, feed: Values) -> Values:
    names = _names(session.get_outputs())
    return dict(zip(names, session.run(names, feed), strict=True))


def _names(items: Iterable[Any]) -> list[str]:
    return [item.name for item in items]


def _intermediates(model: onnx.ModelProto) -> list[str]:
    """The values that top-level nodes other than Constant produce."""
    nodes = (node for node in model.graph.node if node.op_type != "Constant")
    return [name for node in nodes for name in node.output if name]


def _exposing(model: onnx.ModelProto, names: Iterable[str]) -> onnx.ModelProto:
    """A copy of the model that also returns the named values."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    visible = {*_names(model.graph.input), *_names(model.graph.output)}
    for name in dict.fromkeys(names):
        if name not in visible:
            copy.graph.output.add().name = name
    return copy


def _nodes(model: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Every node, in subgraphs and local functions too."""
    pending = [*model.graph.node, *(n for f in model.functions for n in f.node)]
    while pending:
        node = pending.pop()
        yield node
        for graph in _subgraphs(node):
            pending.extend(graph.node)


def _subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def _tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    yield from model.graph.initializer
    for node in _nodes(model):
        yield from (a.t for a in node.attribute if a.HasField("t"))
        for graph in _subgraphs(node):
            yield from graph.initializer


def _check_names(kind: str, wanted: Sequence[str], got: Sequence[str]) -> None:
    if sorted(wanted) != sorted(got):
        raise _Fault(f"{kind} are {list(got)}, expected {list(wanted)}")


def _check_inputs(reference: ort.InferenceSession, session: ort.InferenceSession) -> None:
    _check_names("inputs", _names(reference.get_inputs()), _names(session.get_inputs()))
    kept = _names(session.get_overridable_initializers())
    lost = [n for n in _names(reference.get_overridable_initializers()) if n not in kept]
    if lost:
        raise _Fault(f"inputs with a default are gone: {lost}")


def _check_marked(outputs: Sequence[str], exposed: ort.InferenceSession, session: ort.InferenceSession) -> None:
    """The original outputs and every intermediate tensor must be outputs. Sequences may be left out."""
    got = _names(session.get_outputs())
    if len(set(got)) != len(got):
        raise _Fault(f"an output is listed twice: {got}")
    if lost := [name for name in outputs if name not in got]:
        raise _Fault(f"original outputs are gone: {lost}")
    tensors = [o.name for o in exposed.get_outputs() if o.type.startswith("tensor(")]
    if unmarked := [name for name in tensors if name not in got]:
        raise _Fault(f"tensors not marked: {unmarked}")


def _check_layout(where: str, wanted: Any, got: Any) -> None:
    if not isinstance(got, np.ndarray):
        raise _Fault(f"{where}: is a {type(got).__name__}, expected a tensor")
    if got.dtype != wanted.dtype:
        raise _Fault(f"{where}: dtype {got.dtype}, expected {wanted.dtype}")
    if got.shape != wanted.shape:
        raise _Fault(f"{where}: shape {got.shape}, expected {wanted.shape}")


def _check_random(where: str, wanted: Any, got: Any, again: Any) -> None:
    """In a random case every output must differ from one run to the next."""
    _check_layout(where, wanted, got)
    if np.array_equal(got, again):
        raise _Fault(f"{where}: no longer random, two runs gave the same values")


def _check_value(where: str, wanted: Any, got: Any, *, fp16: bool) -> None:
    if isinstance(wanted, list):
        if not isinstance(got, list) or len(got) != len(wanted):
            raise _Fault(f"{where}: expected a sequence of {len(wanted)}")
        for index, (one, other) in enumerate(zip(wanted, got, strict=True)):
            _check_value(f"{where}[{index}]", one, other, fp16=fp16)
        return
    _check_layout(where, wanted, got)
    if wanted.dtype.kind == "f":
        if fp16 and not np.isfinite(got).all():
            raise _Fault(f"{where}: holds NaN or inf")
        right = np.isclose(got, wanted, equal_nan=True, **(FP16_TOLERANCE if fp16 else FP32_TOLERANCE))
    else:
        right = got == wanted
    wrong = np.flatnonzero(~np.asarray(right))
    if wrong.size:
        raise _Fault(
            f"{where}: {wrong.size} of {wanted.size} values differ, "
            f"first {got.flat[wrong[0]]!s} for {wanted.flat[wrong[0]]!s}"
        )


def _check_weights_are_fp16(model: onnx.ModelProto) -> None:
    large = [t for t in _tensors(model) if math.prod(t.dims) >= LARGE_WEIGHT]
    if left := [t.name for t in large if t.data_type == onnx.TensorProto.FLOAT]:
        raise _Fault(f"large weights are still fp32: {left}")
    if not any(t.data_type == onnx.TensorProto.FLOAT16 for t in large):
        raise _Fault("no large fp16 weight")


def _check_expectations(expect: dict[str, Any], model: onnx.ModelProto) -> None:
    present = {node.op_type for node in _nodes(model)}
    if lost := [op for op in expect.get("keeps_ops", []) if op not in present]:
        raise _Fault(f"must be kept but are gone: {lost}")
    if left := [op for op in expect.get("drops_ops", []) if op in present]:
        raise _Fault(f"must be gone but are kept: {left}")
    size = model.ByteSize()  # external data has been loaded, so it counts
    if size > expect.get("max_bytes", size):
        raise _Fault(f"too big: {size} bytes, at most {expect['max_bytes']} expected")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("case", type=Path, metavar="CASE", help="the folder of a case")
    parser.add_argument("result", type=Path, metavar="RESULT.onnx", help="the model after the case's step")
    options = parser.parse_args()
    if not (options.case / "case.json").is_file():
        parser.error(f"{options.case} is not a case: it holds no case.json.")
    fault = judge(options.case, options.result)
    print(fault or "ok")
    return 1 if fault else 0


if __name__ == "__main__":
    sys.exit(main())
