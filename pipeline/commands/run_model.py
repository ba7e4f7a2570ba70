"""`onnxchain run MODEL --onnxrt --trt`: the command line of `polygraphy run`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import click

from onnxchain.pipeline.commands import polygraphy_flags as flags
from onnxchain.pipeline.commands.check_options import Command
from onnxchain.pipeline.commands.common import REPORT_FORMATS, command, finish, with_reports

_FUNCTIONS = {
    **{name: [name] for name in ("simple", "l2", "cosine_similarity", "psnr", "snr")},
    "distance_metrics": ["l2", "cosine_similarity"],
    "quality_metrics": ["psnr", "snr"],
}


def _named(convert: Callable[[str], Any], form: str, *names: str, help: str) -> Callable[[Command], Command]:
    """Return an option that takes a list of values, each with the name of a tensor or without."""

    def parse(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> dict[str, Any]:
        return flags.by_name(names[0], texts, convert, form)

    return click.option(*names, metavar=f"{form}...", multiple=True, callback=parse, help=help)


_shapes = functools.partial(_named, flags.shape, "NAME:[N,N]")
_names = functools.partial(click.option, metavar="NAME...", multiple=True)
_limits = functools.partial(_named, flags.number, "[OUTPUT:]X")


@command
@click.argument("model")
@click.option("--onnxrt", is_flag=True, help="Run the model on ONNX Runtime.")
@click.option("--trt", is_flag=True, help="Run the model on TensorRT.")
@click.option("--fp16", is_flag=True, help="Let TensorRT compute in float16.")
@_shapes("--trt-min-shapes", help="The least input shapes that the engine takes.")
@_shapes("--trt-opt-shapes", help="The input shapes that the engine is tuned for.")
@_shapes("--trt-max-shapes", help="The greatest input shapes that the engine takes.")
@_names("--providers", "--execution-providers", help="The execution providers of ONNX Runtime.")
@_names("--onnx-outputs", help="The tensors to compare, as names or patterns, or `mark all`. Both runners give them.")
@_names("--trt-outputs", help="The same.")
@_names("exclude_outputs", "--onnx-exclude-outputs", "--trt-exclude-outputs", help="The tensors not to compare.")
@_names("output_types", "--onnx-outputs-by-type", "--trt-outputs-by-type", help="Also compare what these ops give.")
@click.option("--decomposable-attentions", is_flag=True, expose_value=False, hidden=True)
@_shapes("--input-shapes", "--inputs", help="The shapes of generated inputs. Other dynamic sizes are 1.")
@_named(flags.span, "[INPUT:][LOW,HIGH]", "--val-range", help="The range of generated values. The default is [0,1].")
@click.option(
    "--iterations", "--iters", type=click.IntRange(1, 10_000), metavar="N", help="How many feeds to generate."
)
@click.option("--seed", type=click.IntRange(0), metavar="N", help="The seed of generated values. The default is 1.")
@click.option("--load-inputs", "--load-input-data", metavar="FILE...", multiple=True, help="Read the feeds.")
@click.option("--save-inputs", "--save-input-data", metavar="FILE", help="Write the feeds.")
@click.option("--load-outputs", "--load-results", metavar="FILE...", multiple=True, help="Compare with saved outputs.")
@click.option("--save-outputs", "--save-results", metavar="FILE", help="Write the outputs of each runner.")
@click.option("--validate", is_flag=True, help="Fail if an output has NaN or infinity.")
@click.option(
    "--compare",
    "--compare-func",
    type=click.Choice(list(_FUNCTIONS)),
    metavar="FUNCTION...",
    multiple=True,
    help=f"Any of {', '.join(_FUNCTIONS)}. The default is simple.",
)
@_limits("--atol", "--abs-tol", help="For simple, the absolute tolerance. The default is 1e-5.")
@_limits("--rtol", "--rel-tol", help="For simple, the relative tolerance. The default is 1e-5.")
@_limits("--l2-threshold", "--l2-tolerance", help="For l2, the greatest distance. The default is 1e-5.")
@_limits("--cosine-similarity-threshold", help="For cosine_similarity, the least. The default is 0.997.")
@_limits("--psnr-threshold", "--psnr-tolerance", help="For psnr, the least in decibels. The default is 30.")
@_limits("--snr-threshold", "--snr-tolerance", help="For snr, the least in decibels. The default is 20.")
@click.option("--no-locate", is_flag=True, help="Do not look for the node that causes a mismatch.")
@click.option("-v", "--verbose", count=True, help="Print each stage of the work.")
@click.option("-q", "--quiet", count=True, help="Print no progress.")
@_names("--verbosity", help="A level whose name ends in `verbose` is the same as -v.")
@with_reports
def run(verbose: int, quiet: int, verbosity: tuple[str, ...], **options: Any) -> int:
    """Run a model and compare its outputs, with the flags, feeds and files of `polygraphy run`."""
    from onnxchain.pipeline.execution.polygraphy_run import PolygraphyRun
    from onnxchain.pipeline.reports import terminal

    reports = {kind: options.pop(kind) for kind in REPORT_FORMATS}
    # Click lists the options in the order of the command line, which is the order of the runners.
    runners = [name for name in list(options) if name in ("onnxrt", "trt") and options.pop(name)]
    functions = [name for choice in options.pop("compare") or ["simple"] for name in _FUNCTIONS[choice]]
    limits = {name: options.pop(name) for name in list(options) if name.endswith(("tol", "_threshold"))}
    verbose += any(level.lower().endswith("verbose") for level in verbosity)
    with terminal.progress(verbose - quiet):
        report = PolygraphyRun(runners=runners, functions=functions, limits=limits, **options).report()
    return finish(report, reports)


def takes(arguments: list[str]) -> bool:
    """Return whether the arguments of `run` are meant for this command, and not for configs."""
    shared = ("no_locate", "verbose", "quiet", "debug", *REPORT_FORMATS)
    return flags.is_polygraphy(arguments, [flag for p in run.params if p.name not in shared for flag in p.opts])


def normalized(arguments: list[str]) -> list[str]:
    """Return the arguments in the form that click parses."""
    return list(flags.one_value_each(arguments, [flag for p in run.params if p.multiple for flag in p.opts]))
