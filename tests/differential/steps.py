"""The steps under test, and the run over a range of seeds."""

import contextlib
from collections import Counter

import numpy as np
import onnx
import onnxruntime as ort

import onnxchain as oc
from differential import patterns
from differential.builder import RejectedError, require, session
from differential.cases import generate
from differential.judge import CHANGES_OPSET, difference, fault, reference_outputs


def composed(model):
    """The model after an Identity for its first input, which keeps its name."""
    info = model.graph.input[0]
    if info.name in [output.name for output in model.graph.output]:
        return model
    nodes = [onnx.helper.make_node("Identity", ["outer"], [info.name])]
    graph = onnx.helper.make_graph(nodes, "first", [onnx.ValueInfoProto(name="outer", type=info.type)], [info])
    first = onnx.helper.make_model(graph, ir_version=model.ir_version, opset_imports=model.opset_import[:1])
    return oc.rename_tensors(oc.Compose(first, model), {info.name: "inner", "outer": info.name})


def steps(case, seed):
    """The first five run on every graph, and the others take turns."""
    others = {
        "Fuse": oc.fuse,
        "Fuse for ONNX Runtime": lambda model: oc.fuse(model, "onnxruntime"),
        "InlineFunctions" if case.model.functions else "Compose": oc.inline_functions
        if case.model.functions
        else composed,
    }
    return {
        "Simplify": oc.simplify,
        "FoldConstants": oc.fold_constants,
        "InferShapes": oc.infer_shapes,
        "ConvertOpset": lambda model: oc.convert_opset(model, case.other_opset),
        "ConvertToFp16": oc.convert_to_fp16,
    } | dict([list(others.items())[seed % len(others)]])


def batch_fault(case):
    """Fix the first feed's shapes, free the batch again, and compare a batch of two with two runs."""
    fed = [
        info.name for info in case.model.graph.input if info.name not in {t.name for t in case.model.graph.initializer}
    ]
    feed = {name: case.feeds[0][name] for name in fed}
    try:
        fixed = oc.set_input_shapes(case.model, {name: value.shape for name, value in feed.items()})
        free = oc.make_batch_dynamic(fixed, "freed")
    except oc.OnnxchainError:
        return "refused", None
    batched = [info.name for info in free.graph.input if "freed" in str(info.type)]
    other = feed | {name: np.roll(feed[name], 1) for name in batched}
    try:
        wanted = [session(fixed).run(None, each) for each in (feed, other)]
    except Exception:  # the other values do not suit the model
        return "refused", None
    try:
        got = session(free).run(None, feed | {name: np.concatenate([feed[name], other[name]]) for name in batched})
    except Exception as error:
        return ("refused", None) if "NOT_IMPLEMENTED" in str(error) else ("failed", f"does not run: {error}")
    for info, first, second, value in zip(free.graph.output, *wanted, got, strict=True):
        axes = [axis for axis, dim in enumerate(info.type.tensor_type.shape.dim) if "freed" in dim.dim_param]
        slack = case.values[info.name].peak * (
            3e-2 if any(v.dtype == np.float16 for v in case.values.values()) else 1e-3
        )
        if axes and (found := difference(np.concatenate([first, second], axes[0]), value, slack)):
            return "failed", f"differs: {info.name} {found}"
    return "passed", None


def outcomes(case, expected, seed):
    """For each step: `passed`, `refused` or `failed`, and the reason."""
    for step, function in steps(case, seed).items():
        try:
            model = function(case.model)
        except oc.OnnxchainError as error:
            yield step, "refused" if step in CHANGES_OPSET else "failed", f"raises: {error}"
        else:
            found = fault(case, expected, step, model)
            yield step, "failed" if found else "passed", found
    if seed % 2 and 0 in expected:
        yield "MakeBatchDynamic", *batch_fault(case)


def pattern_outcomes(seed):
    """Each takes several times as long as a step does, so only some seeds have one."""
    if seed % 4 == 0:
        yield "Fuse of an attention", patterns.fusion_fault(seed)[1]
    if seed % 20 == 1:
        yield "A quantizer", patterns.quantization_fault(seed)


def run(seeds, report=print):
    """Report each failure, and return how often each step had each outcome."""
    ort.set_default_logger_severity(4)
    tally = Counter()
    for seed in seeds:
        for step, reason in pattern_outcomes(seed):
            tally[step, "failed" if reason else "passed"] += 1
            if reason:
                report(f"seed {seed} {step} {' '.join(reason.split())[:300]}")
        with contextlib.suppress(RejectedError):
            case = generate(seed)
            require(expected := reference_outputs(case))
            for step, outcome, reason in outcomes(case, expected, seed):
                tally[step + " below 11" * (step == "ConvertOpset" and case.other_opset < 11), outcome] += 1
                if outcome == "failed":
                    report(f"seed {seed} {step} {' '.join(reason.split())[:300]}")
    return tally
