import json
import textwrap

import pytest

from support import command, noise, parse, save

LAYER = "g (float[n, 64] x) => (float[n, 64] y) { t = Transpose(v) a = MatMul(x, w) b = MatMul(a, t) y = Relu(b) }"


class Project:
    """A folder with two models and a config. Folding a model changes one of its weights and leaves the other."""

    def __init__(self, folder):
        self.folder = folder
        self.model("a.onnx")
        self.model("b.onnx", seed=5)

    def model(self, name, seed=0, text=LAYER, **options):
        return save(parse(text, w=noise(64, 64, seed=seed), v=noise(64, 64, seed=1)), self.folder / name, **options)

    def write(self, text, name="p.yaml"):
        (self.folder / name).write_text(textwrap.dedent(text))
        return self.folder / name

    def run(self, *options):
        """The JSON report, with the command's `result` beside it."""
        (self.folder / "r.json").unlink(missing_ok=True)
        result = command("run", "p.yaml", "--json", "r.json", *options)
        assert (self.folder / "r.json").exists(), result.stderr
        return json.loads((self.folder / "r.json").read_text()) | {"result": result}

    def outcomes(self, *options):
        """For each check its verdict, or `cached`."""
        return ["cached" if check["cached"] else check["verdict"] for check in self.run(*options)["checks"]]


@pytest.fixture
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return Project(tmp_path)
