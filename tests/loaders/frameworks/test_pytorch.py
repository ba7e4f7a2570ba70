"""A PyTorch module as the reference, and its export."""

import copy
import dataclasses
import json

import jsonschema
import numpy as np
import pytest
import yaml

from onnxchain import (
    InputError,
    MismatchError,
    OnnxFromTorch,
    Simplify,
    TorchModule,
    Verdict,
    Verify,
    assert_models_agree,
    compare,
    locate,
)
from support import DEMO, command, names, python

torch = pytest.importorskip("torch")
nn = torch.nn
BOTH = pytest.mark.parametrize("dynamo", [False, True])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.act = nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True)
        self.norm.running_mean.normal_()
        self.norm.running_var.uniform_(0.1, 1)

    def forward(self, x):
        y = self.norm(self.conv(x))
        y += x
        return self.act(y)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.drop = nn.Sequential(Block(), Block(), Block()), nn.Dropout(0.5)
        self.left, self.right, self.norm, self.act = nn.Linear(4, 32), nn.Linear(4, 32), nn.LayerNorm(32), nn.GELU()

    def forward(self, image):
        x = self.drop(self.blocks(image).flatten(2).transpose(1, 2))
        return self.act(self.norm(self.left(x) * self.right(x)))


def exported(module, dynamo=False):
    return OnnxFromTorch(module, torch.randn(2, 4, 6, 6), {"image": {0: "batch"}}, dynamo=dynamo)


@BOTH
def test_export_simplify_and_verify_leave_the_module_as_it_was(dynamo):
    net = Net()
    net.norm.eval()
    before, seed = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    model = OnnxFromTorch(net, {"image": [2, 4, 6, 6]}, {"image": [0]}, dynamo=dynamo).then(Simplify).then(Verify)()
    assert (names(model.graph.input), names(model.graph.output)) == (["image"], ["output"])
    assert (net.training, net.drop.training, net.norm.training) == (True, True, False)
    assert all(torch.equal(value, before[name]) for name, value in net.state_dict().items())
    assert torch.equal(seed, torch.get_rng_state())
    assert torch.is_grad_enabled()


FAULTS = {
    "blocks.1.conv": lambda m: m.weight.data[0, 0].add_(0.1),
    "blocks.2.conv": lambda m: m.weight.data.mul_(1.5),
    "blocks.1.norm": lambda m: setattr(m, "eps", 0.05),
    "blocks.0.act": lambda m: setattr(m, "forward", torch.abs),
    "right": lambda m: m.bias.data.add_(0.01),
    "left": lambda m: m.weight.data.neg_(),
    "norm": lambda m: setattr(m, "eps", 0.01),
    "act": lambda m: setattr(m, "forward", torch.tanh),
}


@pytest.mark.parametrize(
    ("name", "form"),
    [(name, form) for name in FAULTS for form in ("traced", "nameless")]
    + [("blocks.1.norm", "dynamo"), ("left", "dynamo")],
)
def test_locate_names_the_submodule(name, form):
    broken = Net()
    FAULTS[name](broken.get_submodule(name))
    model = Simplify(exported(broken, form == "dynamo"))()
    for number, node in enumerate(model.graph.node if form == "nameless" else ()):
        node.name = f"n{number}"
    culprit = locate(Net(), model).culprit
    assert (culprit.module, culprit.module_class) == (name, type(broken.get_submodule(name)).__name__)
    assert culprit.node in culprit.module_nodes
    assert set(culprit.module_nodes) <= set(names(model.graph.node))
    assert len(culprit.module_nodes) < 4


def test_an_error_that_fades_to_within_the_tolerance_does_not_hide_its_source():
    class Affine(nn.Module):
        def __init__(self, factor, offset):
            super().__init__()
            self.factor, self.offset = factor, offset

        def forward(self, x):
            return x * self.factor + self.offset

    def net(factor):  # the errors are 3e-4, 8e-5 and 3e-4
        return nn.Sequential(Affine(factor, 0), Affine(1, 5.5), Affine(1.5, -8.25))

    x = torch.linspace(0.9, 1.1, 64)[None]
    model = OnnxFromTorch(net(2.0006), x, dynamo=False)()
    assert locate(net(2.0), model, inputs=[{model.graph.input[0].name: x}]).culprit.module == "0"


def test_a_branch_that_tracing_froze_is_caught():
    class Scaled(nn.Module):
        def forward(self, x):
            return x * 2 if x.shape[1] == 5 else x * 3

    net = nn.Sequential(nn.Linear(4, 4), Scaled(), nn.Tanh())
    chain = OnnxFromTorch(net, torch.randn(1, 5, 4), {"input": {1: "length"}}, dynamo=False)
    with pytest.raises(MismatchError):
        chain.then(Verify).run()
    with pytest.raises(AssertionError, match=r"the submodule '1' \(Scaled\)"):
        assert_models_agree(net, chain)


@dataclasses.dataclass
class Result:
    total: torch.Tensor
    nothing: None
    parts: dict


@pytest.mark.parametrize(
    ("pack", "outputs"),
    [
        (lambda a, b: (a, [b]), ["output_0", "output_1.0"]),
        (lambda a, b: Result(a, None, {"difference": b}), ["total", "parts.difference"]),
    ],
)
def test_keyword_arguments_and_nested_outputs(pack, outputs):
    class Two(nn.Module):
        def forward(self, x, unused=None, *, y, scale=1):
            return pack(x + y, x - y * scale)

    model = OnnxFromTorch(Two(), {"y": torch.randn(3), "x": torch.randn(3)}, dynamo=False)()
    assert names(model.graph.output) == outputs
    assert compare(
        Two(),
        model,
        inputs=[{"x": torch.randn(3, requires_grad=True), "y": torch.randn(3)}] * 2
        + [{"x": torch.ones(3), "y": torch.zeros(3)}],
    )
    assert not compare(Two(), OnnxFromTorch(Two(), {"x": torch.ones(3), "y": torch.ones(3), "scale": 2}, dynamo=False))


def test_feeds_go_by_position_where_names_differ(tmp_path):
    class Minus(nn.Module):
        def forward(self, a, b):
            return a - b

    torch.onnx.export(Minus(), (torch.ones(3), torch.ones(3)), tmp_path / "m.onnx", dynamo=False)
    assert compare(TorchModule(Minus()), tmp_path / "m.onnx")
    with pytest.raises(InputError, match="forward has no argument for"):
        compare(nn.Tanh(), tmp_path / "m.onnx")
    with pytest.raises(InputError, match="add OnnxFromTorch"):
        Simplify(TorchModule(Minus())).run()


class Decoder(nn.Module):
    def __init__(self, forgets=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.head, self.forgets = nn.Embedding(20, 8), nn.Linear(8, 20), forgets

    def forward(self, input_ids, past_key_values=None):
        x = self.embed(input_ids)[:, None]
        key, value = (torch.cat([past, new], 2) for past, new in zip(past_key_values[0], (x, x * 2), strict=True))
        context = (x @ key.transpose(2, 3)).softmax(-1) @ value
        return {"logits": self.head(context[:, 0]), "present": [{"key": key, "value": key if self.forgets else value}]}


def test_a_decoder_runs_on_its_own_cache():
    past = {f"past_key_values.0.{part}": torch.randn(1, 1, 3, 8) for part in ("key", "value")}
    example, axes = {"input_ids": torch.ones(1, 2, dtype=int), **past}, {name: {2: "past"} for name in past}
    right, wrong = (
        OnnxFromTorch(Decoder(f), example, axes | {"input_ids": {1: "new"}}, dynamo=False) for f in (False, True)
    )
    result = compare(Decoder(), right)
    assert result
    assert result.cache == ("present.0.key", "present.0.value")
    assert compare(Decoder(), wrong).verdict is Verdict.MISMATCH


SCRIPT = """
import torch
def build():
    net = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.ReLU(), torch.nn.Linear(64, 64))
    net.load_state_dict(torch.load(__file__.replace("model.py", "weights.pt")))
    return net
"""
CONFIG = """
models:
  module: {TorchModule: {script: model.py, name: build}}
  small:
    steps:
      - OnnxFromTorch: {module: module, example: x.npz, dynamic_axes: {input: {0: batch}}, dynamo: false}
      - Simplify
      - QuantizeDynamic
      - Verify
      - SaveOnnx: small.onnx
  plain:
    - TorchModule: {script: model.py}
    - OnnxFromTorch: {example: {input: [2, 64]}, dynamo: false}
checks:
  - {reference: module, candidate: small}
  - {reference: {TorchModule: {script: model.py}}, candidate: plain}
"""


def test_config_and_its_cache_follow_the_weights(tmp_path):
    def run(seed):
        torch.manual_seed(seed)
        torch.save(nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 64)).state_dict(), tmp_path / "weights.pt")
        result = command("run", tmp_path / "c.yaml", "--json", tmp_path / "r.json")
        assert result.exit_code == 0, result.output
        small = next(m for m in json.loads((tmp_path / "r.json").read_text())["models"] if m["name"] == "small")
        return next(step["cached"] for step in small["steps"] if step["step"] == "Simplify")

    (tmp_path / "model.py").write_text(SCRIPT)
    (tmp_path / "c.yaml").write_text(CONFIG)
    np.savez(tmp_path / "x.npz", input=np.ones((2, 64), "f"))
    jsonschema.validate(json.loads(json.dumps(yaml.safe_load(CONFIG))), json.loads(command("schema").stdout))
    assert [run(0), run(0), run(1)] == [False, True, False]
    assert command("compare", f"{tmp_path / 'model.py'}:build", tmp_path / "small.onnx").exit_code == 0
    result = command("compare", tmp_path / "small.onnx", tmp_path / "model.py")
    assert (result.exit_code, "can only be the reference" in result.stderr) == (2, True)


def test_torch_is_imported_only_when_it_is_used():
    code = f"import sys, onnxchain as o; o.OnnxFromTorch; o.locate(r'{DEMO}', r'{DEMO}'); print('torch' in sys.modules)"
    assert python("-c", code).stdout.strip() == "False"
