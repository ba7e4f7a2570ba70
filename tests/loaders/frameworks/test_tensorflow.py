import numpy as np
import onnx
import pytest

from onnxchain import (
    GraphFromFrozen,
    InputError,
    OnnxFromTfGraph,
    StepError,
    graph_from_frozen,
    onnx_from_keras,
    onnx_from_saved_model,
    onnx_from_tf_graph,
)
from onnxchain.runners.inputs.shape_syntax import split_nodename_and_shape
from support import command, infer, names, noise

tf = pytest.importorskip("tensorflow", reason="needs the extra tf")
tf2onnx = pytest.importorskip("tf2onnx", reason="needs the extra tf")
keras = pytest.importorskip("keras", reason="needs the extra tf")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

IMAGE = noise(3, 8, 8, 2)


def convolve(x):
    return tf.nn.relu(tf.nn.conv2d(x, noise(3, 3, 2, 4), 2, "SAME") + 0.5)


def frozen(function, shape=(None, 8, 8, 2)):
    with tf.Graph().as_default() as graph:
        tf.compat.v1.placeholder(tf.int32, name="unused")
        tf.identity(function(tf.compat.v1.placeholder(tf.float32, shape, "in/x")), "y")
    return graph


def assert_close(got, wanted):
    assert got.shape == tuple(wanted.shape)
    np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("opset", "optimize"), [(None, None), (17, False)])
def test_a_frozen_graph_agrees_with_tensorflow(tmp_path, opset, optimize):
    path = tf.io.write_graph(frozen(convolve), str(tmp_path), "model.pb", as_text=False)
    model = OnnxFromTfGraph(GraphFromFrozen(path), opset, optimize)()
    assert (names(model.graph.input), model.opset_import[0].version) == (["in/x:0"], opset or 11)
    assert_close(infer(model, **{"in/x:0": IMAGE})["y:0"], convolve(IMAGE))


def test_a_config_imports_a_graph_at_a_chosen_output(tmp_path):
    (tmp_path / "model.pbtxt").write_text(str(frozen(convolve).as_graph_def()))
    steps = "[GraphFromFrozen: {path: model.pbtxt, outputs: [Relu]}, OnnxFromTfGraph: {opset: 13}, SaveOnnx: m.onnx]"
    (tmp_path / "c.yaml").write_text(f"models:\n  imported: {steps}\n")
    assert command("run", tmp_path / "c.yaml").exit_code == 0
    assert_close(infer(onnx.load(tmp_path / "m.onnx"), **{"in/x:0": IMAGE})["Relu:0"], convolve(IMAGE))


def test_an_unsupported_op_is_named_also_inside_a_branch(tmp_path):
    with pytest.raises(StepError, match=r"'Lgamma' .* is not supported"):
        onnx_from_tf_graph(graph_from_frozen(frozen(tf.math.lgamma)))
    module = tf.Module()
    module.f = tf.function(lambda x: tf.cond(x > 0, lambda: tf.math.digamma(x), lambda: x))
    tf.saved_model.save(module, tmp_path, module.f.get_concrete_function(tf.TensorSpec([], name="x")))
    with pytest.raises(StepError, match="'Digamma'"):
        onnx_from_saved_model(tmp_path)


def test_a_sequential_model_converts_in_inference_mode_from_object_file_and_saved_model(tmp_path):
    layers = [keras.layers.Conv2D(4, 3), keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)]
    layers += [keras.layers.Flatten(), keras.layers.Dense(3, activation="gelu")]
    model = keras.Sequential([keras.Input((8, 8, 2), name="image"), *layers])
    model.save(tmp_path / "m.keras")
    model.export(tmp_path / "saved", verbose=False)
    for result in (
        onnx_from_keras(model),
        onnx_from_keras(tmp_path / "m.keras"),
        onnx_from_saved_model(tmp_path / "saved"),
    ):
        (got,) = infer(result, image=IMAGE).values()
        assert_close(got, model(IMAGE))


@pytest.mark.parametrize("as_dict", [False, True])
def test_several_inputs_and_outputs_keep_their_names(as_dict):
    z, a = keras.Input((3,), name="z"), keras.Input((3,), name="a")
    late, early = keras.layers.Subtract(name="late")([z, a]), keras.layers.Dense(2, name="early")(a)
    model = (
        keras.Model({"z": z, "a": a}, {"late": late, "early": early}) if as_dict else keras.Model([z, a], [late, early])
    )
    feed = {"z": noise(2, 3), "a": noise(2, 3, seed=1)}
    got = infer(onnx_from_keras(lambda: model), **feed)
    assert_close(got["late"], feed["z"] - feed["a"])
    assert_close(got["early"], model.get_layer("early")(feed["a"]))


def test_a_subclassed_model_needs_its_signature():
    class Halve(keras.Model):
        def call(self, x):
            return x / 2

    with pytest.raises(InputError, match="input_signature"):
        onnx_from_keras(Halve())
    model = onnx_from_keras(Halve(), input_signature=[tf.TensorSpec([None], name="x")])
    assert_close(infer(model, x=noise(4))["output_0"], noise(4) / 2)


def test_a_signature_of_a_saved_model_is_chosen_by_name(tmp_path):
    module = tf.Module()
    module.w = tf.Variable(noise(3))
    module.f = tf.function(lambda z, a: {"scaled": z * module.w - a, "count": tf.size(a)})
    function = module.f.get_concrete_function(tf.TensorSpec([None, 3], name="z"), tf.TensorSpec([3], name="a"))
    tf.saved_model.save(module, tmp_path, {"scale": function, "again": function})
    with pytest.raises(InputError, match="no signature 'serving_default'"):
        onnx_from_saved_model(tmp_path)
    with pytest.raises(InputError, match="Use OnnxFromSavedModel"):
        graph_from_frozen(tmp_path / "saved_model.pb")
    got = infer(onnx_from_saved_model(tmp_path, signature="scale"), z=noise(2, 3), a=noise(3, seed=1))
    assert got["count"] == 3
    assert_close(got["scaled"], noise(2, 3) * noise(3) - noise(3, seed=1))


def test_bad_input_is_named(tmp_path):
    (tmp_path / "junk.pb").write_bytes(b"no graph")
    for call, message in (
        (lambda: graph_from_frozen(tmp_path / "junk.pb"), "not a frozen TensorFlow graph"),
        (lambda: graph_from_frozen(frozen(convolve), ["yy"]), "Did you mean 'y:0'"),
        (lambda: onnx_from_tf_graph((frozen(convolve), ["y"]), 21), "opsets 7 to 18"),
        (lambda: onnx_from_tf_graph((frozen(lambda x: x * tf.Variable(2.0)), ["y"])), "not frozen"),
        (lambda: onnx_from_tf_graph(tmp_path / "junk.pb"), "Use GraphFromFrozen"),
        (lambda: onnx_from_keras(tmp_path / "junk.pb"), "Keras cannot load"),
        (lambda: onnx_from_saved_model(tmp_path), "not a SavedModel"),
    ):
        with pytest.raises(InputError, match=message):
            call()


@pytest.mark.parametrize("text", ["in/X:0[1,2,3],Y:1[4,5]", "a:0,b.c-d:0[7]", "X:0,Y:1", "x[-1,28]"])
def test_shape_lists_are_read_as_tf2onnx_reads_them(text):
    assert split_nodename_and_shape(text) == tf2onnx.utils.split_nodename_and_shape(text)
