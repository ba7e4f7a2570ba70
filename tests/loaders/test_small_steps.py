import numpy as np
import onnx
import onnx_graphsurgeon as gs
import pytest
from onnx import helper

import onnxchain as oc
from support import DEMO, assert_same_outputs, command, infer, names, noise, ops, parse, save

BRANCHY = parse(
    """g (float[2] x, bool c) => (float[2] y) { h = Mul(x, w)
    y = If(c) <then_branch = a () => (float[2] p) { p = Neg(h) },
               else_branch = b () => (float[2] q) { q = Abs(w) }> }""",
    w=noise(2),
)


def test_bytes_go_there_and_back(tmp_path):
    oc.OnnxFromPath(DEMO).then(oc.BytesFromOnnx).then(oc.SaveBytes, tmp_path / "a" / "m.bin").run()
    assert oc.onnx_from_bytes(oc.BytesFromPath(tmp_path / "a" / "m.bin")) == onnx.load(DEMO)
    with pytest.raises(oc.InputError, match="Put BytesFromOnnx before"):
        oc.save_bytes(oc.OnnxFromPath(DEMO), tmp_path / "m.bin")


def test_a_script_is_a_source_or_a_step(tmp_path):
    (tmp_path / "beside.py").write_text(f"PATH = {str(DEMO)!r}")
    script = tmp_path / "mine.py"
    script.write_text("import beside\ndef source(): return beside.PATH\ndef stamp(model): model.doc_string = 'mine'")
    chain = oc.InvokeFromScript(script, "source").then(oc.FoldConstants).then(oc.InvokeFromScript, script, "stamp")
    assert (chain().doc_string, len(chain().graph.node)) == ("mine", 12)
    with pytest.raises(oc.InputError, match="Did you mean 'stamp'"):
        oc.invoke_from_script(script, "stmp")


def test_the_way_back_from_graphsurgeon_restores_what_it_drops():
    model = parse("g (float[2] x, float[2] w) => (float[2] y) { [add] y = Add(x, w) }", w=noise(2))
    helper.set_model_props(model, {"key": "value"})
    model.doc_string = model.graph.node[0].doc_string = model.graph.input[0].doc_string = "kept"
    graph = oc.gs_from_onnx(model)
    result = gs.Variable("z", np.float32, [2])
    graph.nodes.insert(0, gs.Node("Neg", inputs=graph.outputs, outputs=[result]))
    graph.outputs = [result]
    back = oc.onnx_from_gs(graph)
    onnx.checker.check_model(back)
    assert (back.metadata_props, back.doc_string, back.ir_version) == (model.metadata_props, "kept", 8)
    assert (back.graph.input, back.graph.node[0]) == (model.graph.input, model.graph.node[0])


def test_renaming_reaches_subgraphs_and_can_swap():
    renamed = oc.rename_tensors(BRANCHY, {"h": "w", "w": "h", "p": "inner"})
    assert names(renamed.graph.initializer) == ["h"]
    assert_same_outputs(BRANCHY, renamed, *({"x": noise(2, seed=1), "c": np.array(c)} for c in (True, False)))


@pytest.mark.parametrize(
    ("new", "message"), [({"h": "p"}, "taken"), ({"h": "a", "w": "a"}, "taken"), ({"hh": "a"}, "'h'")]
)
def test_a_bad_renaming_is_an_error(new, message):
    with pytest.raises(oc.InputError, match=message):
        oc.rename_tensors(BRANCHY, new)


def test_metadata_is_added_changed_and_removed():
    chain = oc.SetMetadata(DEMO, {"a": "1", "b": "2"}, doc_string="text").then(oc.SetMetadata, {"a": None, "c": "3"})
    assert ({entry.key: entry.value for entry in chain().metadata_props}, chain().doc_string) == (
        {"b": "2", "c": "3"},
        "text",
    )


def test_an_invalid_model_is_not_handed_on():
    assert oc.check_model(DEMO) == onnx.load(DEMO)
    mistyped = parse("g (float[2] x, int64[2] i) => (float[2] y) { y = Add(x, i) }")
    assert oc.check_model(mistyped, full_check=False) == mistyped
    for model in (mistyped, parse("g (float[2] x) => (float[2] y) { y = Relu<size = 1>(x) }")):
        with pytest.raises(oc.InputError, match="the model is not valid"):
            oc.check_model(model)


def test_only_sizes_that_depend_on_data_are_bounded():
    body = "n = Size(x) all = Range(zero, n, one) top = ReduceMax<keepdims = 0>(x) some = Range(zero, top, one)"
    model = parse(f"g (int64[k] x) => (int64[?] all, int64[?] some, int64 top) {{ {body} }}", zero=0, one=1)
    outputs = infer(oc.set_upper_bound(model, 3), x=np.arange(5, 10))
    assert (outputs["all"].size, outputs["some"].size, outputs["top"]) == (5, 3, 9)
    with pytest.raises(oc.InputError, match="'n' is not a data-dependent size"):
        oc.set_upper_bound(model, {"n": 3})


def test_quantizing_shrinks_the_weights_and_keeps_the_results():
    body = "[first] h = MatMul(x, v) [second] y = MatMul(h, w)"
    model = parse(f"g (float[n, 96] x) => (float[n, 96] y) {{ {body} }}", v=noise(96, 96), w=noise(96, 96, seed=1))
    quantized = oc.quantize_dynamic(model)
    assert quantized.ByteSize() < model.ByteSize() / 3
    assert str(oc.compare(model, quantized).outputs["y"].tolerance) == "int8"
    assert oc.compare(model, quantized)
    assert ops(oc.quantize_dynamic(model, keep_nodes=["first"])).count("MatMul") == 1
    assert "MatMul" not in ops(oc.quantize_dynamic(oc.QuantizeDynamic(model, keep_nodes="first")))


@pytest.mark.parametrize("ir", [3, 8])
def test_weights_that_are_listed_as_inputs_are_quantized(ir, caplog):
    model = parse(
        "g (float[n, 16] x, float[16, 16] w) => (float[n, 16] y) { y = MatMul(x, w) }", 8, ir, w=noise(16, 16)
    )
    with caplog.at_level("INFO"):
        assert "MatMulInteger" in ops(oc.quantize_dynamic(model))
    assert ("'w', which can no longer be fed" in caplog.text) == (ir > 3)


def test_frozen_defaults_fold(caplog, tmp_path):
    text = "g (float[2] x, float[2] a, float[2] b) => (float[2] y) { n = Neg(a) s = Add(x, n) y = Mul(s, b) }"
    model = parse(text, a=noise(2), b=noise(2))
    with caplog.at_level("INFO"):
        assert "Neg" in ops(oc.simplify(model))
    assert "FreezeDefaults" in caplog.text
    assert "FreezeDefaults" in command("inspect", save(model, tmp_path / "m.onnx")).stdout
    frozen = oc.simplify(oc.FreezeDefaults(model, ["a"]))
    assert (names(frozen.graph.input), ops(frozen)) == (["x", "b"], ["Add", "Mul"])
    with pytest.raises(oc.InputError, match="no input 'x' with a default"):
        oc.freeze_defaults(model, ["x"])


def test_a_function_of_another_opset_is_converted_as_it_is_inlined():
    model = parse(
        """g (float[2, 3, 4] x) => (float[2, 3, 4] y) { y = local.Act(x) }
        <domain: "local", opset_import: ["": 11]> Act (i) => (o) { r = Relu(i) o = Softmax(r) }""",
        domains=["local"],
    )
    inlined = oc.inline_functions(model)
    assert not inlined.functions
    np.testing.assert_allclose(infer(inlined, x=noise(2, 3, 4))["y"].sum((1, 2)), 1, rtol=1e-5)


@pytest.mark.filterwarnings("ignore:The onnxtxt format")
@pytest.mark.parametrize("suffix", [".textproto", ".json", ".onnxtxt"])
def test_a_suffix_says_the_format(suffix, tmp_path):
    model = parse("g (float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=noise(64, 64))
    oc.SaveOnnx(model, tmp_path / f"m{suffix}").run()
    for again in onnx.load(tmp_path / f"m{suffix}"), oc.onnx_from_path(tmp_path / f"m{suffix}"):
        assert_same_outputs(model, again, {"x": noise(2, 64)}, rtol=0, atol=0)
    (tmp_path / f"binary{suffix}").write_bytes(model.SerializeToString())
    assert oc.onnx_from_path(tmp_path / f"binary{suffix}") == model
    with pytest.raises(oc.InputError, match="convert_onnx_models_to_ort"):
        oc.SaveOnnx(model, tmp_path / "m.ort").run()


def test_inspect_lists_all_that_a_target_cannot_run(tmp_path):
    text = "g (double[2] x) => (double[2] y) { a = Acosh(x) b = Neg(a) c = Asinh(b) y = Acosh(c) }"
    result = command("inspect", save(parse(text), tmp_path / "m.onnx"), "--target", "onnxruntime")
    assert result.exit_code == 3
    assert "2 Acosh: 'a', 'y'" in result.stdout
    assert "1 Asinh: 'c'" in result.stdout
    assert command("inspect", tmp_path / "m.onnx", "--target", "reference").exit_code == 0
