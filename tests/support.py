"""What tests of all packages share."""

import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx import numpy_helper, parser

from onnxchain.loaders.graph import ort, protos
from onnxchain.pipeline.cli import cli

HOME_VARIABLE = "USERPROFILE" if sys.platform == "win32" else "HOME"
KILLED_STATUS = 9 if sys.platform == "win32" else -9
"""The exit status of a process after `os.kill(pid, 9)`."""
ROOT = Path(__file__).resolve().parent.parent
CASES = ROOT / "tests" / "cases"
PEER_MODELS = ROOT.parent / "shared" / "peer-models"
DEMO = ROOT / "configs" / "models" / "demo.onnx"
ML = "ai.onnx.ml"
MINILM = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"

needs_peer_models = pytest.mark.skipif(
    not PEER_MODELS.is_dir(),
    reason="the test models of Polygraphy and onnx-graphsurgeon are not in ../shared/peer-models",
)


def parse(graph, opset=18, ir=8, domains=(), **weights):
    """A model from a graph in ONNX's text syntax. Keyword arguments become initializers."""
    imports = ", ".join([f'"": {opset}', *(f'"{domain}": {3 if domain == ML else 1}' for domain in domains)])
    model = parser.parse_model(f"<ir_version: {ir}, opset_import: [{imports}]> {graph}")
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(value), name) for name, value in weights.items())
    return model


def twins(graph, right, wrong, **options):
    """Two models from one text, in which `@` stands for what differs."""
    return parse(graph.replace("@", right), **options), parse(graph.replace("@", wrong), **options)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)


def ops(model):
    """The op types of a model, those of subgraphs and functions too."""
    return [node.op_type for node in protos.all_nodes(model)]


def names(items):
    return [item.name for item in items]


def infer(model, **feed):
    """The outputs that ONNX Runtime gives with its optimizer off, by way of none of our loaders."""
    return ort.run(ort.plain_session(model.SerializeToString()), feed)


def first_output(model, **feed):
    return next(iter(infer(model, **feed).values()))


def relative_error(wanted, got):
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def with_weight(model, name, value):
    """A copy of a model in which one initializer has other values."""
    changed = protos.clone(model)
    tensor = next(each for each in changed.graph.initializer if each.name == name)
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(value, numpy_helper.to_array(tensor).dtype), name))
    return changed


def kernels(model):
    """The ops that ONNX Runtime really runs."""
    options = ort.quiet_options()
    options.graph_optimization_level = ort.runtime().GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(Path(folder, "optimized.onnx"))
        ort.runtime().InferenceSession(model.SerializeToString(), options)
        return ops(onnx.load(options.optimized_model_filepath))


def assert_same_outputs(original, changed, *feeds, rtol=1e-5, atol=1e-6):
    onnx.checker.check_model(changed)
    for feed in feeds or [{}]:
        wanted, got = infer(original, **feed), infer(changed, **feed)
        assert list(got) == list(wanted)
        for name, value in wanted.items():
            assert_same_value(got[name], value, rtol, atol)


def assert_same_value(got, wanted, rtol=1e-5, atol=1e-6):
    if isinstance(wanted, list):
        for one, other in zip(got, wanted, strict=True):
            assert_same_value(one, other, rtol, atol)
    elif wanted is None:
        assert got is None
    elif "float" in wanted.dtype.name:
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        np.testing.assert_allclose(got.astype(np.float64), wanted.astype(np.float64), rtol, atol)
    else:
        np.testing.assert_array_equal(got, wanted.astype(object) if wanted.dtype.kind == "U" else wanted, strict=True)


def save(model, path, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    onnx.save(protos.clone(model), path, **options)
    return path


def command(*arguments):
    """Run the command line in this process. The result has `exit_code`, `stdout` and `stderr`."""
    return CliRunner().invoke(cli, [str(argument) for argument in arguments], catch_exceptions=False)


def python(*arguments, **options):
    """Run a new interpreter."""
    return subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)


def load_script(path):
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = module  # dataclasses look their module up
    spec.loader.exec_module(module)
    return module
