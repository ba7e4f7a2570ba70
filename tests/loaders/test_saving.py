import itertools
import os

import onnx
import pytest

import onnxchain as oc
from support import noise, parse, save

GRAPH = "g (float[64] x) => (float[64] y) { t = Transpose(w) h = MatMul(x, t) y = MatMul(h, v) }"


def model(seed=0):
    return parse(GRAPH, w=noise(64, 64, seed=seed), v=noise(64, 64, seed=seed + 1))


def listing(folder):
    return sorted(path.name for path in folder.iterdir())


def weights(path):
    return [tensor.raw_data for tensor in onnx.load(path).graph.initializer]


def test_folders_are_created_and_the_home_folder_is_understood(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    oc.SaveOnnx(model(), "~/a b/c/m.onnx").run()
    assert onnx.load(tmp_path / "a b" / "c" / "m.onnx") == model()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("a = Add(x, b) b = Neg(a) y = Neg(b)", "cycle: the Add node that makes 'a'"),
        ("y = Add(x, ghost)", "'ghost' is read by the Add node that makes 'y', but no input"),
        ("z = Neg(x)", "'y' is an output, but no input"),
        ("y = Neg(x) y = Abs(x)", "'y' is defined twice"),
        ("x = Neg(y) y = Constant<value_float = 1.0>()", "'x' is defined twice"),
        ("y = If(x) <then_branch = a () => (float p) { p = Neg(y) }>", "cycle"),
    ],
)
def test_a_broken_graph_is_refused(tmp_path, body, message):
    with pytest.raises(oc.InputError, match=message):
        oc.save_onnx(parse(f"g (float x) => (float y) {{ {body} }}"), tmp_path / "m.onnx")
    assert listing(tmp_path) == []


def test_a_tensor_whose_bytes_do_not_fit_is_refused(tmp_path):
    broken = model()
    broken.graph.initializer[0].dims[0] = 65
    with pytest.raises(oc.InputError, match=r"'w' holds 16,384 bytes, but float32\[65, 64\] takes 16,640"):
        oc.save_onnx(broken, tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("options", "files"),
    [
        ({"external_data_path": ""}, ["m.onnx.data"]),
        ({"external_data_path": "w.bin"}, ["w.bin"]),
        ({"external_data_path": "w", "all_tensors_to_one_file": False}, ["w.0", "w.1"]),
        ({"external_data_path": "", "size_threshold": 1 << 20}, []),
    ],
)
def test_external_data_goes_where_it_is_told(tmp_path, options, files):
    oc.SaveOnnx(model(), tmp_path / "m.onnx", **options).run()
    assert listing(tmp_path) == ["m.onnx", *files]
    assert weights(tmp_path / "m.onnx") == [tensor.raw_data for tensor in model().graph.initializer]


def test_external_data_is_used_by_itself_past_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr("onnxchain.loaders.graph.writing.PROTOBUF_LIMIT", 20_000)
    oc.SaveOnnx(model(), tmp_path / "m.onnx").run()
    assert listing(tmp_path) == ["m.onnx", "m.onnx.data"]


def test_saving_over_the_source_again_and_again_gives_the_same_bytes(tmp_path):
    path = tmp_path / "m.onnx"
    oc.SaveOnnx(model(), path, external_data_path="").run()
    states = []
    for _ in range(2):
        oc.SaveOnnx(oc.FoldConstants(path), path).run()
        states.append({file.name: file.read_bytes() for file in tmp_path.iterdir()})
    assert states[0] == states[1]
    assert sorted(states[0]) == ["m.onnx", "m.onnx.data"]
    assert oc.compare(model(), path)


def test_data_that_another_model_needs_is_left_alone(tmp_path):
    other = save(model(5), tmp_path / "other.onnx", save_as_external_data=True, location="m.onnx.data")
    before = weights(other)
    oc.SaveOnnx(model(), tmp_path / "m.onnx", external_data_path="").run()
    with pytest.raises(oc.InputError, match=r"is needed by .*other\.onnx"):
        oc.SaveOnnx(model(), tmp_path / "third.onnx", external_data_path="m.onnx.data").run()
    assert weights(other) == before
    assert oc.compare(model(), tmp_path / "m.onnx")


@pytest.mark.parametrize("name", ["../w.bin", "m.onnx"])
def test_external_data_stays_in_a_file_of_its_own_in_the_folder(tmp_path, name):
    with pytest.raises(oc.InputError, match="another file in the folder"):
        oc.SaveOnnx(model(), tmp_path / "a" / "m.onnx", external_data_path=name).run()


def test_a_link_is_replaced_and_what_it_points_to_is_not_touched(tmp_path):
    blob = save(model(), tmp_path / "blob.onnx")
    (tmp_path / "m.onnx").symlink_to(blob)
    oc.SaveOnnx(model(3), tmp_path / "m.onnx").run()
    assert (onnx.load(blob), onnx.load(tmp_path / "m.onnx")) == (model(), model(3))


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(28, "No space left on device")])
def test_a_save_that_stops_at_any_rename_leaves_a_whole_model(tmp_path, monkeypatch, fault):
    path, rename = tmp_path / "m.onnx", os.replace
    old, new = ([tensor.raw_data for tensor in model(seed).graph.initializer] for seed in (0, 7))
    for stop in range(3):
        oc.SaveOnnx(model(), path, external_data_path="").run()
        assert listing(tmp_path) == ["m.onnx", "m.onnx.data"]
        calls = itertools.count()

        def failing(source, target, calls=calls, stop=stop):
            if next(calls) == stop:
                raise fault
            rename(source, target)

        with monkeypatch.context() as patch, pytest.raises((KeyboardInterrupt, oc.StepError)):  # noqa: PT012
            patch.setattr(os, "replace", failing)
            oc.SaveOnnx(model(7), path, external_data_path="").run()
        assert weights(path) == (new if stop else old)
