"""No step hands on a model that is wrong or does not load."""

from dataclasses import dataclass

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import onnxchain as oc
from onnxchain.loaders.base import CheckedTransform
from onnxchain.loaders.graph.passes.opsets.conversion import is_reviewed
from support import assert_same_outputs, first_output, names, noise, ops, parse

RELU = parse("g (float[N, 4] x) => (float[N, 4] y) { y = Relu(x) }")


@pytest.mark.parametrize(
    ("op", "message"), [("Mish", "No Op registered"), ("Add", "input size"), ("Not", "type"), ("Shape", "type")]
)
def test_a_step_fails_on_its_own_invalid_result(op, message, tmp_path):
    @dataclass(frozen=True)
    class Faulty(CheckedTransform):
        def transform(self, graph):
            next(graph.nodes()).op_type = op
            graph.index.edited = True

    with pytest.raises(oc.StepError, match=f"not be a valid model.*{message}"):
        oc.SaveOnnx(Faulty(parse("g (float[4] x) => (float[4] y) { y = Relu(x) }", 17)), tmp_path / "m.onnx").run()
    assert not list(tmp_path.iterdir())


def test_a_flaw_of_the_original_is_not_the_steps():
    model = parse("g (float[4] x) => (float[4] y) { i = Identity(x) y = Plugin(i) }")
    assert ops(oc.simplify(model)) == ["Plugin"]


def test_a_form_that_onnx_reads_otherwise_is_spelt_out():
    text = """g (float[4] x) => (float[1, 4] y) { s = Shape(x) m = Mod(s, nine) k = Concat<axis = 0>(one, m)
        r = Reshape(x, k) y = Slice(r, last, open, one, last) }"""
    model = parse(text, nine=[9], one=[1], last=[-1], open=[2**63 - 1])
    folded = oc.fold_constants(model)
    onnx.checker.check_model(folded, full_check=True)
    assert_same_outputs(model, folded, {"x": noise(4)})


def test_every_version_of_every_op_is_classified():
    versions = sorted((s.name, s.since_version) for s in onnx.defs.get_all_schemas_with_history() if not s.domain)
    later = [new for old, new in zip(versions, versions[1:], strict=False) if old[0] == new[0]]  # noqa: RUF007
    unknown = [each for each in later if not is_reviewed(*each)]
    assert unknown == [], "read ONNX's changelog, and write an adapter or add the op to opsets/unchanged.py"


def test_a_deprecated_group_norm_is_spelt_out():
    text = "g (float[N, 6, 3, 4] x) => (float[N, 6, 3, 4] y) { y = GroupNormalization<num_groups = 2>(x, s, b) }"
    model, x = parse(text, 18, s=noise(2), b=noise(2, seed=7)), noise(2, 6, 3, 4)
    old = oc.convert_opset(model, 17)
    assert "GroupNormalization" not in ops(old)
    np.testing.assert_allclose(first_output(old, x=x), first_output(model, x=x), atol=1e-5)


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool", "LpPool"])
def test_a_window_in_the_padding_stays_out_below_opset_22(op):
    pool = f"{op}<kernel_shape = [2, 3], strides = [2, 2], pads = [1, 0, 1, 0], ceil_mode = 1>"
    model = parse(f"g (float[1, 1, 5, 6] x) => (float[1, 1, 3, 3] y) {{ y = {pool}(x) }}", 22, 10)
    old = oc.convert_opset(model, 19)
    onnx.checker.check_model(old, full_check=True)
    assert_same_outputs(model, old, {"x": noise(1, 1, 5, 6)})


@pytest.mark.parametrize(
    ("old", "new", "options"), [(17, 29, ""), (29, 17, ""), (29, 17, "<alpha = 0.7, periodic = 0>")]
)
def test_a_hamming_window_keeps_its_coefficients(old, new, options):
    model = parse(f"g (int64 n) => (float[?] y) {{ y = HammingWindow{options}(n) }}", old)
    wanted, got = (ReferenceEvaluator(m).run(None, {"n": np.array(16)}) for m in (model, oc.convert_opset(model, new)))
    np.testing.assert_allclose(got, wanted, atol=1e-6)


def test_an_output_may_be_declared_with_the_wrong_rank():
    model = parse(
        """g (float[T,1,6] x) => (float[1,T] y) {
          s = Shape(x)  t = Gather(s, zero)  k = Concat<axis=0>(t, rest)  m = MatMul(x, w)  y = Reshape(m, k)
        }""",
        opset=12,
        zero=[0],
        rest=[1, -1],
        w=noise(6, 5),
    )
    x = noise(4, 1, 6)
    np.testing.assert_allclose(first_output(oc.convert_opset(model, 21), x=x), first_output(model, x=x), rtol=1e-5)


@pytest.mark.parametrize(
    "more",
    ["y = Identity(r)", "t = Transpose<perm = [0, 1, 3, 2]>(r) s = MatMul(r, t) p = Softmax(s) y = MatMul(p, r)"],
)
def test_fuse_raises_the_opset_only_where_that_helps_and_runs(more):
    text = (
        "g (float[1, 4, 5, 7] x) => (float[1, 4, 2, 2] y) { r = RoiAlign<output_height = 2, output_width = 2>(x, b, i)"
    )
    model = parse(f"{text} {more} }}", 17, b=np.float32([[0, 0, 3, 3]]), i=[0])
    assert_same_outputs(model, oc.fuse(model), {"x": noise(1, 4, 5, 7)}, atol=1e-5)
    assert oc.fuse(RELU).opset_import == RELU.opset_import


@pytest.mark.parametrize(
    ("body", "scale"),
    [
        ("q = Mul(x, x) m = ReduceMean<axes = [-1]>(q) r = Sqrt(m) y = Div(x, r)", 1000),
        ("q = Pow(x, two) m = ReduceMean<axes = [-1]>(q) e = Add(m, tiny) r = Pow(e, root) y = Mul(x, r)", 1000),
        ("a = Abs(x) e = Add(a, tiny) t = Mul(e, two) d = Add(t, a) y = Div(x, d)", 0),
        ("a = Abs(x) e = Add(a, small) d = Mul(e, e) y = Div(x, d)", 0),
    ],
)
def test_float16_keeps_norms_and_epsilons_in_range(body, scale):
    numbers = {name: np.float32(n) for name, n in {"two": 2, "tiny": 1e-9, "small": 1e-4, "root": -0.5}.items()}
    model, x = parse(f"g (float[N, 64] x) => (float[N, 64] y) {{ {body} }}", 17, **numbers), noise(4, 64) * scale
    (got,) = ReferenceEvaluator(oc.convert_to_fp16(model)).run(None, {"x": x})
    np.testing.assert_allclose(got, first_output(model, x=x), atol=0.01)


@pytest.mark.parametrize("shape", [[1, 3, 4, 4, 4], [2, 3, 4, 4, 4], [1, 3, 4, 4, -1]])
def test_a_declared_batch_that_is_built_in_is_freed(shape):
    model = parse("g (float[N, 12, 4, 4] x) => (float[N, 3, 4, 4, 4] y) { y = Reshape(x, k) }", k=shape)
    x = noise(8, 12, 4, 4)
    np.testing.assert_array_equal(first_output(oc.make_batch_dynamic(model), x=x), x.reshape(8, 3, 4, 4, 4))


def test_a_slice_may_take_all_of_the_batch():
    model = parse(
        "g (float[1,6] x) => (float[1,3] y) { y = Slice(x, starts, ends) }", starts=[0, 0], ends=[2**31 - 1, 3]
    )
    x = noise(4, 6)
    np.testing.assert_array_equal(first_output(oc.make_batch_dynamic(model), x=x), x[:, :3])


@pytest.mark.parametrize("is_fed", [True, False])
def test_a_mask_with_three_axes_goes_with_its_sample(is_fed):
    q, m = noise(2, 2, 3, 4), 5 * noise(2, 3, 3)
    inputs = "float[1, 2, 3, 4] q, float[1, 3, 3] m" if is_fed else "float[1, 2, 3, 4] q"
    text = f"g ({inputs}) => (float[1, 2, 3, 4] y) {{ y = Attention(q, q, q, m) }}"
    model = parse(text, 23, 11, **({} if is_fed else {"m": m[:1]}))
    feed = {"q": q, "m": m} if is_fed else {"q": q}
    wanted = [first_output(model, **{name: value[[i]] for name, value in feed.items()}) for i in range(2)]
    np.testing.assert_allclose(first_output(oc.make_batch_dynamic(model), **feed), np.concatenate(wanted), atol=1e-5)


def test_a_replacement_that_cannot_be_built_is_an_error():
    model = parse("g (float[4] x) => (float[4] y) { y = LeakyRelu<alpha = 0.1>(x) }", opset=11)
    rule = {"pattern": "y = LeakyRelu<alpha=@a>(x)", "replacement": "k = Constant<value=@a>()\ny = PRelu(x, k)"}
    with pytest.raises(oc.InputError, match="rule 1"):
        oc.rewrite(model, [rule])


def test_verify_follows_new_names():
    renamed = oc.RenameTensors(RELU, {"x": "y", "y": "x"})
    assert names(oc.verify(renamed).graph.input) == ["y"]
    with pytest.raises(oc.MismatchError):
        oc.verify(oc.Rewrite(renamed, [oc.Rule("y = Relu(x)", "y = Abs(x)")]))
