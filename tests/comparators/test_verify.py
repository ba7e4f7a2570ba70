from dataclasses import dataclass

import pytest

import onnxchain as oc
from onnxchain.loaders.graph.ir import edits
from support import DEMO, command, parse, save

MODEL = "g (float[n, 4] x) => (float[n, 4] y) { y = Softmax<axis = 1>(x) }"


@dataclass(frozen=True)
class Break(oc.Transform):
    copy: bool | None = None

    def transform(self, graph):
        edits.set_attribute(next(graph.nodes()), "axis", 0)


def test_a_right_model_is_handed_on_and_its_source_is_read_once(tmp_path):
    reads = []
    chain = oc.FoldConstants(lambda: reads.append(1) or DEMO).then(oc.Verify).then(oc.SaveOnnx, tmp_path / "m.onnx")
    assert (len(chain().graph.node), reads) == (12, [1])


def test_a_wrong_model_is_not_saved(tmp_path):
    with pytest.raises(oc.MismatchError, match="Verify: the model differs from its reference: output 'y'") as caught:
        Break(parse(MODEL)).then(oc.Verify).then(oc.SaveOnnx, tmp_path / "m.onnx").run()
    assert caught.value.result.outputs["y"].rel_l2 > 0.1
    assert not list(tmp_path.iterdir())


def test_the_reference_is_the_source_as_it_was_before_the_chain_changed_it(tmp_path):
    path = save(parse(MODEL), tmp_path / "m.onnx")
    for chain in (Break(parse(MODEL), copy=False), oc.SaveOnnx(Break(path), path)):
        with pytest.raises(oc.MismatchError):
            oc.verify(chain)


def test_a_model_is_not_verified_against_itself():
    with pytest.raises(oc.InputError, match="Give a reference"):
        oc.verify(oc.OnnxFromPath(DEMO))
    assert oc.verify(oc.fold_constants(DEMO), reference=DEMO).graph.name == "demo"


def test_an_inconclusive_check_lets_nothing_through():
    with pytest.raises(oc.InconclusiveError):
        oc.verify(oc.FoldConstants(parse("g (float[2] x) => (float[2] y) { y = Sub(x, x) }")))


def test_apply_verifies_before_it_saves(tmp_path):
    result = command("apply", DEMO, tmp_path / "m.onnx", "ConvertToFp16", "--verify", "--tolerance", "fp32")
    assert (result.exit_code, list(tmp_path.iterdir())) == (1, [])
    result = command("apply", DEMO, tmp_path / "m.onnx", "ConvertToFp16", "--verify")
    assert (result.exit_code, "Verify passed on 6 feeds" in result.stdout) == (0, True)


def test_surgery_of_ones_own_is_not_verified_against_itself():
    edited = oc.gs_from_onnx(DEMO)
    edited.nodes[-1].op = "Sub"
    with pytest.raises(oc.InputError, match="Give a reference"):
        oc.verify(oc.OnnxFromGs(edited))


def test_the_warnings_of_single_outputs_are_passed_on(caplog):
    model = parse("g (float[2] x) => (float[2] y, float[2] z) { y = Neg(x) z = Sub(x, x) }")
    with caplog.at_level("WARNING"):
        oc.verify(oc.FoldConstants(model))
    assert "Verify: output 'z': the reference does not respond" in caplog.text
