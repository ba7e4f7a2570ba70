"""The entry point of the `onnxchain` command."""

from __future__ import annotations

import gc

import click

from onnxchain import _system
from onnxchain._version import __version__
from onnxchain.pipeline import crashes
from onnxchain.pipeline.commands import (
    apply,
    cache,
    compare,
    diff,
    inspect,
    locate,
    optimize,
    profile,
    reduce,
    run,
    run_model,
    schema,
    steps,
)
from onnxchain.pipeline.commands.common import DEBUG


class _Commands(click.Group):
    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] == "run" and run_model.takes(args[1:]):
            return "run", run_model.run, run_model.normalized(args[1:])
        return super().resolve_command(ctx, args)


_CHECKING = compare.compare, locate.locate, reduce.reduce
_ON_MODELS = optimize.optimize, run.run, apply.apply, *_CHECKING, profile.profile, diff.diff, inspect.inspect


@click.group(
    cls=_Commands,
    commands=[*_ON_MODELS, steps.steps, schema.schema, cache.cache],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__, prog_name="onnxchain")
@DEBUG
def cli(debug: bool) -> None:
    """Change ONNX models, and show that they still compute the same thing.

    Exit codes: 0 pass, 1 mismatch, 2 bad config or input, 3 a step or backend failed, 4 inconclusive.
    """


def main() -> None:
    # A graph's index allocates several long-lived objects per node, so frequent garbage collection would free nothing.
    gc.set_threshold(200_000)
    _system.prepare_standard_streams()
    with crashes.supervised():
        try:
            # On Windows, click would replace a pattern of tensor names with the files that it matches.
            cli(prog_name="onnxchain", windows_expand_args=False)
        finally:
            gc.freeze()  # taking a large graph apart at exit takes seconds, and the system frees it at once
