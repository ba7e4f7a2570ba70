"""Real kills, real Ctrl-C and a disk that really fills, in the middle of every kind of write."""

import contextlib
import itertools
import os
import resource
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxchain as oc
from support import noise, parse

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
class Save:
    folder: Path
    data: str | None

    def start(self):
        oc.SaveOnnx(MODEL, self.folder / "m.onnx", self.data).run()

    def write(self):
        oc.SaveOnnx(Swap(self.folder / "m.onnx"), self.folder / "m.onnx").run()

    def assert_whole(self):
        for tensor in onnx.load(self.folder / "m.onnx").graph.initializer:
            assert tensor.raw_data == WEIGHTS[tensor.name].tobytes()


@dataclass
class Golden:
    folder: Path

    def start(self):
        self.write()

    def write(self):
        inputs = oc.Inputs(seed=time.monotonic_ns(), count=1)
        oc.compare_golden(self.folder, MODEL, update=True, inputs=inputs, runner="reference")

    def assert_whole(self):
        assert oc.compare_golden(self.folder, MODEL, runner="reference")


WRITERS = {
    "one file": lambda folder: Save(folder, None),
    "external data": lambda folder: Save(folder, ""),
    "golden": Golden,
}


@pytest.fixture(params=WRITERS)
def writer(request, tmp_path):
    made = WRITERS[request.param](tmp_path / "folder")
    made.start()
    files = len(list(made.folder.iterdir()))
    yield made
    made.write()
    made.assert_whole()
    assert len(list(made.folder.iterdir())) == files, "the next run left litter"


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
        end = time.monotonic() + 2  # Python drops a Ctrl-C that arrives within a finalizer
        for _ in itertools.takewhile(lambda _: time.monotonic() < end, itertools.count()):
            writer.write()

    for delay in np.random.default_rng(0).uniform(0, 0.04, 30):
        with child(keep_writing) as (pid, _):
            time.sleep(delay)
            os.kill(pid, blow)
        writer.assert_whole()


@pytest.mark.parametrize("room", [0, 10_000, 60_000])
def test_a_full_disk_is_an_error_that_loses_nothing(writer, room):
    def write_with_little_room():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))
        writer.write()

    before = {file.name: file.read_bytes() for file in writer.folder.iterdir()}
    with child(write_with_little_room) as (_, ended):
        pass
    assert ended == [3]
    assert {file.name: file.read_bytes() for file in writer.folder.iterdir()} == before
