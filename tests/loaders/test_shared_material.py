"""The trap cases, and the test models of other tools."""

import json

import onnx
import pytest

import onnxchain as oc
from support import SHARED, load_script, needs_shared, ops

pytestmark = needs_shared
PEERS = SHARED / "peer-models"
CASES = sorted(path.parent for path in SHARED.glob("cases/*/case.json"))
VALID = sorted(p for p in PEERS.rglob("*.onnx") if not p.name.startswith(("bad_graph_", "weightless.")))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_trap(case, tmp_path):
    wanted, model = json.loads((case / "case.json").read_text()), case / "model.onnx"
    chains = {
        "fold": [oc.FoldConstants(model), oc.Simplify(model)],
        "fp16": [oc.ConvertToFp16(model)],
        "extract": [oc.ExtractSubgraph(model, wanted["args"].get("inputs"), wanted["args"].get("outputs"))],
        "mark_all": [oc.ModifyOutputs(model, oc.MARK_ALL)],
    }
    for chain in chains[wanted["step"]]:
        oc.SaveOnnx(chain, tmp_path / "result.onnx").run()
        assert load_script(SHARED / "cases" / "judge.py").judge(case, tmp_path / "result.onnx") is None


@pytest.mark.parametrize("path", VALID, ids=lambda path: str(path.relative_to(PEERS)))
def test_a_model_is_loaded_and_saved_unchanged(path, tmp_path):
    folder = path.parent / "data" if path == PEERS / "polygraphy" / "ext_weights.onnx" else path.parent
    original = onnx.load(path, load_external_data=False)
    onnx.load_external_data_for_model(original, str(folder))
    assert oc.save_onnx(oc.OnnxFromPath(path, folder), tmp_path / "out.onnx") == original
    assert onnx.load(tmp_path / "out.onnx") == original


@pytest.mark.parametrize(("limit", "left"), [(None, []), (10 << 20, []), (0, ["Tile"]), ("auto", ["Tile"])])
def test_the_size_threshold_decides_on_the_bloater(limit, left):
    assert ops(oc.fold_constants(PEERS / "polygraphy" / "constant_fold_bloater.onnx", size_threshold=limit)) == left


@pytest.mark.parametrize(("bounds", "limit"), [(1000, 1000), ({"": 2000}, 2000), ({"": 9, "cast_out_6": 4000}, 4000)])
def test_the_limit_of_a_range_is_bounded(bounds, limit):
    graph = oc.gs_from_onnx(oc.SetUpperBound(PEERS / "polygraphy" / "unbounded_dds.onnx", bounds))
    assert [node.inputs[1].values for node in graph.nodes if node.op == "Min"] == [limit]
