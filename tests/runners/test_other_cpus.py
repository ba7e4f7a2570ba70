"""Results are right on the oldest supported ONNX Runtime, and on a CPU without VNNI. Run `make test-oldest`."""

import os
import shlex
import shutil
import sys

import pytest

import onnxchain as oc
import small_models
from support import noise, parse

pytestmark = [pytest.mark.oldest, pytest.mark.posix]


@pytest.fixture(scope="module")
def oldest():
    return os.environ["OLDEST_PYTHON"]


@pytest.fixture(scope="module")
def without_vnni(tmp_path_factory):
    """An interpreter on an emulated Haswell."""
    if not (qemu := shutil.which("qemu-x86_64")) or os.uname().machine != "x86_64":
        pytest.skip("needs qemu-x86_64, on x86")
    script = tmp_path_factory.mktemp("qemu") / "python"
    script.write_text(f'#!/bin/sh\nexec {shlex.join([qemu, "-cpu", "Haswell", sys.executable])} "$@"\n')
    script.chmod(0o755)
    return script


@pytest.mark.parametrize("width", [48, 96, 160])
def test_tables_on_the_oldest_runtime(oldest, width):
    model = parse(f"g (int64[N] ids) => (float[N, {width}] y) {{ y = Gather(table, ids) }}", table=noise(64, width))
    quantized = oc.quantize_weights(model)
    assert oc.compare(quantized, quantized, candidate_runner={"python": oldest}).outputs["y"].rel_l2 == 0


@pytest.mark.parametrize("name", ["encoder", "cnn", "llama"])
def test_each_step_on_the_oldest_runtime(oldest, name):
    model, feeds = getattr(small_models, name)(), small_models.feeds(name, 4)
    for step in oc.Fuse(model), oc.Fuse(model, "onnxruntime"):
        result = oc.compare(model, step, candidate_runner={"python": oldest})
        assert result, result.reason
    steps = [oc.QuantizeWeights(model), oc.QuantizeWeights(model, bits=8), oc.QuantizeDynamic(model)]
    for step in *steps, oc.QuantizeStatic(model, feeds), oc.QuantizeStatic(model, feeds, activation_type="uint16"):
        quantized = step()
        result = oc.compare(quantized, quantized, inputs=feeds, candidate_runner={"python": oldest})
        assert result, result.reason


def test_the_default_does_not_saturate_without_vnni_where_8_bits_do(without_vnni):
    model = parse("g (float[4, 64] x) => (float[4, 64] y) { y = MatMul(x, w) }", w=1 + noise(64, 64) / 9)
    feeds = [{"x": 5 + noise(4, 64, seed=seed)} for seed in range(2)]
    steps = oc.QuantizeStatic(model, feeds), oc.QuantizeDynamic(model), oc.QuantizeDynamic(model, target={"vnni": True})
    options = {"inputs": feeds, "roles": {"y": "values"}}
    results = [oc.compare(model, step, **options, candidate_runner={"python": without_vnni}) for step in steps]
    assert [result.verdict for result in results] == ["pass", "pass", "mismatch"]
    assert oc.compare(model, steps[2], **options, candidate_runner={"python": without_vnni, "vnni": True})
