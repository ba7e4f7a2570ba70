"""Reading an image, and bringing it to a model's size."""

from __future__ import annotations

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxchain.arguments import as_list
from onnxchain.errors import InputError, import_extra, one_line
from onnxchain.loaders.graph.dtypes import Array
from onnxchain.loaders.pretrained.sidecars import read_settings
from onnxchain.runners.inputs.real.source import FeedLog

_GREY = 114
"""What YOLO's own code pads with."""
_BICUBIC, _BILINEAR = 3, 2
_KNOWN_STEPS = {"resize", "center_crop", "rescale", "normalize", "convert_rgb", "flip_channel_order", "pad"}
_STEPS_FOR_LABELS = {"convert_annotations", "reduce_labels"}


@dataclass(frozen=True)
class Preprocessing:
    """How an image becomes the input of a model."""

    size: list[int]
    resize: str
    mean: list[float]
    std: list[float]
    bgr: bool
    scale: float = 1 / 255
    shown_share: float = 1.0
    """The share of the shorter side that a crop keeps."""
    resample: int = _BICUBIC

    @classmethod
    def read(cls, path: Path) -> Preprocessing:
        """Read a `preprocessor_config.json`. A size that it leaves to each image's shape becomes a square."""
        settings = read_settings(path)
        done = {key.removeprefix("do_") for key, value in settings.items() if key.startswith("do_") and value}
        if unknown := sorted(done - _KNOWN_STEPS - _STEPS_FOR_LABELS):
            raise InputError(f"{path} asks for do_{unknown[0]}, which is not supported. Give feeds as .npz files.")
        resized = _size_in(settings.get("size"))
        size = _size_in(settings.get("crop_size")) if "center_crop" in done else []
        share = min(size) / min(resized) if size and resized else settings.get("crop_pct") or 1.0
        return cls(
            size or resized,
            "crop" if size or settings.get("crop_pct") else "stretch",
            as_list(settings.get("image_mean", 0)) if "normalize" in done else [0],
            as_list(settings.get("image_std", 1)) if "normalize" in done else [1],
            "flip_channel_order" in done,
            settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1,
            min(share, 1),
            settings.get("resample", _BILINEAR),
        )

    def resized(self, image: Any) -> Array:
        """Return the pixels as height, width and channels."""
        operations, size = import_extra("PIL.ImageOps", "images"), (self.size[1], self.size[0])
        if self.resize == "letterbox":
            image = operations.pad(image, size, _BILINEAR, color=(_GREY,) * len(image.getbands()))
        elif self.resize == "crop":
            image = operations.fit(image, size, self.resample, bleed=(1 - self.shown_share) / 2)
        return np.asarray(image.resize(size, self.resample)).reshape(*self.size, -1)


def _size_in(setting: Any) -> list[int]:
    if not isinstance(setting, dict):
        return (as_list(setting) * 2)[:2]
    side = setting.get("shortest_edge") or setting.get("longest_edge")
    return [size for key in ("height", "width") if (size := setting.get(key, side))]


def image_suffixes() -> set[str]:
    pillow = import_extra("PIL.Image", "images")
    kinds = {suffix: kind for suffix, kind in pillow.registered_extensions().items() if kind in pillow.OPEN}
    return {suffix for suffix, kind in kinds.items() if pillow.MIME.get(kind, "").startswith("image/")}


def read_image(path: Path, mode: str, log: FeedLog) -> Any:
    """Return an image that is upright and has 8 bits a value."""
    pillow, operations = import_extra("PIL.Image", "images"), import_extra("PIL.ImageOps", "images")
    try:
        with pillow.open(path) as opened:
            if getattr(opened, "n_frames", 1) > 1:
                log.warnings.setdefault("frames", f"of an image with several frames, such as {path}, the first is used")
            image = operations.exif_transpose(opened)
            if image.mode[0] in "IF":  # converting would clip the values, not scale them
                image = pillow.fromarray(_in_8_bits(np.asarray(image), path, log))
            if image.has_transparency_data and mode != "RGBA":  # what is transparent often holds black
                image = pillow.alpha_composite(pillow.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image.convert(mode)
    except (OSError, ValueError, pillow.DecompressionBombError) as error:
        raise InputError(f"cannot read the image {path}: {one_line(error)}") from error


def _in_8_bits(values: Array, path: Path, log: FeedLog) -> Array:
    """Scale floats from 0 to 1, or 16 bits. Values that use little of their range, or exceed it, are stretched."""
    low, high = float(values.min()), float(values.max())
    if not math.isfinite(high - low):
        raise ValueError("it holds NaN or infinity")
    top = 1 if values.dtype.kind == "f" else 65535
    if low < 0 or high > top or 0 < high <= top / 15:
        log.warnings.setdefault(
            "range", f"images such as {path}, with values from {low:g} to {high:g}, are stretched to 0 to 255"
        )
        return np.asarray(np.rint((values - min(low, 0)) * (255 / (high - min(low, 0) or 1))), np.uint8)
    return np.asarray(np.rint(values * (255 / top)), np.uint8)
