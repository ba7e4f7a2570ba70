import shutil
import zipfile

import pytest

import onnxchain
from support import ROOT, python

FOLDERS = ("loaders", "runners", "comparators", "pipeline")


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    junk = shutil.ignore_patterns(".*", "build", "out", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, folder / "source", symlinks=True, ignore=junk)
    python("-m", "build", "--wheel", "--no-isolation", "--outdir", folder, source, check=True)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_module_and_only_one_package(wheel):
    wanted = {
        f"onnxchain/{path.relative_to(ROOT).as_posix()}" for name in FOLDERS for path in (ROOT / name).rglob("*.*")
    }
    wanted |= {f"onnxchain/{path.name}" for path in (ROOT / "onnxchain").glob("*.*")}
    held = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert held == {name for name in wanted if "__pycache__" not in name}


def test_the_installed_wheel_runs_a_pipeline_outside_the_checkout(wheel, tmp_path):
    python("-m", "pip", "install", "--no-deps", "--no-index", "--target", tmp_path, wheel, check=True)
    assert str(tmp_path) in python("-c", "import onnxchain.loaders as m; print(m.__file__)", cwd=tmp_path).stdout
    result = python("-m", "onnxchain", "run", ROOT / "configs" / "demo.yaml", "--set", f"out={tmp_path}", cwd=tmp_path)
    assert result.returncode == 0, result.stderr


def test_importing_and_help_load_nothing_heavy():
    result = python("-X", "importtime", "-m", "onnxchain", "--help")
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in result.stderr.splitlines()}
    assert "click" in imported
    assert imported.isdisjoint({"numpy", "onnx", "onnxruntime", "pydantic", "rich", "yaml"})


def test_every_public_name_is_importable_from_the_top():
    for folder in FOLDERS:
        package = __import__(f"onnxchain.{folder}", fromlist=["*"])
        assert package.__all__
        assert all(getattr(onnxchain, name) is getattr(package, name) for name in package.__all__)


def test_a_function_is_not_hidden_by_the_module_of_its_name():
    script = """
import onnxchain.comparators.locate.search, onnxchain.loaders.simplify
from onnxchain.comparators import locate
from onnxchain.loaders import simplify
assert callable(locate) and callable(simplify)
"""
    python("-c", script, check=True)
