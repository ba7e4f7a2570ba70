"""The syntax of `polygraphy run`: recognizing it, its lists of values, and what replaces the flags that we lack."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeVar

import click

_T = TypeVar("_T")
_RUNNER = "Give the runner {} in a config, under `runners`"
_TRT = "Set `{}` on a tensorrt runner in a config, under `runners`"
_STEP = "Change the model first, with `onnxchain apply IN OUT {}`"
_INSTEAD = {
    "--gen --gen-script": "Write a YAML config, or call `onnxchain.Comparator` from Python",
    "--silent --log-format --log-file": "Redirect the output, or use --json FILE or --junit FILE",
    "--pluginref": "Use ONNX's reference evaluator: `onnxchain compare MODEL MODEL@reference`",
    "--model-type": "Leave it out for an ONNX model. Run an engine from Python, with TrtRunner(EngineFromPath(FILE))",
    (
        "--tf --tftrt --use-tftrt --minimum-segment-size --dynamic-op --ckpt --tf-outputs --save-pb --save-tensorboard "
        "--freeze-graph --gpu-memory-fraction --allow-growth --xla --save-timeline --opset"
    ): "Convert a TensorFlow model with the step OnnxFromTfGraph, and check the ONNX model",
    (
        "--save-onnx --save-external-data --external-data-path --external-data-size-threshold "
        "--no-save-all-tensors-to-one-file"
    ): "Save a model with `onnxchain apply IN OUT`, or with the step SaveOnnx",
    "--shape-inference --do-shape-inference --no-onnxruntime-shape-inference": _STEP.format("InferShapes"),
    "--external-data-dir --load-external-data --ext --ignore-external-data": (
        "Put the data beside the model, or give OnnxFromPath `external_data_dir` in a config"
    ),
    "--mark-debug --mark-unfused-tensors-as-debug-tensors": (
        "Use --trt-outputs. A mismatch is traced to its node without it"
    ),
    "--fp-to-fp16": _STEP.format("ConvertToFp16"),
    "--graph-optimization-level": _RUNNER.format("`{type: onnxruntime, optimization_level: basic}`"),
    "--use-subprocess": _RUNNER.format("`isolate: true`"),
    "--tf32": _TRT.format("precision: tf32"),
    "--bf16": _TRT.format("precision: bf16"),
    "--plugins": _TRT.format("plugins"),
    "--builder-optimization-level": _TRT.format("optimization_level"),
    "--pool-limit --memory-pool-limit": _TRT.format("workspace"),
    (
        "--int8 --fp8 --calibration-cache --calib-base-cls --calibration-base-class --quantile --regression-cutoff "
        "--quantization-flags"
    ): "Quantize the model first, with the step QuantizeStatic or AutoQuantize",
    (
        "--precision-constraints --layer-precisions --tensor-dtypes --tensor-datatypes --all-tensor-dtypes "
        "--all-tensor-datatypes"
    ): "Put the precisions into the model, with the step ConvertToFp16 or AutoFp16",
    "--strongly-typed": "Leave it out: without --fp16, the network is strongly typed",
    "--save-engine": "Use the step SaveEngine. Engines are also cached between runs",
    (
        "--sparse-weights --version-compatible --exclude-lean-runtime --load-timing-cache --save-timing-cache "
        "--error-on-timing-cache-miss --disable-compilation-cache --save-tactics --save-tactic-replay --load-tactics "
        "--load-tactic-replay --tactic-sources --trt-config-script --trt-config-postprocess-script --trt-cpps "
        "--trt-safety-restricted --refittable --strip-plan --use-dla --allow-gpu-fallback --preview-features "
        "--hardware-compatibility-level --max-aux-streams --profiling-verbosity --weight-streaming --runtime-platform "
        "--direct-io --tiling-optimization-level --onnx-flags --plugin-instancenorm "
        "--enable-uint8-asymmetric-quantization-dla --tensor-formats --all-tensor-formats --trt-npps --load-runtime "
        "--trt-network-postprocess-script --dla-workspace-allocation-strategy --optimization-profile "
        "--allocation-strategy --weight-streaming-budget"
    ): "Build the engine in Python, with CreateConfig and EngineFromNetwork, and pass a TrtRunner to `compare`",
    "--data-loader-script --data-loader-backend-module": (
        "Save the feeds as .npz files for --load-inputs, or pass any iterable to `compare` as `inputs`"
    ),
    "--save-input-blob": "Use --save-inputs FILE.json",
    "--warm-up": "For timings, use `onnxchain profile MODEL` or `onnxchain compare --max-slowdown`",
    "--sequential-runners --fail-fast": "Leave it out: the runners take turns, and every output is reported",
    "--save-accuracy-results": "Use --json FILE",
    "--save-heatmaps --show-heatmaps --save-error-metrics-plot --show-error-metrics-plot": "Use --html FILE",
    "--postprocess --postprocess-func --postprocess-func-script --index-tolerance": (
        "For class scores, use `onnxchain compare --tolerance '{top1: 0.99}'`. Python has PostprocessFunc.top_k"
    ),
    "--check-error-stat --error-quantile --no-shape-check --infinities-compare-equal": (
        "Use `onnxchain compare`, which judges relative L2 error. In Python, SimpleCompareFunc has this option"
    ),
    "--check-average": "Use a limit over all feeds, such as `onnxchain compare --tolerance '{mean_cosine: 0.99}'`",
    "--compare-func-script --lpips-threshold --lpips-tolerance": "Write a `Metric`, and list it in a check's tolerance",
}
ADVICE = {flag: advice for flags, advice in _INSTEAD.items() for flag in flags.split()}
"""What to use for each flag of `polygraphy run` that we do not take."""


def is_polygraphy(arguments: Sequence[str], flags: Collection[str]) -> bool:
    """Return whether the arguments of `run` have one of Polygraphy's flags and no config."""
    has_flag = any((flag := word.partition("=")[0]) in flags or flag in ADVICE for word in arguments)
    return has_flag and not any(word.lower().endswith((".yaml", ".yml")) for word in arguments)


def one_value_each(arguments: Sequence[str], lists: Collection[str]) -> Iterator[str]:
    """Rewrite `--atol a b` to `--atol a --atol b`, for the flags in `lists`. Refuse a flag that we do not take."""
    flag, count, seen = "", 0, set()
    for word in arguments:
        if re.match(r"--|-[a-z]", word):
            flag, equals, _ = word.partition("=")
            if flag in ADVICE:
                raise click.UsageError(f"Polygraphy's {flag} is not available. {ADVICE[flag]}.")
            if flag in seen and re.fullmatch(r"--trt-\w+-shapes", flag):
                raise click.UsageError(f"give {flag} once. For several profiles, use CreateConfig in Python.")
            seen.add(flag)
            flag, count = "" if equals else flag, 0
        else:
            yield from [flag] if flag in lists and count > 0 else []
            count += 1
        yield word


def by_name(flag: str, texts: Sequence[str], convert: Callable[[str], _T], form: str) -> dict[str, _T]:
    """Parse values such as `1e-3` and `out:1e-3`. One without a name is under `""`. A name may contain colons."""
    values = {}
    for text in texts:
        name, _, value = text.rpartition(":")
        try:
            values[name] = convert(value)
        except ValueError:
            raise click.UsageError(f"{flag} takes {form}, not {text!r}.") from None
    return values


def shape(text: str) -> list[int]:
    """Parse `[1,3,224,224]`, or the older `1x3x224x224`."""
    sizes = [int(size) for size in re.split("[,x]", inner)] if (inner := text.strip("[]() ")) else []
    if min(sizes, default=0) < 0:
        raise ValueError(text)
    return sizes


def span(text: str) -> tuple[float, float]:
    """Parse `[low,high]`."""
    low, high = map(float, text.strip("[]() ").split(","))
    if not low <= high:
        raise ValueError(text)
    return low, high


def number(text: str) -> float:
    if (value := float(text)) != value:
        raise ValueError(text)
    return value
