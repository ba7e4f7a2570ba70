"""Feeds made from image files, in the layout, size and type of the model's input."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from onnxchain.arguments import as_list
from onnxchain.errors import InputError, import_extra, listed, one_line
from onnxchain.loaders.graph import Graph, dtypes
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.runners.inputs.feeds import Feed, find_feed_files, full_batches, is_fixed, model_inputs
from onnxchain.runners.inputs.spec import Images

_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp")
_MODES = {3: "RGB", 1: "L", 4: "RGBA"}
_DEFAULT_SIZE = 224


def find_image_files(images: Images) -> list[Path]:
    return find_feed_files(as_list(images.files), _SUFFIXES, "image")


def image_feeds(images: Images, graph: Graph) -> Iterator[tuple[str, Feed]]:
    """Yield a feed for each image, with the file's name. A model with a fixed batch gets that many images."""
    inputs = model_inputs(graph)
    ranks = {
        name: len(spec.shape or ()) for name, spec in inputs.items() if spec.dtype is not None and "mask" not in name
    }
    names = [name for name in ranks if ranks[name] == 4] or [name for name in ranks if ranks[name] == 3]
    if len(names) != 1:
        found = ", ".join(f"{name!r} {dtypes.shape_text(spec.shape)}" for name, spec in inputs.items())
        raise InputError(f"images needs a model with one image input, of rank 3 or 4. This one takes {found}.")
    (name,), (dtype, declared) = names, inputs[names[0]]
    *batch, first, middle, last = (size if is_fixed(size) else 0 for size in declared)
    is_channels_last = last in _MODES and first not in _MODES
    channels, *fixed = (last, first, middle) if is_channels_last else (first or 3, middle, last)
    asked = (as_list(images.size) * 2)[:2]
    if channels not in _MODES:
        raise InputError(f"input {name!r} has the shape {list(declared)}, which is no image of 1, 3 or 4 channels.")
    if any(own and own != size for own, size in zip(fixed, asked, strict=False)):
        raise InputError(f"the size of images is {asked}, but input {name!r} has the shape {list(declared)}.")
    size = [own or other for own, other in zip(fixed, asked or [_DEFAULT_SIZE] * 2, strict=True)]
    mean, std = (np.array(as_list(numbers), float) for numbers in (images.mean, images.std))
    if not {mean.size, std.size} <= {1, channels}:
        raise InputError(f"the mean and std of images need 1 or {channels} numbers, for the channels of {name!r}.")
    if not dtypes.is_float(dtype) and (mean.any() or (std != 1).any()):
        raise InputError(
            f"input {name!r} is {dtype.name} and takes raw pixels, so leave out {listed(['mean', 'std'])}."
        )
    for paths in full_batches(find_image_files(images), max([1, *batch])):
        pixels = np.stack([_read(path, channels, size) for path in paths])
        pixels = (pixels / 255 - mean) / std if dtypes.is_float(dtype) else pixels
        pixels = np.ascontiguousarray(pixels if is_channels_last else pixels.transpose(0, 3, 1, 2), dtype)
        yield str(paths[0]), {name: pixels if batch else pixels[0]}


def _read(path: Path, channels: int, size: list[int]) -> Array:
    """Return an image as height, width and channels, upright and with 8 bits a value."""
    pillow, operations = import_extra("PIL.Image", "images"), import_extra("PIL.ImageOps", "images")
    try:
        with pillow.open(path) as opened:
            image: Any = operations.exif_transpose(opened)
            if image.mode.startswith("I;16"):  # converting would clip the values, not scale them
                image = pillow.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            return np.asarray(image.convert(_MODES[channels]).resize(size[::-1])).reshape(*size, channels)
    except (OSError, ValueError, pillow.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {path}: {one_line(error)}") from error
