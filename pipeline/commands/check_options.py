"""The options that say what a check is fed and how it is judged."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence

import click

_Command = Callable[..., int]
_SUFFIXES = {
    "--inputs": (".npz", ".json"),
    "--images": (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"),
}
_INPUTS = (
    click.option(
        "--inputs",
        metavar="PATH...",
        multiple=True,
        help="Read input data from .npz files or folders of them, instead of generating it.",
    ),
    click.option("--labels", metavar="KEY", help="The array in each .npz file that holds the true classes."),
    click.option(
        "--text", metavar="FILE", help="Make input data from this text, one sample a line. Needs --tokenizer."
    ),
    click.option("--tokenizer", metavar="FILE", help="The tokenizer.json for --text, as a path or an hf:// address."),
    click.option("--max-length", type=int, metavar="N", help="The most tokens of each line of --text to use."),
    click.option("--images", metavar="PATH...", multiple=True, help="Make input data from images or folders of them."),
    click.option(
        "--image-size", metavar="N[,N]", help="The side, or the height and width, if the model leaves it open."
    ),
    click.option("--image-mean", metavar="X[,X,X]", help="Subtract this from pixels scaled to 0..1. The default is 0."),
    click.option("--image-std", metavar="X[,X,X]", help="Then divide them by this. The default is 1."),
    click.option("--state", metavar="INPUT=OUTPUT", multiple=True, help="Feed each side's output back to its input."),
    click.option("--iterations", type=int, metavar="N", help="The number of runs for each feed, with --state."),
    click.option(
        "--generate", type=int, metavar="N", help="For a decoder, generate N tokens and report the first that differs."
    ),
    click.option(
        "--dim", "dims", metavar="NAME=N[,N]", multiple=True, help="The sizes to test for a named dynamic dimension."
    ),
    click.option(
        "--shape",
        "shapes",
        metavar="NAME[N,N]",
        multiple=True,
        help="The full shape of an input, such as 'x[1,3,224,224]'.",
    ),
    click.option(
        "--range",
        "ranges",
        metavar="NAME=LOW,HIGH",
        multiple=True,
        help="The range of the values generated for an input.",
    ),
    click.option("--seed", type=int, help="The random seed for generated inputs. The default is 0."),
)
_JUDGING = (
    click.option(
        "--tolerance",
        metavar="T",
        help="The allowed error: fp32, fp16, bf16, int8, int4, a relative L2 error or limits like '{top1: 0.99}'.",
    ),
    click.option("--outputs", metavar="NAME...", multiple=True, help="Judge only these outputs. Patterns work too."),
    click.option("--detections", metavar="YAML", help="Match detections as sets: '{boxes: B, scores: S, labels: L}'."),
    click.option("--mask", metavar="INPUT", help="Ignore output positions where this input is zero, such as padding."),
)


def with_criteria(function: _Command) -> _Command:
    """Add the options that choose a comparison's input data, tolerance and mask."""
    for option in reversed(_JUDGING):
        function = option(function)
    return with_inputs(function)


def with_inputs(function: _Command) -> _Command:
    """Add the options that choose the input data."""
    for option in reversed(_INPUTS):
        function = option(function)
    return function


def repeat_list_options(arguments: Sequence[str], positionals: int | None) -> Iterator[str]:
    """Rewrite `--inputs a.npz b.npz`, as a shell expands a pattern, to `--inputs a.npz --inputs b.npz`.

    A word after such an option belongs to it if it is a file of the right kind or a folder, or if the command already
    has all its `positionals`. That number is None for a command that takes any number.
    """
    bare = next((i for i, word in enumerate(arguments) if word.startswith("-")), 0)
    is_complete = positionals is not None and bare >= positionals
    option, has_value = None, False
    for word in arguments:
        if word.startswith("-"):
            name, equals, _ = word.partition("=")
            option, has_value = name if name in (*_SUFFIXES, "--outputs") else None, bool(equals)
        elif option and not has_value:
            has_value = True
        elif option and (
            is_complete or (option in _SUFFIXES and (word.lower().endswith(_SUFFIXES[option]) or os.path.isdir(word)))
        ):
            yield option
        else:
            option = None
        yield word
