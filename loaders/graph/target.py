"""What a runtime runs, and in which form. Steps ask this, and never a runtime's name."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from onnxchain.runner_types import load_backend

STANDARD_FUSED_OPS = ("Attention", "Gelu", "RMSNormalization", "RotaryEmbedding")
ActivationType: TypeAlias = Literal["uint8", "int8", "uint16", "int16"]


@dataclass(frozen=True, kw_only=True)
class Target:
    """The forms that a runtime runs well. `Backend.target` supplies it. The defaults are those of the ONNX standard."""

    name: str
    """What messages call it."""
    device: Literal["cpu", "gpu", "other"] = "cpu"
    """Where it computes. Results from any but a CPU are not cached, and on Dask a GPU takes a worker that has one."""
    fused_ops: Collection[str] = STANDARD_FUSED_OPS
    """The ops that `Fuse` may write: those of the standard, or ONNX Runtime's, such as `com.microsoft::Gelu`."""
    quantized_ops: Collection[str] = ()
    """ONNX Runtime's ops that the quantizers may write, such as `com.microsoft::MatMulNBits`. Without them, a weight
    lies behind a DequantizeLinear."""
    blocked_bits: Collection[int] = (4, 8)
    """The widths at which a weight may have a scale for each block. Others get 8 bits and a scale for each channel."""
    block_sizes: Collection[int] = (16, 32, 64, 128, 256)
    symmetric_weights: bool = False
    """Whether weights of 4 bits must do without zero points, as those of 8 bits always do."""
    activation_type: ActivationType = "uint8"
    """The type of statically quantized activations."""
    symmetric_activations: bool = False
    bias_type: Literal["int32", "float"] = "int32"
    integer_ops: Collection[str] = (
        *("Add", "AveragePool", "Concat", "Flatten", "GlobalAveragePool", "LeakyRelu", "MaxPool", "Mul"),
        *("Reshape", "Resize", "Sigmoid", "Split", "Squeeze", "Transpose", "Unsqueeze"),
    )
    """The ops without weights that run in integers between two quantized convolutions."""
    quantizes_results: bool = True
    """Whether an integer kernel needs a QuantizeLinear after it. If not, a residual Add is fused into the convolution
    before it, and only its other input is quantized."""
    quantizes_products: bool = False
    """Whether the result of a MatMul or a Gemm needs a QuantizeLinear too."""
    edits_integers: bool = False
    """Whether it gains from ops such as Clip or Tile between a QuantizeLinear and a DequantizeLinear, and from reading
    integers with a second scale. A hard-swish, a Resize and arithmetic with a number then need no floats."""
    integer_io: bool = False
    """Whether a statically quantized model takes and gives integers, where a quantized node is next to them."""
    dynamic: Literal["integers", "floats"] | None = "floats"
    """What it computes in when activations are quantized at run time. None if it cannot run that."""
    may_saturate: bool = False
    """Whether its 8-bit products overflow on an x86 CPU without VNNI."""
    widens_float16: bool = False
    """Whether it computes the nodes of a float16 model in float32, which hides overflow."""
    sums_in_float16: bool = False
    """Whether it adds up the products of a float16 layer in float16, which loses more the longer the sum is."""

    @property
    def activation_bits(self) -> int:
        return 16 if self.activation_type.endswith("16") else 8


TENSORRT = Target(
    name="tensorrt",
    device="gpu",
    fused_ops=(),
    blocked_bits=(4,),
    block_sizes=(64, 128),
    symmetric_weights=True,
    activation_type="int8",
    symmetric_activations=True,
    bias_type="float",
    integer_ops=("Add",),
    quantizes_results=False,
    dynamic=None,
    sums_in_float16=True,
)
"""TensorRT, by itself or as a provider of ONNX Runtime."""
OPENVINO = Target(name="openvino", integer_ops=("Add",), quantizes_results=False, may_saturate=True)
"""It fuses the float ops after a convolution. With their inputs quantized it is slower, and decodes boxes wrongly."""


class TargetSource:
    """Something that knows a target. Every `Backend` is one."""

    def target(self) -> Target:
        """Return the forms that this runtime runs well, which the quantizers and `Fuse` then write."""
        return Target(name=type(self).__name__)


TargetLike: TypeAlias = str | Mapping[str, Any] | TargetSource
"""A runner: the name of its type, a mapping with a `type` and its options, or a `Backend`."""


def as_target(runner: TargetLike) -> Target:
    """Return the description of a runner. Its library need not be installed."""
    return load_backend(runner, TargetSource).target()
