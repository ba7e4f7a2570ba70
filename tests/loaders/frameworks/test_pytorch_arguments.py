"""A module gets the arguments that it was exported with, and no result of it is lost."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxchain as oc
from support import first_output, noise, parse

torch = pytest.importorskip("torch")


def test_verify_passes_the_examples_plain_values():
    class Scaled(torch.nn.Module):
        def forward(self, x, scale=1.0):
            return x * scale

    export = oc.OnnxFromTorch(Scaled(), {"x": torch.rand(3), "scale": 2.0}, dynamo=False)
    np.testing.assert_allclose(first_output(export(), x=noise(3)), noise(3) * 2)
    export.then(oc.Verify)()


def test_verify_passes_an_argument_that_the_export_dropped():
    class Ignores(torch.nn.Module):
        def forward(self, x, mask):
            return x.relu()

    export = oc.OnnxFromTorch(Ignores(), (torch.rand(2, 3), torch.ones(2, 3)), dynamo=False)
    assert len(oc.verify(export).graph.input) == 1


def test_multihead_attention_is_traced():
    class SelfAttention(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.attention = torch.nn.MultiheadAttention(16, 2, batch_first=True)

        def forward(self, x):
            return self.attention(x, x, x)[0]

    module, x = SelfAttention().eval(), torch.rand(2, 5, 16)
    model = oc.onnx_from_torch(module, x, dynamo=False)
    np.testing.assert_allclose(first_output(model, x=x.numpy()), module(x).detach().numpy(), atol=1e-5)


def test_an_export_follows_a_config_object(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    Path("model.py").write_text(
        """
import json, pathlib, torch
class Config:
    def __init__(self, values): self.__dict__.update(values)
class Net(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
    def forward(self, x): return x * self.config.scale
def build(): return Net(Config(json.loads(pathlib.Path("config.json").read_text())))
"""
    )
    export = "{OnnxFromTorch: {module: {script: model.py}, example: {x: [1, 4]}, dynamo: false}}"
    steps = f"[{export}, Simplify, Verify, {{SaveOnnx: out.onnx}}]"
    Path("pipeline.yaml").write_text(f"models:\n  m: {steps}\n")
    for scale in 2.0, 3.0:
        Path("config.json").write_text(json.dumps({"scale": scale}))
        assert oc.Pipeline.from_yaml("pipeline.yaml").run()
        assert first_output(onnx.load("out.onnx"), x=np.ones((1, 4), np.float32))[0, 0] == scale


def test_kwargs_swallow_no_input():
    class Net(torch.nn.Module):
        def forward(self, x, attention_mask=None, **kwargs):
            return x if attention_mask is None else x * attention_mask

    wrong = parse("g (float[N,4] x, float[N,4] mask) => (float[N,4] y) { y = Identity(x) }")
    inputs = [{"x": noise(2, 4), "mask": np.float32([[1, 1, 0, 0]] * 2)}]
    assert not oc.compare(Net(), wrong, inputs=inputs)


def test_an_output_that_the_model_lacks_is_named():
    class Net(torch.nn.Module):
        def forward(self, x):
            return {"logits": x.relu(), "boxes": x * 2}

    result = oc.compare(Net(), parse("g (float[N,4] x) => (float[N,4] logits) { logits = Relu(x) }"))
    assert "boxes" in result.warnings[0]
