"""The test models of Polygraphy and onnx-graphsurgeon, which are kept outside the repository."""

import onnx
import pytest

import onnxchain as oc
from support import PEER_MODELS, needs_peer_models, ops

pytestmark = needs_peer_models
VALID = sorted(p for p in PEER_MODELS.rglob("*.onnx") if not p.name.startswith(("bad_graph_", "weightless.")))


@pytest.mark.parametrize("path", VALID, ids=lambda path: str(path.relative_to(PEER_MODELS)))
def test_a_model_is_loaded_and_saved_unchanged(path, tmp_path):
    folder = path.parent / "data" if path == PEER_MODELS / "polygraphy" / "ext_weights.onnx" else path.parent
    original = onnx.load(path, load_external_data=False)
    onnx.load_external_data_for_model(original, str(folder))
    if path.name == "custom_op_node.onnx":  # it does not import its op's domain, which is mended
        original.opset_import.add(domain="ai.onnx.contrib", version=1)
    assert oc.save_onnx(oc.OnnxFromPath(path, folder), tmp_path / "out.onnx") == original
    assert onnx.load(tmp_path / "out.onnx") == original


@pytest.mark.parametrize(("limit", "left"), [(None, []), (10 << 20, []), (0, ["Tile"]), ("auto", ["Tile"])])
def test_the_size_threshold_decides_on_the_bloater(limit, left):
    assert (
        ops(oc.fold_constants(PEER_MODELS / "polygraphy" / "constant_fold_bloater.onnx", size_threshold=limit)) == left
    )


@pytest.mark.parametrize(("bounds", "limit"), [(1000, 1000), ({"": 2000}, 2000), ({"": 9, "cast_out_6": 4000}, 4000)])
def test_the_limit_of_a_range_is_bounded(bounds, limit):
    graph = oc.gs_from_onnx(oc.SetUpperBound(PEER_MODELS / "polygraphy" / "unbounded_dds.onnx", bounds))
    assert [node.inputs[1].values for node in graph.nodes if node.op == "Min"] == [limit]
