import os
import shutil

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import onnxchain as oc
from onnxchain.loaders.graph.io import read_model
from support import DEMO, noise, parse, save


def weighty():
    return parse("g (float[64] x) => (float[64] y) { t = Transpose(w) y = MatMul(x, t) }", w=noise(64, 64))


@pytest.fixture
def external(tmp_path):
    return save(weighty(), tmp_path / "model" / "m.onnx", save_as_external_data=True, location="w.bin")


def relocate(path, **entries):
    model = onnx.load(path, load_external_data=False)
    for entry in model.graph.initializer[0].external_data:
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(model.SerializeToString())


def test_large_tensors_stay_on_disk_wherever_they_are(tmp_path):
    model = parse("""g (bool c) => (float[4096] y) {
        y = If(c) <then_branch = a () => (float[4096] p) { p = Neg(inner) },
                   else_branch = b () => (float[4096] q) { q = Constant<value_float = 1.0>() }> }""")
    then_branch, else_branch = (attribute.g for attribute in model.graph.node[0].attribute)
    then_branch.initializer.append(helper.make_tensor("inner", TensorProto.FLOAT, [4096], noise(4096)))
    else_branch.node[0].attribute[0].CopyFrom(helper.make_attribute("value", numpy_helper.from_array(noise(4096))))
    model.graph.initializer.append(helper.make_tensor("doubles", TensorProto.DOUBLE, [4096], noise(4096)))
    model.graph.initializer.append(numpy_helper.from_array(noise(4096), "stated"))
    model.graph.initializer[-1].data_location, model.graph.initializer[-1].doc_string = TensorProto.DEFAULT, "kept"
    model.MergeFromString(b"\xc2\x3e\x03new")  # a field from the future
    path = save(model, tmp_path / "m.onnx")
    assert read_model(path).skeleton().ByteSize() < 1000
    assert oc.onnx_from_path(path) == model
    assert oc.bytes_from_onnx(path) == path.read_bytes()


def test_external_data_is_loaded_as_onnx_loads_it(external):
    assert oc.onnx_from_path(external) == onnx.load(external)


def test_external_data_may_be_elsewhere(external, tmp_path):
    wanted = onnx.load(external)
    shutil.move(external.with_name("w.bin"), tmp_path / "w.bin")
    with pytest.raises(oc.InputError, match=r"w\.bin, the external data of 'w', is missing"):
        oc.onnx_from_path(external)
    assert oc.onnx_from_path(external, external_data_dir=tmp_path) == wanted


def test_ignored_external_data_stays_marked_and_is_not_folded(external):
    external.with_name("w.bin").unlink()
    bare = oc.OnnxFromPath(external, ignore_external_data=True)
    assert bare() == oc.fold_constants(bare) == onnx.load(external, load_external_data=False)
    with pytest.raises(oc.InputError, match="which was not opened"):
        oc.session_from_onnx(bare)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"location": "../secret"}, "leads out of the model's folder"),
        pytest.param({"location": "link"}, "leads out of the model's folder", marks=pytest.mark.symlinks),
        ({"offset": "8"}, "is too short"),
        ({"length": "-1"}, "damaged reference"),
    ],
)
def test_bad_external_data_is_refused(external, tmp_path, entries, message):
    (tmp_path / "secret").write_bytes(bytes(1 << 16))
    if "link" in entries.values():
        external.with_name("link").symlink_to(tmp_path / "secret")
    relocate(external, **entries)
    with pytest.raises(oc.InputError, match=message):
        oc.onnx_from_path(external)


@pytest.mark.symlinks
def test_a_model_and_its_data_may_both_be_links_into_one_folder(external, tmp_path):
    snapshot = tmp_path / "snapshots" / "abc"
    snapshot.mkdir(parents=True)
    for name, blob in (("m.onnx", "111"), ("w.bin", "222")):
        (snapshot / name).symlink_to(external.with_name(name).rename(external.with_name(blob)))
    assert oc.compare(snapshot / "m.onnx", weighty())


def test_a_location_with_backslashes_is_read_on_every_system(external):
    wanted = onnx.load(external)
    external.with_name("data").mkdir()
    external.with_name("w.bin").rename(external.with_name("data") / "w.bin")
    relocate(external, location="data\\w.bin")
    assert oc.onnx_from_path(external) == wanted
    relocate(external, location="data\\..\\..\\model\\data\\w.bin")
    with pytest.raises(oc.InputError, match="leads out of the model's folder"):
        oc.onnx_from_path(external)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (DEMO.read_bytes()[:5000], "is cut off or damaged"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html></html>", "HTML"),
        (b"PK\x03\x04" + bytes(100), "PyTorch checkpoint"),
        (b"hello, world", "is not an ONNX model"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_no_model_is_named_for_what_it_is(tmp_path, content, message):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(oc.InputError, match=message):
        oc.onnx_from_path(tmp_path / "m.onnx")


@pytest.mark.posix
def test_a_source_that_changes_while_in_use_is_an_error_even_at_the_same_size_and_time(tmp_path):
    path = save(weighty(), tmp_path / "m.onnx")
    graph, before = read_model(path), path.stat()
    while path.stat().st_ctime_ns == before.st_ctime_ns:
        with path.open("r+b") as file:
            file.seek(5000)
            file.write(b"junk")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(oc.InputError, match="changed while its weights were in use"):
        graph.to_onnx()


def test_a_source_that_is_replaced_keeps_serving_its_old_weights(tmp_path):
    path = save(weighty(), tmp_path / "m.onnx")
    graph = read_model(path)
    oc.SaveOnnx(DEMO, path).run()
    assert graph.to_onnx() == weighty()
    assert oc.compare(weighty(), graph)


def test_the_reader_agrees_with_protobuf_on_damaged_files_or_refuses(tmp_path, monkeypatch):
    monkeypatch.setattr("onnxchain.loaders.graph.io.reader.LARGE_TENSOR_BYTES", 16)
    model = parse("g (float[4] x) => (float[4] y) { c = Constant<value = float[4] {1, 2, 3, 4}>() y = Add(x, c) }")
    model.graph.initializer.extend(numpy_helper.from_array(noise(6), name) for name in "ab")
    clean, rng, path, accepted = model.SerializeToString(), np.random.default_rng(0), tmp_path / "m.onnx", 0
    for _ in range(3000):
        data = bytearray(clean)
        for _ in range(rng.integers(1, 4)):
            at, other = rng.integers(len(data), size=2)
            data[at : at + rng.integers(3)] = [rng.bytes(1), b"", data[other : other + rng.integers(40)]][
                rng.integers(3)
            ]
        path.write_bytes(data)
        try:
            ours = oc.onnx_from_path(path, ignore_external_data=True)
        except oc.InputError:
            continue
        accepted += 1
        assert ours.SerializeToString() == onnx.ModelProto.FromString(bytes(data)).SerializeToString()
    assert accepted > 100


def test_a_hub_address_needs_a_repository():
    with pytest.raises(oc.InputError, match="not of the form hf://owner/repo/file"):
        oc.onnx_from_path("hf://owner")
