import json
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

import onnxchain
from onnxchain.pipeline.cache import cache, code, eviction, store
from onnxchain.runners.cache_folder import cache_folder
from support import KILLED_STATUS, command, noise, python

CONFIG = """
    vars: {doc: first, passes: 2, level: all, seed: 0, tolerance: fp32}
    models:
      changed:
        from: a.onnx
        steps:
          - FoldConstants: {num_passes: "${passes}"}
          - SetMetadata: {doc_string: "${doc}"}
          - SaveOnnx: out/m.onnx
    runners: {tuned: {type: onnxruntime, optimization_level: "${level}"}}
    inputs: {seed: "${seed}"}
    checks: [{reference: a.onnx, candidate: changed@tuned, tolerance: "${tolerance}"}]
"""
PAIR = "checks: [{reference: a.onnx, candidate: copy/a.onnx, locate: false}]"


def cached_steps(report):
    return [step["cached"] for step in report["models"][0]["steps"]]


def stored(pattern="*/*"):
    return sorted(cache_folder().glob(pattern))


def tamper(path, offset=-9000):
    """Change some bytes, and neither the size nor the modification time."""
    before = os.stat(path)
    with open(path, "r+b") as file:
        file.seek(max(offset, -before.st_size), os.SEEK_END)
        file.write(b"\x42" * 8)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def recordings(monkeypatch):
    """The references that were run."""
    seen, record = [], cache.record
    monkeypatch.setattr(cache, "record", lambda side, *rest: seen.append(side.name) or record(side, *rest))
    return seen


def test_a_second_run_gives_the_same_report_from_the_cache_and_saves_again(project):
    project.write(CONFIG)
    assert "1 of 1 checks would run" in command("run", "p.yaml", "--plan").stdout
    assert not cache_folder().exists()
    first, saved = project.run(), onnx.load("out/m.onnx")
    shutil.rmtree("out")
    plan = command("run", "p.yaml", "--plan").stdout
    assert "FoldConstants (cached) → SetMetadata (cached) → SaveOnnx\n" in plan
    assert "0 of 1 checks would run" in plan
    second = project.run()
    assert (cached_steps(first), cached_steps(second)) == ([False] * 3, [True, True, False])
    assert second["checks"] == [first["checks"][0] | {"cached": True}]
    assert second["models"][0]["steps"][0]["before"] == first["models"][0]["steps"][0]["before"]
    assert onnx.load("out/m.onnx") == saved
    assert (project.outcomes("--no-cache"), onnx.load("out/m.onnx")) == (["pass"], saved)


def test_a_change_reruns_what_follows_it_and_nothing_else(project, recordings):
    project.write(CONFIG)
    project.run()
    for change, steps, is_check_cached, references in [
        ("doc=second", [True, False], False, 1),
        ("passes=3", [False, True], True, 1),  # it gives the same model
        ("level=none", [True, True], False, 1),
        ("tolerance=fp16", [True, True], False, 1),
        ("seed=1", [True, True], False, 2),
    ]:
        report = project.run("--set", change)
        found = cached_steps(report)[:2], report["checks"][0]["cached"], len(recordings)
        assert found == (steps, is_check_cached, references), change


@pytest.mark.parametrize("name", ["a.onnx", "copy/a.onnx", "a.bin", "copy/a.bin"])
def test_a_file_that_keeps_its_size_and_time_cannot_pass_again(project, name):
    for path in ("copy/a.onnx", "a.onnx"):
        project.model(path, save_as_external_data=name.endswith(".bin"), location="a.bin")
    project.write(PAIR)
    assert [project.outcomes(), project.outcomes()] == [["pass"], ["cached"]]
    tamper(name)
    assert [project.outcomes(), project.outcomes()] == [["mismatch"], ["mismatch"]]


def test_feeds_and_goldens_count_by_content(project):
    np.savez("f1.npz", x=noise(2, 64))
    project.write("""
        models: {m: {from: a.onnx, steps: [FoldConstants, Verify: {inputs: {files: f*.npz}}]}}
        checks: [{reference: a.onnx, candidate: m, inputs: {files: f*.npz}}, {golden: g, candidate: m}]
    """)
    project.run("--update-goldens")
    assert [project.outcomes(), project.outcomes()] == [["cached", "pass"], ["cached", "cached"]]
    for name in ("f1.npz", "f2.npz"):
        np.savez(name, x=noise(2, 64, seed=3))
        report = project.run()
        assert (cached_steps(report), report["checks"][0]["cached"]) == ([True, False], False)
    project.write("checks: [{golden: g, candidate: b.onnx}]", "q.yaml")
    assert command("run", "q.yaml", "--update-goldens").exit_code == 0
    assert project.outcomes() == ["cached", "mismatch"]


@pytest.mark.parametrize("change", ["backend", "source", "processor", "setting"])
def test_other_code_or_another_machine_shares_no_result(project, monkeypatch, change):
    own, files = project.write("one", "own.py"), code._package_files
    monkeypatch.setattr(code, "_package_files", lambda name: [*files(name), own])
    project.write(CONFIG)
    project.run()
    assert project.outcomes() == ["cached"]
    if change == "backend":
        (project.folder / "site" / "onnxruntime-99.0.dist-info").mkdir(parents=True)
        monkeypatch.syspath_prepend(project.folder / "site")
    elif change == "source":
        own.write_text("two")
    elif change == "processor":
        monkeypatch.setattr(code, "_processor", lambda: ["another"])
    else:
        monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    report = project.run()
    assert (cached_steps(report), report["checks"][0]["cached"]) == ([False] * 3, False)


def test_a_script_always_runs_and_what_follows_goes_by_its_result(project):
    project.write(
        """
        def edit(graph):
            graph.get_nodes()[-1].op_type = open("op.txt").read()
        """,
        "s.py",
    )
    project.write("""
        models: {m: {from: a.onnx, steps: [EditGraph: {func: edit, script: s.py}, FoldConstants]}}
        checks: [{reference: a.onnx, candidate: m, locate: false}]
    """)
    found = []
    for op in ("Relu", "Relu", "Abs"):
        project.write(op, "op.txt")
        report = project.run()
        found.append((cached_steps(report), report["verdict"]))
    assert found == [([False, False], "pass"), ([False, True], "pass"), ([False, False], "mismatch")]


@pytest.mark.parametrize(
    ("runner", "more", "reason"),
    [
        ("onnxruntime", ", max_slowdown: 99", "it measures time"),
        (f"{{python: {sys.executable}}}", "", "another environment"),
        ("{custom_op_libraries: b.onnx}", "", "loads libraries"),
        ("{providers: cuda}", "", "on a device"),
        ("tensorrt", "", "on a device"),
    ],
)
def test_what_no_key_captures_is_never_cached(project, runner, more, reason):
    runner = runner.replace("{", "{type: onnxruntime, ")
    project.write(f"runners: {{r: {runner}}}\nchecks: [{{reference: a.onnx, candidate: a.onnx@r{more}}}]")
    assert reason in command("run", "p.yaml", "--plan").stdout


def test_a_pass_that_unseeded_noise_may_have_given_is_not_kept(project):
    text = "g (float[n, 64] x) => (float[n, 64] y) { %s y = Add(x, z) }"
    project.model("a.onnx", text=text % "z = Sub(x, x)")
    project.model("copy/a.onnx", text=text % "z = RandomUniformLike<high=1e-9>(x)")
    project.write("checks: [{reference: a.onnx, candidate: [copy/a.onnx, copy/a.onnx@reference]}]")
    assert [project.outcomes(), project.outcomes()] == [["pass", "pass"], ["cached", "pass"]]


def test_unchanged_weights_are_not_copied_and_the_source_may_move(project):
    project.write(CONFIG)
    project.run()
    blobs = b"".join(path.read_bytes() for path in stored("blobs/*"))
    assert (blobs.count(noise(64, 64).tobytes()), blobs.count(noise(64, 64, seed=1).T.tobytes())) == (0, 1)
    saved = onnx.load("out/m.onnx")
    os.rename("a.onnx", "moved.onnx")
    project.model("a.onnx", seed=9)
    project.write(CONFIG.replace("a.onnx", "moved.onnx"))
    assert (cached_steps(project.run()), onnx.load("out/m.onnx")) == ([True, True, False], saved)


@pytest.mark.parametrize("damage", [lambda p: tamper(p, -40), lambda p: p.write_bytes(b""), os.remove])
@pytest.mark.parametrize("part", ["blobs", "entries"])
def test_a_damaged_entry_is_rebuilt(project, part, damage):
    project.write(CONFIG)
    first, saved = project.run(), onnx.load("out/m.onnx")
    for path in stored(f"{part}/*"):
        damage(path)
    second = project.run("--set", "tolerance=fp16")
    assert (cached_steps(second), onnx.load("out/m.onnx")) == ([False] * 3, saved)
    assert second["checks"][0]["outputs"]["y"]["histogram"] == first["checks"][0]["outputs"]["y"]["histogram"]
    assert cached_steps(project.run()) == [True, True, False]


KILLED = """
import os, sys
from onnxchain.pipeline.cache.store import Store, running
from onnxchain.runners.cache_folder import cache_folder
left, replace = [int(sys.argv[1])], os.replace
def dying(*paths):
    left[0] -= 1
    os.kill(os.getpid(), 9) if left[0] < 0 else replace(*paths)
os.replace = dying
with running(cache_folder()) as scratch, Store(cache_folder(), scratch).draft() as draft:
    draft.commit("0" * 64, [draft.add([b"one"]), draft.add([b"two"])])
"""


def test_a_write_that_is_killed_leaves_nothing_after_the_next_run(project):
    project.write(CONFIG)
    project.run()
    before = stored("**/*")
    for renames in range(3):
        assert python("-c", KILLED, renames).returncode == KILLED_STATUS
        assert stored("**/*") != before
        assert (project.outcomes(), stored("**/*")) == (["cached"], before)


def test_two_runs_share_a_cache_even_one_too_small_for_either(project, monkeypatch):
    monkeypatch.setenv("ONNXCHAIN_CACHE_SIZE", "1kB")
    project.write(
        CONFIG.replace("vars: {doc: first,", "matrix: {doc: [a, b, c, d]}\n    vars: {").replace("/m.", "/${doc}.")
    )
    arguments = [sys.executable, "-m", "onnxchain", "run", "p.yaml"]
    runs = [subprocess.Popen(arguments, stdout=subprocess.DEVNULL) for _ in range(2)]
    assert [run.wait() for run in runs] == [0, 0]
    assert (eviction.usage(cache_folder()).bytes <= 1000, stored("runs/*")) == (True, [])


def test_the_limit_evicts_what_was_used_longest_ago_but_nothing_in_use(project):
    root = cache_folder()
    with store.running(root) as scratch:
        for number in range(3):
            with store.Store(root, scratch).draft() as draft:
                draft.commit(str(number) * 64, draft.add([bytes([number]) * 10_000]))
        eviction.prune(root, 0)
        assert len(stored("blobs/*")) == 3
    for number, time in enumerate((30, 10, 20)):
        os.utime(root / "entries" / (str(number) * 64), (time, time))
    (root / "blobs" / "notes.txt").write_text("mine")
    assert "Freed 10." in command("cache", "prune", "--max-size", "25kB").stdout
    assert [path.name[0] for path in stored("entries/*")] == ["0", "2"]
    command("cache", "clear", "--json", "c.json")
    assert json.loads((project.folder / "c.json").read_text())["bytes"] == 0
    assert [path.name for path in stored()] == ["notes.txt"]
    assert "must be a size" in command("cache", "prune", "--max-size", "much").stderr


def test_a_cache_that_cannot_be_written_only_warns(project, monkeypatch):
    monkeypatch.setenv("ONNXCHAIN_CACHE_DIR", "a.onnx/cache")
    project.write(CONFIG)
    report = project.run()
    assert (report["verdict"], "warning: cannot use" in report["result"].stderr) == ("pass", True)


@pytest.mark.parametrize("arguments", [("apply", "a.onnx", "o.onnx"), ("compare", "a.onnx", "a.onnx")])
def test_the_other_commands_import_nothing_of_it(project, arguments):
    result = python("-X", "importtime", "-m", "onnxchain", *arguments)
    assert result.returncode == 0
    assert not any(
        name in result.stderr for name in ("pipeline.cache.", "execution.cluster", "jinja2", "locate.search")
    )


def test_a_source_that_an_earlier_config_saves_over_is_read_anew(project):
    project.model("copy/a.onnx")
    project.write(PAIR)
    project.write(PAIR, "again.yaml")
    project.write("models: {m: {from: b.onnx, steps: [SaveOnnx: copy/a.onnx]}}", "save.yaml")
    assert project.outcomes("save.yaml", "again.yaml") == ["pass", "mismatch"]


def test_every_step_that_only_computes_is_cached_with_all_it_made(project):
    steps = "Simplify, InferShapes, ConvertOpset: 19, QuantizeDynamic, Verify, ModifyOutputs: all, CheckModel"
    project.write(f"models: {{m: {{from: a.onnx, steps: [{steps}, SaveOnnx: o.onnx]}}}}")
    assert project.run("--no-cache")["verdict"] == "pass"
    saved = onnx.load("o.onnx")
    project.run()
    assert (cached_steps(project.run()), onnx.load("o.onnx")) == ([True] * 7 + [False], saved)


def test_pruning_removes_what_a_killed_build_left_of_an_engine():
    (cache_folder() / "engines").mkdir(parents=True)
    (cache_folder() / "engines" / ".onnxchain-0badc0de-0123").write_bytes(b"half an engine")
    assert command("cache", "prune").exit_code == 0
    assert stored("engines/*") == stored("engines/.*") == []


def test_a_step_that_uses_a_framework_is_keyed_on_every_installed_package(project, monkeypatch):
    def keys():
        return [code.CodeDigests().of(step) for step in (onnxchain.OnnxFromKeras, onnxchain.FoldConstants)]

    before = keys()
    (project.folder / "site" / "keras-99.0.dist-info").mkdir(parents=True)
    monkeypatch.syspath_prepend(project.folder / "site")
    assert [old == new for old, new in zip(before, keys(), strict=True)] == [False, True]
