import numpy as np
import pytest

import onnxchain as oc
from support import command, infer, noise, parse, save

WEIGHTS = {"token": noise(1, 1, 8), "w": noise(8, 8), "flat": [-1, 8], "split": [1, 5, 2, 4], "zero": [0], "one": [1]}


def fixed(body, batch=1, **weights):
    model = parse(f"g (float[{batch}, 4, 8] x) => (float[] y) {{ {body} }}", **WEIGHTS | weights)
    return oc.infer_shapes(model)


@pytest.mark.parametrize(
    "model",
    [
        fixed(
            "c = Concat<axis = 1>(token, x) r = Reshape(c, split) t = Transpose<perm = [0, 2, 1, 3]>(r) y = Softmax(t)"
        ),
        fixed("r = Reshape(x, flat) g = Gemm(r, w) y = Reshape(g, back)", back=[1, 2, -1]),
        fixed("s = Squeeze(x, zero) m = MatMul(s, w) y = Unsqueeze(m, zero)"),
        fixed(
            """t = Transpose<perm = [1, 0, 2]>(x) r = Reshape(t, flat)
            u = Reshape(r, back) y = Transpose<perm = [1, 0, 2]>(u)""",
            back=[4, 1, 8],
        ),
        fixed("m = ReduceMean(x, one) s = Shape(x) e = Expand(m, s) y = Add(e, x)"),
        fixed(
            "c = Concat<axis = 1>(tokens, x) y = Reshape(c, back)",
            2,
            tokens=np.tile(noise(1, 1, 8), (2, 1, 1)),
            back=[2, 40],
        ),
    ],
)
def test_each_sample_gives_what_it_gave(model):
    free, size = oc.make_batch_dynamic(model, "n"), model.graph.input[0].type.tensor_type.shape.dim[0].dim_value
    assert [info.type.tensor_type.shape.dim[0].dim_param for info in (*free.graph.input, *free.graph.output)] == [
        "n"
    ] * 2
    x = noise(6, 4, 8)
    wanted = np.concatenate([infer(model, x=part)["y"] for part in np.split(x, 6 // size)])
    np.testing.assert_allclose(infer(free, x=x)["y"], wanted, atol=1e-5)
    assert oc.compare(model, free)


@pytest.mark.parametrize(
    ("body", "op"),
    [
        ("y = ReduceMean(x, zero)", "ReduceMean"),
        ("y = Concat<axis = 0>(x, x)", "Concat"),
        ("y = NonZero(x)", "NonZero"),
    ],
)
def test_the_node_that_mixes_samples_is_named(body, op):
    with pytest.raises(oc.StepError, match=f"the {op} node that makes 'y'"):
        oc.make_batch_dynamic(fixed(body))


def test_an_output_with_interleaved_samples_is_refused():
    with pytest.raises(oc.StepError, match="the output 'y' would have the samples interleaved"):
        oc.make_batch_dynamic(fixed("t = Transpose<perm = [1, 0, 2]>(x) y = Reshape(t, flat)", batch=2))


@pytest.mark.parametrize(
    ("body", "shape"),
    [
        ("y = Reshape(x, pinned)", "[N, 4, 8]"),
        ("y = Reshape(x, row)", "[N, 4, 8]"),
        ("m = ReduceMax(x, zero) y = Mul(x, m)", "[N, 4, 8]"),
        ("y = Reshape(x, exact)", "[1, length, 8]"),
    ],
)
def test_verify_runs_the_sizes_that_are_freed(body, shape, tmp_path):
    model = save(fixed(body, pinned=[1, 2, -1], row=[1, -1], exact=[2, 16]), tmp_path / "m.onnx")
    result = command("apply", model, tmp_path / "out.onnx", f"SetInputShapes: {{shapes: {{x: {shape}}}}}", "--verify")
    assert (result.exit_code, "frees" in result.stderr, (tmp_path / "out.onnx").exists()) == (1, True, False)


def test_a_simplified_minilm_is_freed_again(minilm):
    model = oc.Simplify(oc.SetInputShapes(minilm, dims={"batch_size": 1, "sequence_length": 16}))
    assert oc.compare(
        minilm, oc.MakeBatchDynamic(model), inputs=oc.Inputs(dims={"batch_size": 3, "sequence_length": 16})
    )
