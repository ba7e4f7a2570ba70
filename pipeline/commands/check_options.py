"""The options that say what a check is fed and how it is judged."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Iterator, Sequence

import click

Command = Callable[..., int]
"""The function behind a command. It returns the exit code."""
_SUFFIXES = {
    "--inputs": (".npz", ".json"),
    "--images": (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"),
    "--audio": (".flac", ".mp3", ".ogg", ".wav"),
}
_numbers = functools.partial(click.option, callback=lambda context, option, text: text and text.split(","))


def option_group(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    """Return a decorator that adds several options, in this order."""

    def add(function: Command) -> Command:
        for option in reversed(options):
            function = option(function)
        return function

    return add


with_inputs = option_group(
    click.option(
        "--inputs",
        metavar="PATH...",
        multiple=True,
        help="Read input data from .npz files or folders of them, instead of generating it.",
    ),
    click.option("--labels", metavar="KEY", help="The array in each .npz file that holds the true classes."),
    click.option(
        "--text",
        "text__file",
        metavar="FILE",
        help="Make input data from this text, one sample a line, or from JSON Lines.",
    ),
    click.option(
        "--tokenizer",
        "text__tokenizer",
        metavar="FILE",
        help="The tokenizer.json for --text, if it is not beside the model.",
    ),
    click.option(
        "--max-length", "text__max_length", type=int, metavar="N", help="The most tokens of each line of --text to use."
    ),
    click.option(
        "--images",
        "images__files",
        metavar="PATH...",
        multiple=True,
        help="Make input data from images or folders of them.",
    ),
    _numbers(
        "--image-size",
        "images__size",
        metavar="N[,N]",
        help="The side, or the height and width, if the model leaves it open.",
    ),
    _numbers(
        "--image-mean",
        "images__mean",
        metavar="X[,X,X]",
        help="Subtract this from pixels scaled to 0..1. The default is 0.",
    ),
    _numbers("--image-std", "images__std", metavar="X[,X,X]", help="Then divide them by this. The default is 1."),
    click.option("--image-resize", "images__resize", metavar="HOW", help="stretch (the default), crop or letterbox."),
    click.option("--image-bgr", "images__bgr", is_flag=True, default=None, help="Give the channels with blue first."),
    click.option("--audio", "audio__files", metavar="PATH...", multiple=True, help="Make input data from audio files."),
    click.option("--audio-rate", "audio__rate", type=int, metavar="N", help="The model's sample rate, if not 16000."),
    click.option("--preprocessor", metavar="FILE", help="The preprocessor_config.json for --images or --audio."),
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
"""Adds the options that choose the input data."""
with_criteria = option_group(
    with_inputs,
    click.option(
        "--tolerance",
        metavar="T",
        help="The allowed error: fp32, fp16, bf16, int8, int4, a relative L2 error or limits like '{top1: 0.99}'.",
    ),
    click.option("--outputs", metavar="NAME...", multiple=True, help="Judge only these outputs. Patterns work too."),
    click.option(
        "--detections", metavar="YAML", help="Match detections as sets: '{boxes: B, scores: S}' or '{output: HEAD}'."
    ),
    click.option("--role", "roles", metavar="NAME=ROLE", multiple=True, help="What an input or output means."),
    click.option("--mask", metavar="INPUT", help="Ignore output positions where this input is zero, such as padding."),
)
"""Adds the options that choose a comparison's input data, tolerance and mask."""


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
            option = name if name in (*_SUFFIXES, "--outputs") else None
            has_value = bool(equals)
        elif option and not has_value:
            has_value = True
        elif option and (
            is_complete or (option in _SUFFIXES and (word.lower().endswith(_SUFFIXES[option]) or os.path.isdir(word)))
        ):
            yield option
        else:
            option = None
        yield word
