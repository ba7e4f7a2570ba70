import json
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest

from onnxchain.pipeline.execution import cluster, cluster_tasks
from onnxchain.runners.cache_folder import cache_folder
from support import KILLED_STATUS, command, python

distributed = pytest.importorskip("distributed")

SUITE = """
    matrix: {model: [a.onnx, b.onnx], runner: [onnxruntime, reference]}
    models:
      folded: {from: "${model}", steps: [FoldConstants, EditGraph: {func: edit, script: s.py}]}
      broken: {from: "${model}", steps: [Rewrite: [{pattern: y = Sin(x), replacement: y = Cos(x), expect: 1}]]}
    checks:
      - {reference: a.onnx, candidate: ["folded@${runner}", broken]}
      - {golden: g, candidate: "folded@${runner}"}
"""
KILLS_ITS_WORKER_ONCE = """
    import os, pathlib
    def edit(graph):
        try:
            os.remove(pathlib.Path(__file__).with_name("armed"))
        except FileNotFoundError:
            return
        os.kill(os.getpid(), 9)
"""


def substance(report):
    """All but times, whether it came from the cache, and sizes, which are estimates."""
    if isinstance(report, dict):
        return {key: substance(value) for key, value in report.items() if key not in ("seconds", "cached", "result")}
    return list(map(substance, report)) if isinstance(report, list) else report


@contextmanager
def real_cluster(folder, workers):
    """A scheduler's address, its process and the workers', and what starts another. None has the client's folder."""
    started = []

    def start(*arguments):
        local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        words = [sys.executable, "-m", "dask", *arguments, *local, "--scheduler-file", "s.json"]
        started.append(subprocess.Popen(words, cwd=folder, stderr=subprocess.DEVNULL))

    try:
        start("scheduler", "--port", "0")
        for _ in range(workers):
            start("worker", "--no-nanny", "--nthreads", "1")
        deadline = time.monotonic() + 60
        while not (folder / "s.json").exists() and time.monotonic() < deadline:
            time.sleep(0.1)
        with distributed.Client(scheduler_file=str(folder / "s.json"), set_as_default=False) as client:
            client.wait_for_workers(workers, timeout=60)
            address = client.scheduler.address
        yield address, started[:], start
    finally:
        for process in started:
            process.kill()
            process.wait()


@pytest.fixture(scope="module")
def dask(tmp_path_factory):
    with real_cluster(tmp_path_factory.mktemp("dask"), 2) as parts:
        yield parts


def test_a_cluster_that_loses_a_worker_gives_the_serial_report(project, dask):
    address, (_, *workers), _ = dask
    project.write(SUITE)
    project.write(KILLS_ITS_WORKER_ONCE, "s.py")
    project.write("", "armed")
    spread = project.run("--scheduler", address, "--update-goldens")
    assert sorted(worker.poll() or 0 for worker in workers) == sorted([KILLED_STATUS, 0])
    assert {check["verdict"] for check in spread["checks"]} == {"pass", "mismatch", "error"}
    assert substance(spread) == substance(project.run("--no-cache", "--update-goldens"))
    assert not list(cache_folder().glob("runs/*"))


def test_saving_over_a_source_and_timing_work_without_the_cache_too(project, dask):
    project.write("""
        models: {old: a.onnx, new: {from: old, steps: [FoldConstants, QuantizeDynamic, SaveOnnx: a.onnx]}}
        checks: [{reference: old, candidate: new, max_slowdown: 1000}]
    """)
    assert project.outcomes("--scheduler", dask[0], "--no-cache") == ["pass"]
    assert not list(cache_folder().glob("*/*"))


def test_tensorrt_waits_for_a_worker_with_a_gpu(project, dask, monkeypatch):
    address, _, start = dask
    project.write("checks: [builds: [a.onnx@tensorrt, a.onnx]]")
    with monkeypatch.context() as patch:
        patch.setattr(cluster, "WAIT_SECONDS", 1.5)
        lacking, other = project.run("--scheduler", address)["checks"]
    assert ('--resources "GPU=1"' in lacking["reason"], other["verdict"]) == (True, "pass")
    start("worker", "--no-nanny", "--nthreads", "1", "--resources", "GPU=1")
    assert "GPU=1" not in str(project.run("--scheduler", address)["checks"][0]["reason"])


def test_a_task_that_raises_a_timeout_is_an_error_and_is_not_waited_for_again(project, dask, monkeypatch):
    def judge(*arguments):
        raise TimeoutError("the shared folder does not answer")

    monkeypatch.setattr(cluster_tasks, "run_check", judge)
    project.write("checks: [builds: a.onnx]")
    (check,) = project.run("--scheduler", dask[0])["checks"]
    assert (check["verdict"], "does not answer" in check["reason"]) == ("error", True)


def test_losing_the_scheduler_gives_a_report_of_errors(project, tmp_path_factory):
    project.write("""
        models: {m: {from: a.onnx, steps: [EditGraph: {func: edit, script: s.py}, SaveOnnx: b.onnx]}}
        checks: [builds: m]
    """)
    project.write("checks: [builds: b.onnx]", "later.yaml")  # it is handed out only after the loss
    with real_cluster(tmp_path_factory.mktemp("dask"), 1) as (address, (scheduler, _), _):
        project.write(f"import os\ndef edit(graph): os.kill({scheduler.pid}, 9)", "s.py")
        report = project.run("later.yaml", "--scheduler", address)
    assert [check["verdict"] for check in report["checks"]] == ["error", "error"]
    assert all("connection to the Dask scheduler was lost" in model["error"] for model in report["models"])
    assert report["result"].exit_code == 3


def test_jobs_gives_the_serial_report(project):
    project.write(SUITE)
    project.write(KILLS_ITS_WORKER_ONCE, "s.py")
    result = python("-m", "onnxchain", "run", "p.yaml", "--jobs", 2, "--json", "j.json", "--update-goldens")
    assert (result.returncode, "Traceback" in result.stderr) == (3, False), result.stderr
    serial = project.run("--no-cache", "--update-goldens")
    assert substance(json.loads((project.folder / "j.json").read_text())) == substance(serial)


def test_jobs_and_a_scheduler_exclude_each_other(project):
    result = command("run", project.write("models: {m: a.onnx}"), "--jobs", 2, "--scheduler", "tcp://127.0.0.1:1")
    assert (result.exit_code, "either" in result.stderr) == (2, True)
