import onnx
import pytest

import onnxchain as oc
from support import infer, names, noise, parse

MODEL = parse("""g (float[n, 4] x) => (float[n, 4] y, float k) {
    k = Constant<value_float = 2.0>() conv_a = Relu(x) conv_b, "" = Dropout(conv_a)
    items = SequenceConstruct(x) y = Mul(conv_b, k) }""")


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        ({}, "y k"),
        ({"outputs": ["conv_b", "y", "y"]}, "conv_b y"),
        ({"outputs": "conv_b"}, "conv_b"),
        ({"outputs": ["conv_*"]}, "conv_a conv_b"),
        ({"outputs": oc.MARK_ALL}, "y k conv_a conv_b"),
        ({"outputs": oc.MARK_ALL, "exclude_outputs": ["k", "*_a"]}, "y conv_b"),
        ({"mark_types": ["relu"]}, "y k conv_a"),
    ],
)
def test_outputs_are_chosen(options, wanted):
    model = oc.modify_outputs(MODEL, **options)
    onnx.checker.check_model(model, full_check=True)
    assert names(model.graph.output) == list(infer(model, x=noise(2, 4))) == wanted.split()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"outputs": ["conv_aa"]}, "unknown tensor 'conv_aa'. Did you mean 'conv_a'?"),
        ({"exclude_outputs": ["conv_bb"]}, "Did you mean 'conv_b'?"),
        ({"mark_types": ["Rellu"]}, "Did you mean 'Relu'?"),
        ({"exclude_outputs": ["*"]}, "no outputs left"),
    ],
)
def test_a_wrong_name_is_an_error(options, message):
    with pytest.raises(oc.InputError, match=message):
        oc.modify_outputs(MODEL, **options)
