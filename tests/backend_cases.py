"""The node tests of ONNX's own backend suite."""

import functools
import warnings

import numpy as np
import onnx
from onnx import numpy_helper

from support import assert_same_value, infer


@functools.cache
def node_cases():
    from onnx.backend.test.loader import load_model_tests

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return load_model_tests(kind="node")


def plain(value):
    if isinstance(value, onnx.TensorProto):
        return numpy_helper.to_array(value)
    if isinstance(value, list) or value is None:
        return value and [plain(item) for item in value]
    array = np.asarray(value)
    return array.astype(object) if array.dtype.kind == "U" else array


def data_of(case):
    """The feed, and the expected outputs in order."""
    inputs, outputs = case.data_sets[0]
    return {info.name: plain(v) for info, v in zip(case.model.graph.input, inputs, strict=False)}, [
        *map(plain, outputs)
    ]


def assert_expected(case, model, feed):
    for got, wanted in zip(infer(model, **feed).values(), data_of(case)[1], strict=True):
        assert_same_value(got, wanted, case.rtol, case.atol)


@functools.cache
def runnable_cases():
    """Those that ONNX Runtime passes."""

    def passes(case):
        try:
            assert_expected(case, case.model, data_of(case)[0])
        except Exception:
            return False
        return True

    return [case for case in node_cases() if passes(case)]


def with_constant_inputs(case, which=slice(None)):
    """The model with some inputs as initializers, and the rest of the feed."""
    model, feed = onnx.ModelProto(), data_of(case)[0]
    model.CopyFrom(case.model)
    model.ir_version = max(model.ir_version, 4)
    for info in list(model.graph.input)[which]:
        if info.type.HasField("tensor_type") and info.name in feed:
            model.graph.initializer.append(numpy_helper.from_array(feed.pop(info.name), info.name))
            model.graph.input.remove(info)
    return model, feed


def failures(cases, test):
    """The cases on which a test raises, a line for each."""
    found = {}
    for case in cases:
        try:
            test(case)
        except Exception as error:
            found[case.name] = f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"
    return "\n".join(f"{name}: {reason}" for name, reason in found.items())
