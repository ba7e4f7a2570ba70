"""Feeds made from image files, in the layout, size and type of the model's input."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from onnxchain.arguments import as_list
from onnxchain.errors import InputError
from onnxchain.loaders.base import FilePath
from onnxchain.loaders.graph import Graph, dtypes
from onnxchain.loaders.pretrained.sidecars import find_sidecar, local_file, model_settings
from onnxchain.runners.inputs.feeds import Feed, is_fixed, model_inputs
from onnxchain.runners.inputs.real.files import find_feed_files
from onnxchain.runners.inputs.real.image_files import Preprocessing, image_suffixes, read_image
from onnxchain.runners.inputs.real.source import FeedContext, FeedSource, full_batches
from onnxchain.runners.roles.role import Role

_PREPROCESSOR = "preprocessor_config.json"
_DEFAULT_SIZE = 224
_MODES = {3: "RGB", 1: "L", 4: "RGBA"}


@dataclass(frozen=True)
class Images(FeedSource):
    """Feeds made from image files. This needs the extra `images`."""

    files: Sequence[FilePath] | FilePath
    """Image files, folders or glob patterns."""
    size: int | Sequence[int] | None = None
    """The side of a square, or a height and a width, to resize to. The default is the model's size, or else 224."""
    mean: float | Sequence[float] = 0.0
    """A float input gets `(pixel / 255 - mean) / std`. Give one number, or one for each channel."""
    std: float | Sequence[float] = 1.0
    """The divisor that goes with `mean`."""
    resize: Literal["stretch", "crop", "letterbox"] | None = None
    """How an image gets the size: `stretch` (the default), `crop` its centre, or `letterbox` it on grey."""
    bgr: bool = False
    """Whether the model takes blue first, as OpenCV gives it."""
    preprocessor: FilePath | None = None
    """A `preprocessor_config.json`, which sets all of the above. If none of them is given, the default is the one
    beside the model."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "files", tuple(as_list(self.files)))
        if not self.files:
            raise InputError("images needs at least one file or folder.")
        if self.size is not None and not (0 < len(as_list(self.size)) <= 2 and min(as_list(self.size)) > 0):
            raise InputError(f"the size of images is a side, or a height and a width, above 0, not {self.size}.")
        if self.resize not in (None, "stretch", "crop", "letterbox"):
            raise InputError(f"the resize of images is stretch, crop or letterbox, not {self.resize!r}.")
        if self.preprocessor and self._has_settings:
            raise InputError("a preprocessor sets the size, mean, std, resize and bgr of images, so leave those out.")
        if not min(as_list(self.std), default=0) > 0:
            raise InputError(f"the std of images must be above 0, not {self.std}.")

    @property
    def _has_settings(self) -> bool:
        return bool(self.size or self.resize or self.bgr or any(as_list(self.mean)) or set(as_list(self.std)) != {1})

    def require_files(self) -> None:
        find_feed_files(as_list(self.files), image_suffixes(), "image")

    def feeds(self, context: FeedContext) -> Iterator[tuple[str, Feed]]:
        """Yield a feed for each image, with the file's name. A model with a fixed batch gets that many images."""
        inputs = model_inputs(context.graph)
        ranks = {name: len(s.shape or ()) for name, s in inputs.items() if s.dtype is not None and "mask" not in name}
        names = [name for name in ranks if name in context.roles and context.roles[name].kind == "image"]
        names = names or [name for name in ranks if ranks[name] == 4] or [name for name in ranks if ranks[name] == 3]
        if len(names) != 1:
            found = ", ".join(f"{name!r} {dtypes.shape_text(spec.shape)}" for name, spec in inputs.items())
            raise InputError(f"images needs a model with one image input, of rank 3 or 4. This one takes {found}.")
        (name,), (dtype, declared) = names, inputs[names[0]]
        *batch, first, middle, last = (size if is_fixed(size) else 0 for size in declared)
        is_channels_last = last in _MODES and first not in _MODES
        channels, *fixed = (last, first, middle) if is_channels_last else (first or 3, middle, last)
        if channels not in _MODES:
            raise InputError(f"input {name!r} has the shape {list(declared)}, which is no image of 1, 3 or 4 channels.")
        steps = self._steps(context, name, fixed, dtypes.is_float(dtype))
        mean, std = np.array(steps.mean, float), np.array(steps.std, float)
        if not {mean.size, std.size} <= {1, channels}:
            raise InputError(f"the mean and std of images need 1 or {channels} numbers, for the channels of {name!r}.")
        if not dtypes.is_float(dtype) and (mean.any() or (std != 1).any()):
            raise InputError(f"input {name!r} is {dtype.name} and takes raw pixels, so leave out 'mean', 'std'.")
        files = find_feed_files(as_list(self.files), image_suffixes(), "image", context.log)
        for paths in full_batches(files, max([1, *batch])):
            pixels = np.stack([steps.resized(read_image(path, _MODES[channels], context.log)) for path in paths])
            pixels = pixels[..., [2, 1, 0, 3][:channels]] if steps.bgr and channels > 1 else pixels
            pixels = (pixels * steps.scale - mean) / std if dtypes.is_float(dtype) else pixels
            if dtype == np.int8:
                context.log.warnings["int8"] = f"input {name!r} is int8, so it gets each pixel less 128"
                pixels = pixels.astype(int) - 128
            pixels = np.ascontiguousarray(pixels if is_channels_last else pixels.transpose(0, 3, 1, 2), dtype)
            yield str(paths[0]), {name: pixels if batch else pixels[0]}

    def _steps(self, context: FeedContext, name: str, fixed: list[int], is_float: bool) -> Preprocessing:
        """Return how images are prepared for an input, whose height and width are `fixed` unless they are 0."""
        path = local_file(self.preprocessor, _PREPROCESSOR) if self.preprocessor else None
        if is_float and not (path or self._has_settings):
            path = find_sidecar(context.graph.origin.path, _PREPROCESSOR, fetches=True)
        steps = (
            Preprocessing.read(path)
            if path
            else Preprocessing(
                (as_list(self.size) * 2)[:2], self.resize or "stretch", as_list(self.mean), as_list(self.std), self.bgr
            )
        )
        context.log.roles[name] = Role("image", f"prepared as {path} says" if path else "its shape")
        if not path and any(own and own != size for own, size in zip(fixed, steps.size, strict=False)):
            raise InputError(f"the size of images is {steps.size}, but input {name!r} takes {fixed}.")
        size = [own or other for own, other in zip(fixed, steps.size or _trained_size(context.graph), strict=True)]
        return replace(steps, size=size)


def _trained_size(graph: Graph) -> list[int]:
    """Return the height and width that a model's metadata or config states, or else the usual ones."""
    settings = model_settings(graph)
    stated = next((settings[key][0] for key in ("imgsz", "image_size") if key in settings), "")
    sizes = [int(size) for size in re.findall(r"[1-9]\d*", str(stated))]
    return (sizes * 2)[:2] if 0 < len(sizes) <= 2 else [_DEFAULT_SIZE] * 2
