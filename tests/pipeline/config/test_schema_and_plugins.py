"""The schema for editors, and steps and runners from other packages."""

import json
import os
import re

import jsonschema
import onnx
import pytest
import yaml

from support import ROOT, command, python

PACKAGE = '''
from dataclasses import dataclass
from onnxchain import Backend, OnnxrtRunner, SessionFromOnnx, Transform
from outside_names import OP

@dataclass(frozen=True)
class EndWith(Transform):
    """Replace the last op."""

    doc: str = ""
    """What to note in the model."""

    def transform(self, graph):
        graph.get_nodes()[-1].op_type = OP
        graph.header.doc_string = self.doc

class Scaled(OnnxrtRunner):
    def infer_impl(self, feed_dict):
        return {name: value * self.factor for name, value in super().infer_impl(feed_dict).items()}

@dataclass(frozen=True)
class Scaling(Backend):
    """ONNX Runtime, with its outputs scaled."""

    factor: float = 1.0

    def runner(self, model, feeds):
        runner = Scaled(SessionFromOnnx(model))
        runner.factor = self.factor
        return runner
'''
METADATA = """
[project]
name = "outside"
version = "1"
entry-points."onnxchain.steps".EndWith = "outside:EndWith"
entry-points."onnxchain.runners".scaling = "outside:Scaling"
[tool.setuptools]
py-modules = ["outside"]
"""


@pytest.fixture(scope="module")
def validator():
    schema = json.loads(command("schema").stdout)
    jsonschema.Draft7Validator.check_schema(schema)
    return jsonschema.Draft7Validator(schema)


@pytest.mark.parametrize("path", sorted((ROOT / "configs").glob("*.yaml")), ids=lambda path: path.name)
def test_the_schema_accepts_the_examples(validator, path):
    validator.validate(yaml.safe_load(path.read_text()))


def test_the_schema_accepts_the_configs_of_the_manual(validator):
    pages = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    texts = [text for text in re.findall(r"```yaml\n(.*?)```", pages, re.DOTALL) if re.search("(?m)^checks:", text)]
    assert texts
    for text in texts:
        validator.validate(yaml.safe_load(text))


def steps(text):
    return f"models: {{m: {{from: m.onnx, steps: [{text}]}}}}"


@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        (steps("FoldConstants"), "FoldConstants", "FoldConstant"),
        (steps("SaveOnnx: o.onnx"), "SaveOnnx: o.onnx", "SaveOnnx"),
        (steps("FoldConstants: {num_passes: '${n}'}"), "${n}", "many"),
        (steps("Rewrite: {rules: [{pattern: a, replacement: b, expect: 1}]}"), "expect", "expects"),
        (steps("Rewrite: [{pattern: a, replacement: b}]"), ", replacement: b", ""),
        (steps("EditGraph: {func: f, script: s.py}"), "func", "function"),
        (steps("InvokeFromScript: {path: s.py, name: f}"), "path", "model"),
        (steps("OnnxFromKeras: {path: m.keras, opset: 18}"), "opset", "input_signature"),
        (steps("GraphFromFrozen: {path: g.pb, outputs: y}, OnnxFromTfGraph: 17"), "17", "new"),
        (steps("Verify: {runner: {type: openvino, device: CPU}, inputs: {dims: {n: 2}}}"), "dims", "dim"),
        ("runners: {t: {type: tensorrt, precision: fp16, plugins: a.so}}", "fp16", "fp15"),
        ("runners: {openvino: {device: CPU}}", "device", "provider"),
        ("checks: [{reference: a, candidate: b, tolerance: {y: 1e-5}}]", "1e-5", "tight"),
        ("checks: [{golden: g, candidate: b}]", "candidate", "mask"),
    ],
)
def test_the_schema_tells_right_from_wrong(validator, text, right, wrong):
    validator.validate(yaml.safe_load(text))
    assert not validator.is_valid(yaml.safe_load(text.replace(right, wrong)))


def test_an_installed_package_adds_a_step_and_a_runner_and_its_code_is_in_the_key(project):
    for folder in ("source", "helpers"):
        (project.folder / folder).mkdir()
    project.write(PACKAGE, "source/outside.py")
    project.write(METADATA, "source/pyproject.toml")
    project.write("OP = 'Relu'", "helpers/outside_names.py")
    options = "--no-deps", "--no-index", "--no-build-isolation", "--target", "site"
    python("-m", "pip", "install", *options, "./source", check=True)
    project.write("""
        models: {m: {from: a.onnx, steps: [EndWith: {doc: noted}, SaveOnnx: o.onnx]}}
        runners: {doubled: {type: scaling, factor: 2}}
        checks: [{reference: a.onnx, candidate: [m, m@scaling, m@doubled], locate: false}]
    """)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(["site", "helpers"]), "PYTHONDONTWRITEBYTECODE": "1"}

    def run():
        result = python("-m", "onnxchain", "run", "p.yaml", "--json", "r.json", env=environment)
        assert result.returncode == 1, result.stderr
        report = json.loads((project.folder / "r.json").read_text())
        checks = ["cached" if check["cached"] else check["verdict"] for check in report["checks"]]
        return report["models"][0]["steps"][0]["cached"], checks

    assert run() == (False, ["pass", "pass", "mismatch"])
    assert run() == (True, ["cached", "pass", "mismatch"])
    assert onnx.load("o.onnx").doc_string == "noted"
    project.write("OP = 'Tanh'", "helpers/outside_names.py")
    assert run() == (False, ["mismatch"] * 3)
    schema = python("-m", "onnxchain", "schema", env=environment).stdout
    assert all(part in schema for part in ("What to note in the model.", '"scaling"'))
