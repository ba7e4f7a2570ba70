"""The entry point of the `onnxchain` command."""

from __future__ import annotations

import gc

import click

from onnxchain._version import __version__
from onnxchain.pipeline import crashes
from onnxchain.pipeline.commands import (
    apply,
    cache,
    compare,
    diff,
    inspect,
    locate,
    profile,
    reduce,
    run,
    schema,
    steps,
)
from onnxchain.pipeline.commands.common import DEBUG


@click.group(
    commands=[
        run.run,
        apply.apply,
        compare.compare,
        locate.locate,
        reduce.reduce,
        profile.profile,
        diff.diff,
        inspect.inspect,
        steps.steps,
        schema.schema,
        cache.cache,
    ],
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
    with crashes.supervised():
        cli(prog_name="onnxchain")
