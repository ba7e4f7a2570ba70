import os

import pytest

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
os.environ["NNCF_CI"] = "1"
pytest.register_assert_rewrite("support")


@pytest.fixture(autouse=True)
def private_cache(tmp_path_factory, monkeypatch):
    """No test sees the user's cache, or another test's."""
    monkeypatch.setenv("ONNXCHAIN_CACHE_DIR", str(tmp_path_factory.getbasetemp() / f"cache-{os.urandom(6).hex()}"))


@pytest.fixture(scope="session")
def minilm():
    """The path of the real MiniLM, which is fetched once."""
    from onnxchain import OnnxchainError
    from onnxchain.loaders import hub
    from support import MINILM

    try:
        return hub.fetch_model(MINILM, with_data=False)
    except OnnxchainError as error:
        pytest.skip(f"MiniLM cannot be fetched: {error}")


def pytest_collection_modifyitems(config, items):
    """Tests that need a runtime of their own run only when they are asked for, and then never skip for its lack."""
    absent = {"webgpu", "web", "oldest", "pretrained"} - {config.option.markexpr}
    items[:] = [item for item in items if absent.isdisjoint(marker.name for marker in item.iter_markers())]


def pytest_runtest_setup(item):
    for marker in ("posix", "symlinks") if os.name == "nt" else ():
        if item.get_closest_marker(marker):
            pytest.skip(f"marked {marker}")
