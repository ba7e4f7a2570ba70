"""Real kills, real Ctrl-C and a disk that really fills, in the middle of every kind of write."""

import contextlib
import itertools
import os
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxchain as oc
from onnxchain.pipeline.cache.store import Store, read_entry
from onnxchain.runners.cache_folder import cache_folder
from support import noise, parse, save

resource = pytest.importorskip("resource", reason="these tests need fork, signals and resource limits")
# A forked child saves a second's start-up for each of a few hundred deaths. It uses none of the parent's threads.
pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
WEIGHTS = {"v": noise(256, 256), "w": noise(256, 256, seed=1)}
MODEL = parse("g (float[64, 256] x) => (float[64, 256] y) { h = MatMul(x, v) y = MatMul(h, w) }", **WEIGHTS)


@dataclass(frozen=True)
class Swap(oc.Transform):
    """Gives the other version of the model, whose data file has the weights in the other order."""

    def transform(self, graph):
        skeleton = graph.skeleton()
        skeleton.graph.initializer.reverse()
        graph.adopt(skeleton)


@dataclass
class Writer:
    folder: Path

    def start(self):
        self.write()

    def litter(self):
        """The same after every run that was not disturbed."""
        return len(list(self.folder.iterdir()))


@dataclass
class Save(Writer):
    data: str | None

    def start(self):
        oc.SaveOnnx(MODEL, self.folder / "m.onnx", self.data).run()

    def write(self):
        oc.SaveOnnx(Swap(self.folder / "m.onnx"), self.folder / "m.onnx").run()

    def assert_whole(self):
        for tensor in onnx.load(self.folder / "m.onnx").graph.initializer:
            assert tensor.raw_data == WEIGHTS[tensor.name].tobytes()


class Golden(Writer):
    def write(self):
        inputs = oc.Inputs(seed=time.monotonic_ns(), count=1)
        oc.compare_golden(self.folder, MODEL, update=True, inputs=inputs, runner="reference")

    def assert_whole(self):
        assert oc.compare_golden(self.folder, MODEL, runner="reference")


class Cache(Writer):
    """Each write is for a new model, so that it stores two steps, a reference's outputs and a verdict."""

    def start(self):
        text = "g (float[512, 64] x) => (float[512, 32] y) { t = Transpose(v) y = MatMul(x, t) }"
        save(parse(text, v=noise(32, 64)), self.folder / "m.onnx")
        (self.folder / "p.yaml").write_text("""
            vars: {doc: first}
            models:
              tagged: {from: m.onnx, steps: [{SetMetadata: {doc_string: "${doc}"}}]}
              folded: {from: tagged, steps: [FoldConstants]}
            checks: [{reference: tagged@reference, candidate: folded@reference, inputs: {count: 1}}]
        """)
        self.run("first")

    def run(self, doc):
        report = oc.Pipeline.from_yaml(self.folder / "p.yaml", doc=doc).run()
        if not report:
            raise oc.StepError(report.verdict)
        return report.checks[0].cached

    def write(self):
        self.run(str(time.monotonic_ns()))

    def needed_blobs(self):
        return {blob for path in cache_folder().glob("entries/*") for blob in read_entry(path)["blobs"]}

    def assert_whole(self):
        for blob in self.needed_blobs():
            Store(cache_folder()).read_blob(blob)
        assert self.run("first")

    def litter(self):
        blobs = {path.name for path in cache_folder().glob("blobs/*")}
        return blobs - self.needed_blobs(), list(cache_folder().glob("runs/*"))


WRITERS = {
    "one file": lambda folder: Save(folder, None),
    "external data": lambda folder: Save(folder, ""),
    "golden": Golden,
    "cache": Cache,
}


@pytest.fixture(params=WRITERS)
def writer(request, tmp_path):
    made = WRITERS[request.param](tmp_path / "folder")
    made.start()
    before = made.litter()
    yield made
    made.write()
    made.assert_whole()
    assert made.litter() == before, "the next run left litter"


@contextlib.contextmanager
def child(work):
    """A process that ends with the exit code of its error. The block gets its id, and a list for that code."""
    ready, tell = os.pipe()
    pid, code = os.fork(), 0
    if pid == 0:
        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            signal.alarm(60)
            os.write(tell, b".")
            work()
        except BaseException as error:
            code = getattr(error, "exit_code", 1)
        finally:
            os._exit(code)
    ended = []
    os.read(ready, 1)
    try:
        yield pid, ended
    finally:
        ended.append(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        os.close(ready)
        os.close(tell)


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGINT], ids=["kill", "ctrl-c"])
def test_a_death_at_any_moment_leaves_a_whole_version(writer, blow):
    def keep_writing():
        end = time.monotonic() + 0.5  # Python drops a Ctrl-C that arrives within a finalizer
        for _ in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count()):
            writer.write()

    started = time.monotonic()
    writer.write()
    for delay in np.random.default_rng(0).uniform(0, 0.02 + 2 * (time.monotonic() - started), 30):
        with child(keep_writing) as (pid, _):
            time.sleep(delay)
            os.kill(pid, blow)
        writer.assert_whole()


@pytest.mark.parametrize("writer", ["cache"], indirect=True)
def test_a_ctrl_c_between_blobs_and_their_entry_leaves_no_litter(writer, monkeypatch):
    replace = os.replace

    def interrupted(source, target):
        replace(source, target)
        if Path(target).parent.name == "blobs":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", interrupted)
        with pytest.raises(KeyboardInterrupt):
            writer.write()
    assert writer.litter() == (set(), [])


@pytest.mark.parametrize("room", [0, 10_000, 60_000])
def test_a_full_disk_loses_nothing(writer, room):
    def write_with_little_room():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        writer.write()

    before = {file.name: file.read_bytes() for file in writer.folder.iterdir()}
    with child(write_with_little_room) as (_, ended):
        pass
    # The cache only spares work, so a run goes on without it, given room for its steps' new weights.
    assert ended == [0 if isinstance(writer, Cache) and room else 3]
    writer.assert_whole()
    assert {file.name: file.read_bytes() for file in writer.folder.iterdir()} == before
