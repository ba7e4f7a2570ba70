"""What is wrong with a step's result."""

import contextlib
import math
import re

import numpy as np
import onnx
from onnx import helper

from differential.builder import element_type, session

CHANGES_OPSET = ("ConvertOpset", "Fuse", "Fuse for ONNX Runtime", "MakeBatchDynamic")


def reference_outputs(case):
    """For each feed that the whole model takes, by its position. There are none if the model is not valid."""
    results = {}
    with contextlib.suppress(Exception):
        onnx.checker.check_model(case.model, full_check=True)
        runner = session(case.model)
        for position, feed in enumerate(case.feeds):
            with contextlib.suppress(Exception):
                results[position] = runner.run(None, feed)
    return results


def difference(wanted, got, slack):
    if (wanted.dtype, wanted.shape) != (got.dtype, got.shape):
        return f"is {got.dtype}{list(got.shape)}, not {wanted.dtype}{list(wanted.shape)}"
    same = np.isclose(got, wanted, rtol=0, atol=slack, equal_nan=True) if wanted.dtype.kind == "f" else got == wanted
    return None if np.all(same) else f"has {got[~same].flat[0]} for {wanted[~same].flat[0]}"


def value_of(text, sizes):
    """The value of a sum of products, such as `2*a*b - 1`."""
    terms = re.findall(r"(-?)\s*([\w*]+)", text)
    products = (math.prod(int(sizes.get(factor, factor)) for factor in term.split("*")) for _, term in terms)
    return sum(-product if sign else product for (sign, _), product in zip(terms, products, strict=True))


def misstated_shape(case, model, position):
    """The first stated type or size that the real tensor belies. A name or an expression has one size in a feed."""
    known = {}
    for info in (*model.graph.input, *model.graph.value_info, *model.graph.output):
        stated = info.type.tensor_type
        if info.name not in case.values or not stated.HasField("shape"):
            continue
        real = case.values[info.name].arrays[case.feed_numbers[position]]
        sizes = []
        for dim, size in zip(stated.shape.dim, real.shape, strict=False):
            text = dim.dim_param
            if text and not text.isidentifier() and set(re.findall(r"[a-z]\w*", text)) <= set(known):
                known[text] = value_of(text, known)
            sizes.append(known.setdefault(text, size) if text else dim.dim_value if dim.HasField("dim_value") else size)
        if (stated.elem_type, len(stated.shape.dim), tuple(sizes)) != (element_type(real.dtype), real.ndim, real.shape):
            return f"{helper.printable_value_info(info)} is really {real.dtype}{list(real.shape)}"
    return None


def fault(case, expected, step, model):
    """What is wrong with a step's result, if anything."""
    for ports in ("input", "output"):
        if [p.name for p in getattr(model.graph, ports)] != [p.name for p in getattr(case.model.graph, ports)]:
            return f"other {ports}s"
    try:
        if step != "Fuse for ONNX Runtime":  # one of its ops is in the standard domain, where the checker refuses it
            onnx.checker.check_model(model, full_check=True)
        runner = session(model)
    except Exception as error:
        lacks_kernel = "NOT_IMPLEMENTED" in str(error) and step in CHANGES_OPSET
        return None if lacks_kernel else f"does not load: {error}"
    has_halves = step == "ConvertToFp16" or any(value.dtype == np.float16 for value in case.values.values())
    for position, outputs in expected.items():
        feed = case.feeds[position]
        where = f"on {'empty ' * any(not a.size for a in feed.values())}inputs {[list(a.shape) for a in feed.values()]}"
        try:
            results = runner.run(None, feed)
        except Exception as error:
            return f"does not run {where}: {error}"
        for info, wanted, got in zip(model.graph.output, outputs, results, strict=True):
            if found := difference(wanted, got, case.values[info.name].peak * (3e-2 if has_halves else 1e-4)):
                return f"differs {where}: {info.name} {found}"
        if step == "InferShapes" and (found := misstated_shape(case, model, position)):
            return f"misstates {where}: {found}"
    return None
