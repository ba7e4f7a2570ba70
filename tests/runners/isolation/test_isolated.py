import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from onnxchain import (
    BackendError,
    ConvertOpset,
    InputError,
    Isolated,
    OnnxrtBackend,
    OnnxrtRunner,
    SessionFromOnnx,
    compare,
    runner_types,
)
from onnxchain._system import INTERPRETERS
from support import DEMO, command, noise, parse, save

OTHER_VERSION = "1.20.1" if sys.version_info < (3, 14) else "1.24.1"
PLUGIN = """
import os, signal, subprocess, sys, time
from dataclasses import dataclass
from onnxchain import Backend, BaseRunner, TensorMetadata

class Faulty(BaseRunner):
    def __init__(self, fault, pids):
        super().__init__("faulty")
        self.fault, self.pids = fault, pids

    def activate_impl(self):
        helper = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(600)"], close_fds=False)
        with open(self.pids, "a") as file:
            print(os.getpid(), helper.pid, file=file)
        if self.fault == "hang at load":
            time.sleep(600)

    def get_input_metadata_impl(self):
        return TensorMetadata().add("x")

    def infer_impl(self, feed_dict):
        if self.fault == "hang":
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            time.sleep(600)
        if self.fault == "crash":
            os.write(2, b"out of luck\\n")
            os.kill(os.getpid(), 9)
        if self.fault == "raise":
            raise ValueError("no such luck")
        return {"y": feed_dict["x"]}

@dataclass(frozen=True)
class FaultyBackend(Backend):
    fault: str = ""
    pids: str = ""

    def runner(self, model, feeds):
        return Faulty(self.fault, self.pids)
"""


@pytest.fixture
def plugin(tmp_path, monkeypatch):
    """A runner type that is installed as a package's would be."""
    (tmp_path / "faulty_plugin.py").write_text(PLUGIN)
    info = tmp_path / "faulty_plugin-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: faulty_plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[onnxchain.runners]\nfaulty = faulty_plugin:FaultyBackend\n")
    monkeypatch.syspath_prepend(tmp_path)
    runner_types.backend_type("faulty")
    yield sys.modules["faulty_plugin"]
    del sys.modules["faulty_plugin"]


def eventually(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def is_running(pid):
    if os.name == "nt":
        import psutil  # Dask brings it

        return psutil.pid_exists(int(pid))
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout.strip()
    return bool(state) and not state.startswith("Z")


def assert_all_gone(pids):
    assert pids.read_text().split()
    assert eventually(lambda: not any(map(is_running, pids.read_text().split())))


def test_a_crash_and_a_hang_fail_their_checks_and_the_others_go_on(plugin, tmp_path):
    pids = tmp_path / "pids"
    (tmp_path / "p.yaml").write_text(f"""
        models: {{m: {DEMO}}}
        runners:
          crashing: {{type: faulty, fault: crash, pids: {pids}, isolate: true}}
          hanging: {{type: faulty, fault: hang, pids: {pids}, timeout: 3}}
          sound: {{type: onnxruntime, isolate: true}}
        checks:
          - {{reference: m@crashing, candidate: m}}
          - {{reference: m, candidate: [m@hanging, m@sound]}}
    """)
    result = command("run", tmp_path / "p.yaml", "--json", tmp_path / "r.json")
    crashed, hung, sound = json.loads((tmp_path / "r.json").read_text())["checks"]
    assert (result.exit_code, crashed["verdict"], hung["verdict"], sound["verdict"]) == (3, "error", "error", "pass")
    assert crashed["reason"].endswith(
        f"{'exit code 9' if os.name == 'nt' else 'signal SIGKILL'}. Its last output was: out of luck"
    )
    assert "timed out after 3 s" in hung["reason"]
    assert len(pids.read_text().splitlines()) == 2  # neither was tried again on other inputs
    assert_all_gone(pids)


@pytest.mark.parametrize(
    ("fault", "message"),
    [("crash", "SIGKILL"), ("hang", "timed out .* running"), ("hang at load", "loading"), ("raise", "no such luck")],
)
@pytest.mark.posix
def test_any_runner_object_can_be_isolated(plugin, tmp_path, monkeypatch, fault, message):
    scratch = tmp_path / "scratch"
    scratch.mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))
    runner = Isolated(plugin.Faulty(fault, tmp_path / "pids"), timeout=0.7 if "hang" in fault else None)
    with pytest.raises(BackendError, match=message), runner:
        runner.infer({"x": noise(2)})
    assert_all_gone(tmp_path / "pids")
    assert not list(scratch.iterdir())


@pytest.mark.posix
def test_the_timeout_holds_while_a_large_feed_is_sent_to_a_stopped_process(plugin, tmp_path):
    with Isolated(plugin.Faulty("", tmp_path / "pids"), timeout=0.7) as runner:
        os.kill(int((tmp_path / "pids").read_text().split()[0]), signal.SIGSTOP)
        for _ in range(2):
            with pytest.raises(BackendError, match="timed out"):
                runner.infer({"x": np.zeros(1 << 22)})
    assert_all_gone(tmp_path / "pids")


@pytest.mark.parametrize(
    "use",
    [
        "o.compare(model, model, candidate_runner=p.FaultyBackend('hang at load', 'pids', isolate=True))",
        pytest.param("o.Isolated(p.Faulty('hang at load', 'pids')).activate()", marks=pytest.mark.posix),
    ],
)
def test_a_hung_worker_ends_when_its_parent_is_killed(plugin, tmp_path, use):
    script = f"import onnxchain as o, faulty_plugin as p; model = {str(DEMO)!r}; {use}"
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, env={**os.environ, "TMPDIR": "."}) as parent:
        started = eventually(lambda: (tmp_path / "pids").exists() and (tmp_path / "pids").read_text())
        parent.kill()
    assert started
    assert_all_gone(tmp_path / "pids")
    assert os.name == "nt" or not list(tmp_path.glob("onnxchain-*"))


@pytest.mark.posix
def test_a_backend_that_no_module_exports_is_isolated_too(tmp_path):
    class Local(OnnxrtBackend):
        def runner(self, model, feeds):
            (tmp_path / "pid").write_text(str(os.getpid()))
            return super().runner(model, feeds)

    assert compare(DEMO, DEMO, candidate_runner=Local(isolate=True))
    assert (tmp_path / "pid").read_text() != str(os.getpid())
    with pytest.raises(InputError, match="exists only in this process"):
        compare(DEMO, DEMO, candidate_runner=Local(python=sys.executable))


def test_a_plugin_need_not_be_installed_in_the_other_environment(plugin, tmp_path):
    model = parse("g (float[2] x) => (float[2] y) { y = Identity(x) }")
    backend = plugin.FaultyBackend("", str(tmp_path / "pids"), python=sys.executable)
    assert compare(model, model, candidate_runner=backend)


def test_bad_settings_are_bad_input(tmp_path):
    with pytest.raises(InputError, match="timeout must be"):
        OnnxrtBackend(timeout=0)
    with pytest.raises(InputError, match="neither an interpreter"):
        compare(DEMO, DEMO, candidate_runner=OnnxrtBackend(python=tmp_path))


def environment(folder):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    return folder / INTERPRETERS[0]


def test_the_other_environment_never_borrows_our_packages(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(onnxruntime.__file__).parent.parent))
    with pytest.raises(BackendError, match="No module named 'numpy'"):
        compare(DEMO, DEMO, candidate_runner=OnnxrtBackend(python=environment(tmp_path / "empty")))


def test_two_real_versions_of_onnx_runtime_are_compared(tmp_path):
    python = environment(tmp_path / "old")
    packages = ["numpy", f"onnxruntime=={OTHER_VERSION}", "--only-binary=:all:", "--no-deps", "--no-compile"]
    pip = subprocess.run(
        [sys.executable, "-m", "pip", "--python", python, "install", "--retries=0", *packages], capture_output=True
    )
    if pip.returncode:
        pytest.skip(f"ONNX Runtime {OTHER_VERSION} cannot be installed: {pip.stderr.decode()[-200:]}")
    model = parse("g (float[N, 64] x) => (float[N, 64] y) { y = MatMul(x, w) }", w=noise(64, 64))
    save(model, tmp_path / "m.onnx")
    save(parse("g (float[N, 64] x) => (float[N, 64] y) { y = Neg(x) }"), tmp_path / "wrong.onnx")
    (tmp_path / "p.yaml").write_text("""
        runners: {old: {type: onnxruntime, python: old}}
        checks: [{reference: m.onnx, candidate: [m.onnx@old, wrong.onnx@old]}]
    """)
    command("run", tmp_path / "p.yaml", "--json", tmp_path / "r.json")
    same, wrong = json.loads((tmp_path / "r.json").read_text())["checks"]
    assert (same["verdict"], wrong["verdict"]) == ("pass", "mismatch")
    assert same["versions"] == {
        "reference": f"onnxruntime {onnxruntime.__version__}",
        "candidate": f"onnxruntime {OTHER_VERSION}",
    }
    new = parse(
        "g (float[N, 64] x) => (float[N, 64] y) { n = RMSNormalization(x, s) y = Swish(n) }", 24, 12, s=noise(64)
    )
    with pytest.raises(BackendError, match="IR version"):
        compare(new, new, candidate_runner=OnnxrtBackend(python=python))
    assert compare(new, ConvertOpset(new, 21), candidate_runner=OnnxrtBackend(python=python))
    level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    with Isolated(OnnxrtRunner(SessionFromOnnx(tmp_path / "wrong.onnx", None, level)), python=python) as runner:
        np.testing.assert_array_equal(runner.infer({"x": noise(1, 64)})["y"], -noise(1, 64))
