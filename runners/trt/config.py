"""The settings of a TensorRT build."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

from onnxchain.errors import InputError
from onnxchain.loaders.base import FilePath
from onnxchain.runners.trt import library
from onnxchain.runners.trt.profiles import Profile

_log = logging.getLogger(__name__)
_PRECISIONS = ("fp16", "int8", "fp8", "bf16")
_FOLLOWS_TYPES = " It follows the model's types: convert or quantize the model."
_FLAGS = {name: name.upper() for name in (*_PRECISIONS, "tf32", "sparse_weights", "version_compatible")}
_FLAGS["refittable"] = "REFIT"
_SETTINGS = ("builder_optimization_level", "hardware_compatibility_level", "max_aux_streams", "profiling_verbosity")


@dataclass(frozen=True)
class CreateConfig:
    """A callable that creates an `IBuilderConfig` from a builder and a network."""

    tf32: bool | None = None
    """Allow TF32 for float32. It is off by default, unlike in TensorRT itself."""
    fp16: bool | None = None
    """Allow float16. `int8`, `fp8` and `bf16` likewise allow their precisions. Only TensorRT 10 has these options; in
    other versions, the model's types decide."""
    int8: bool | None = None
    fp8: bool | None = None
    bf16: bool | None = None
    _: KW_ONLY
    profiles: Sequence[Profile] | None = None
    """The optimization profiles. A dynamic size that a profile does not cover is fixed to 1, with a warning."""
    memory_pool_limits: Mapping[Any, int] | None = None
    """The limit in bytes for each `trt.MemoryPoolType`."""
    load_timing_cache: FilePath | None = None
    """A timing cache to start from, if the file exists. TensorRT-RTX does not use one."""
    sparse_weights: bool | None = None
    refittable: bool | None = None
    version_compatible: bool | None = None
    builder_optimization_level: int | None = None
    hardware_compatibility_level: Any = None
    max_aux_streams: int | None = None
    profiling_verbosity: Any = None

    def __call__(self, builder: Any, network: Any) -> Any:
        flags, config = library.tensorrt().BuilderFlag, builder.create_builder_config()
        config.clear_flag(flags.TF32)
        for option, flag in _FLAGS.items():
            if getattr(self, option):
                if not hasattr(flags, flag):
                    remedy = _FOLLOWS_TYPES if option in _PRECISIONS else ""
                    raise InputError(f"{library.version()} has no option {option}.{remedy}")
                config.set_flag(getattr(flags, flag))
        for name in _SETTINGS:
            if (value := getattr(self, name)) is not None:
                setattr(config, name, value)
        for pool, size in (self.memory_pool_limits or {}).items():
            config.set_memory_pool_limit(pool, size)
        for number, given in enumerate(self.profiles or [Profile()]):
            profile = Profile(given).fill_defaults(network)
            with library.explained(refusal := f"refuses profile {number}"):
                if profile and config.add_optimization_profile(profile.to_trt(builder, network)) < 0:
                    raise library.failure(refusal)
        if not library.is_rtx():
            self._attach_timing_cache(config)
        elif (architecture := library.rtx_architecture()) is not None:  # the default engine leaves some GPUs out
            config.num_compute_capabilities = 1
            if not config.set_compute_capability(architecture, 0):
                raise library.failure("cannot build for this GPU")
        return config

    def _attach_timing_cache(self, config: Any) -> None:
        """Attach the loaded timing cache, or else an empty one: a build records timings only in an attached cache."""
        if self.load_timing_cache and (path := Path(self.load_timing_cache).expanduser()).is_file():
            timings = config.create_timing_cache(path.read_bytes())
            if timings is not None and config.set_timing_cache(timings, False):
                return
            _log.warning("The timing cache %s is not used: it is damaged, or from another GPU or TensorRT.", path)
        config.set_timing_cache(config.create_timing_cache(b""), False)


def create_config(builder: Any, network: Any, *arguments: Any, **options: Any) -> Any:
    """Create an `IBuilderConfig` immediately. The options are those of `CreateConfig`."""
    return CreateConfig(*arguments, **options)(builder, network)
