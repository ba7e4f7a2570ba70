"""Every step against ONNX's own backend tests, which cover each op.

A step that gives up is never wrong, so each sweep also counts its successes. The least number that it asks for is
about a twentieth below the count with onnx 1.24, because the cases change from one version of onnx to the next.
"""

from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest

from backend_cases import assert_expected, data_of, failures, node_cases, runnable_cases, with_constant_inputs
from onnxchain import OnnxFromPath, SaveOnnx, StepError, convert_opset, convert_to_fp16, fold_constants
from onnxchain.loaders.graph import Graph
from onnxchain.loaders.graph.analysis import Analysis
from onnxchain.loaders.graph.passes import type_conflict
from support import assert_same_value, infer


def test_every_model_is_saved_as_it_was_loaded(tmp_path, monkeypatch):
    monkeypatch.setattr("onnxchain.loaders.graph.io.reader.LARGE_TENSOR_BYTES", 1)  # so that every tensor stays on disk
    stored = Path(onnx.backend.test.loader.DATA_DIR).rglob("*.onnx") if node_cases() else []
    source, target = tmp_path / "in.onnx", tmp_path / "out.onnx"
    for data in [*(case.model.SerializeToString() for case in node_cases()), *map(Path.read_bytes, stored)]:
        source.write_bytes(data)
        SaveOnnx(OnnxFromPath(source), target).run()
        assert target.read_bytes() == data


def test_rebuilding_from_the_index_changes_nothing():
    def rebuild(case):
        graph = Graph.from_onnx(case.model)
        graph.index.edited = True
        assert graph.to_onnx() == case.model

    assert failures(node_cases(), rebuild) == ""


def test_folding_constant_inputs_gives_the_expected_outputs():
    complete = []

    def fold(case):
        model, feed = with_constant_inputs(case)
        folded = fold_constants(model, size_threshold=None)
        assert_expected(case, folded, feed)
        complete.append(not folded.graph.node)

    assert failures(runnable_cases(), fold) == ""
    print(f"{sum(complete)} of {len(complete)} fold completely")
    assert sum(complete) > 0.85 * len(complete) > 1000


@pytest.mark.parametrize(("dynamic", "least"), [(False, 1570), (True, 1450)], ids=["static", "dynamic"])
def test_inferred_shapes_are_those_of_the_results(dynamic, least):
    complete = []

    def analyse(case):
        model, feed = with_constant_inputs(case, slice(1, None))
        sizes = {}
        for info in model.graph.input if dynamic else ():
            for axis, dim in enumerate(info.type.tensor_type.shape.dim):
                sizes[f"n{axis}"], dim.dim_param = feed[info.name].shape[axis], f"n{axis}"
        graph = Graph.from_onnx(model)
        analysis = Analysis(graph.index)
        is_complete = True
        for tensor, value in zip(graph.index.main.outputs, data_of(case)[1], strict=True):
            if (shape := analysis[tensor].shape) is None:
                is_complete = False
            else:
                assert len(shape) == value.ndim
                for dim, size in zip(shape, value.shape, strict=True):
                    terms = {(): dim} if isinstance(dim, int) else dim.terms
                    if all(symbol in sizes for symbols in terms for symbol in symbols):
                        assert sum(n * np.prod([sizes[s] for s in symbols]) for symbols, n in terms.items()) == size
                    else:
                        is_complete = False
        complete.append(is_complete)

    assert failures(runnable_cases(), analyse) == ""
    print(f"{sum(complete)} of {len(complete)} have every size of every output inferred")
    assert sum(complete) >= least


def computes_in_fp16(model):
    """Whether a node other than a Cast reads a float16 tensor."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    infos = [*graph.input, *graph.value_info, *graph.output]
    halves = {info.name for info in infos if info.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16}
    return any(halves.intersection(node.input) for node in graph.node if node.op_type != "Cast")


def is_close_in_fp16(results, expected):
    try:
        assert_same_value(results, expected, rtol=1e-2, atol=1e-2)
    except AssertionError:
        return False
    return True


def test_every_op_converts_to_a_valid_fp16_model():
    halved = []

    def convert(case):
        model, feed = with_constant_inputs(case, slice(1, None))
        if type_conflict(Graph.from_onnx(model)):
            return
        converted = convert_to_fp16(model)
        onnx.shape_inference.infer_shapes(converted, check_type=True, strict_mode=True)
        results, expected = list(infer(converted, **feed).values()), data_of(case)[1]
        for got, wanted in zip(results, expected, strict=True):
            assert not isinstance(wanted, np.ndarray) or (got.dtype, got.ndim) == (wanted.dtype, wanted.ndim)
        # Some inputs of the suite need more range or more digits than float16 has, so a far result is no failure.
        is_halved = computes_in_fp16(converted) and not computes_in_fp16(model)
        halved.append(is_halved and is_close_in_fp16(results, expected))

    assert failures([case for case in runnable_cases() if "_expanded" not in case.name], convert) == ""
    print(f"{sum(halved)} of {len(halved)} change to float16 and give close results")
    assert sum(halved) >= 740


def opset_of(model):
    return next((entry.version for entry in model.opset_import if not entry.domain), 0)


def test_another_opset_gives_the_same_outputs_or_an_error():
    least, reached = {11: 172, 17: 217, 23: 255}, Counter()

    def convert(case):
        model, feed = with_constant_inputs(case, slice(1, None))
        version = opset_of(model)
        for opset in (v for v in least if version and v != version):
            try:
                converted = convert_opset(model, opset)
            except StepError:
                continue
            assert opset_of(converted) == opset
            onnx.checker.check_model(converted, full_check=True)
            try:
                infer(converted, **feed)
            except Exception:  # ONNX Runtime lacks some ops in some opsets
                continue
            assert_expected(case, converted, feed)
            reached[opset] += 1

    # The converter takes a while to start, so each op gets a few of its cases.
    by_op = {}
    for case in runnable_cases():
        if len(case.model.graph.node) == 1:
            by_op.setdefault(case.model.graph.node[0].op_type, []).append(case)
    assert failures([case for cases in by_op.values() for case in cases[:: len(cases) // 2 + 1]], convert) == ""
    print(f"converted with the expected outputs, by opset: {dict(reached)}")
    for opset, count in least.items():
        assert reached[opset] >= count, f"opset {opset}"
