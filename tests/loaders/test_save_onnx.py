import itertools
import os

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import onnxchain as oc
from support import HOME_VARIABLE, noise, parse, save

GRAPH = "g (float[64] x) => (float[64] y) { t = Transpose(w) h = MatMul(x, t) y = MatMul(h, v) }"


def model(seed=0):
    return parse(GRAPH, w=noise(64, 64, seed=seed), v=noise(64, 64, seed=seed + 1))


def listing(folder):
    return sorted(path.name for path in folder.iterdir())


def weights(path):
    return [tensor.raw_data for tensor in onnx.load(path).graph.initializer]


def test_folders_are_created_and_the_home_folder_is_understood(tmp_path, monkeypatch):
    monkeypatch.setenv(HOME_VARIABLE, str(tmp_path))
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
    monkeypatch.setattr("onnxchain.loaders.graph.io.writer.PROTOBUF_LIMIT", 20_000)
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


def test_an_address_of_the_hub_is_not_taken_for_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(oc.InputError, match="cannot save to hf://"):
        oc.save_onnx(model(), "hf://owner/repo/m.onnx")
    assert listing(tmp_path) == []


def test_what_shape_inference_reads_stays_in_the_model_whatever_the_threshold(tmp_path):
    sized = parse(
        """g (float[1, 1, 2, 2] x, int64[4] i) => (float[1, 1, 4, 4] y) {
            scales = Constant<value = float[4] {0, 0, 0, 0}>()
            big = Resize(x, , scales)  steps = Range(zero, four, one)  hot = OneHot(i, four, values)
            row = Slice(steps, start, end)  y = Sum(big, hot, row, bias) }""",
        zero=np.float32(0),
        one=np.float32(1),
        four=np.float32(4),
        values=np.float32([0, 1]),
        start=np.int32([0]),
        end=np.int32([4]),
        bias=noise(4),
    )
    sized.graph.node[0].attribute[0].t.CopyFrom(numpy_helper.from_array(np.float32([1, 1, 2, 2])))
    oc.SaveOnnx(sized, tmp_path / "m.onnx", "", size_threshold=0).run()
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    assert (tmp_path / "m.onnx.data").read_bytes() == noise(4).tobytes()


def paths_to_tensors(descriptor, seen=()):
    """Every way from a message to a tensor that the installed onnx.proto has, through at most one subgraph."""
    if descriptor.name == "TensorProto":
        yield ()
    elif seen.count(descriptor.name) < 1 + (descriptor.name == "GraphProto"):
        for field in (field for field in descriptor.fields if field.message_type):
            yield from ((field.name, *rest) for rest in paths_to_tensors(field.message_type, (*seen, descriptor.name)))


@pytest.mark.parametrize("path", list(paths_to_tensors(onnx.ModelProto.DESCRIPTOR)), ids=".".join)
def test_external_data_is_carried_over_from_wherever_a_tensor_can_be(path, tmp_path):
    def tensor_at(message, make):
        for field in path:
            message = getattr(message, field)
            if hasattr(message, "add"):
                message = message.add() if make else message[0]
        return message

    source, data = helper.make_model(helper.make_graph([], "g", [], [])), noise(2048).tobytes()
    tensor = tensor_at(source, make=True)
    tensor.CopyFrom(onnx.TensorProto(data_type=tensor.FLOAT, dims=[2048], data_location=tensor.EXTERNAL))
    tensor.external_data.add(key="location", value="data")
    (tmp_path / "data").write_bytes(data)
    (tmp_path / "m.onnx").write_bytes(source.SerializeToString())
    for result in (
        oc.onnx_from_path(tmp_path / "m.onnx"),
        onnx.load_from_string(oc.bytes_from_onnx(tmp_path / "m.onnx")),
    ):
        assert tensor_at(result, make=False).raw_data == data


@pytest.mark.symlinks
def test_a_backup_under_any_name_keeps_its_weights_and_a_link_follows_the_model(tmp_path):
    path = tmp_path / "m.onnx"
    oc.SaveOnnx(model(), path, "").run()
    (tmp_path / "latest.onnx").symlink_to("m.onnx")
    oc.SaveOnnx(model(1), path, "").run()
    assert listing(tmp_path) == ["latest.onnx", "m.onnx", "m.onnx.data"]
    (tmp_path / "m.bak").write_bytes(path.read_bytes())
    before = weights(path)
    oc.SaveOnnx(oc.ConvertToFp16(path), path).run()
    assert weights(tmp_path / "m.bak") == before != weights(path)
