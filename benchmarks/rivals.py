"""Quantize a workload with another tool, set up as well as we know how.

    python benchmarks/rivals.py MODEL.onnx CALIB_FOLDER RIVAL OUT.onnx

It needs onnxruntime, onnx-ir, nncf and olive-ai. Set NNCF_CI=1, which turns off NNCF's telemetry.
"""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnxruntime import quantization as ort


def ort_static(model: onnx.ModelProto, feeds: list[Path], out: str, **options: object) -> None:
    class Reader(ort.CalibrationDataReader):
        files = iter(feeds)

        def get_next(self) -> dict[str, np.ndarray] | None:
            return (file := next(self.files, None)) and dict(np.load(file))

    ops = {node.op_type for node in model.graph.node}
    if "Softmax" in ops and "Conv" not in ops:  # with every op quantized, a transformer is ruined
        extra = {"MatMulConstBOnly": True, "OpTypesToExcludeOutputQuantization": ["MatMul"]}
        options |= {"op_types_to_quantize": ["MatMul"], "extra_options": extra}
    ort.quantize_static(model, out, Reader(), per_channel=True, activation_type=ort.QuantType.QUInt8, **options)


def ort_weights(model: onnx.ModelProto, out: str, bits: int) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(model, bits=bits, block_size=32, is_symmetric=False, accuracy_level=4)
    quantizer.process()
    quantizer.model.save_model_to_file(out)


def with_nncf(model: onnx.ModelProto, feeds: list[Path], out: str, weights_only: bool) -> None:
    import nncf

    data = nncf.Dataset(feeds, lambda file: dict(np.load(file)))
    if weights_only:
        mode = nncf.CompressWeightsMode.INT4_SYM  # ONNX Runtime does not load what INT4_ASYM writes
        result = nncf.compress_weights(
            model, mode=mode, group_size=32, dataset=data, subset_size=len(feeds), awq=True, scale_estimation=True
        )
    else:
        is_transformer = any(node.op_type == "Softmax" for node in model.graph.node)
        kind = nncf.ModelType.TRANSFORMER if is_transformer else None
        result = nncf.quantize(model, data, subset_size=len(feeds), model_type=kind)
    onnx.save(result, out)


def with_olive(model: onnx.ModelProto, feeds: list[Path], out: str) -> None:
    """Run the passes that `olive optimize` picks for int8. It takes no feeds, so they go into its config."""
    os.environ["OLIVE_DISABLE_TELEMETRY"] = "1"
    import olive
    from olive.data.registry import Registry

    Registry.register_dataset("feeds")(lambda **_: [dict(np.load(file)) for file in feeds])
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        onnx.save(model, "in.onnx")
        command = [sys.executable, "-m", "olive", "optimize", "-m", "in.onnx", "-o", "out", "--precision", "int8"]
        subprocess.run([*command, "--act_precision", "uint8", "--block_size", "-1", "--dry_run"], check=True)
        config = json.loads(Path("out/config.json").read_text())
        config["passes"]["onnx_static_quantization"] |= {"data_config": "feeds", "calibration_providers": None}
        loading = {"load_dataset_config": {"type": "feeds"}, "dataloader_config": {"type": "no_auto_batch_dataloader"}}
        olive.run(config | {"data_configs": [{"name": "feeds", **loading}]})
        result = onnx.load("out/model.onnx")
    onnx.save(result, out)


RIVALS = {
    "olive": with_olive,
    "ort-dynamic": lambda model, feeds, out: ort.quantize_dynamic(model, out, per_channel=True),
    "ort-static": ort_static,
    # It keeps every activation of every feed, so it only gets 16.
    "ort-percentile": lambda model, feeds, out: ort_static(
        model, feeds[:16], out, calibrate_method=ort.CalibrationMethod.Percentile
    ),
    "ort-int4": lambda model, feeds, out: ort_weights(model, out, 4),
    "ort-int8": lambda model, feeds, out: ort_weights(model, out, 8),
    "nncf-static": lambda model, feeds, out: with_nncf(model, feeds, out, weights_only=False),
    "nncf-int4": lambda model, feeds, out: with_nncf(model, feeds, out, weights_only=True),
}

if __name__ == "__main__":
    source, calib, rival, target = sys.argv[1:]
    RIVALS[rival](onnx.load(source), sorted(Path(calib).resolve().glob("*.npz")), target)
