import numpy as np
import onnx
import pytest

import onnxchain as oc
from random_graphs import random_feeds, random_model
from support import assert_same_outputs, infer, names


def _steps(model, folder):
    weight = next((tensor.name for tensor in model.graph.initializer), None)
    outputs = names(model.graph.output)
    return [
        oc.FoldConstants,
        lambda chain: oc.FoldConstants(chain, size_threshold=None),
        lambda chain: oc.FoldConstants(chain, size_threshold=64, num_passes=1),
        oc.Simplify,
        oc.InferShapes,
        oc.CheckModel,
        lambda chain: oc.ConvertOpset(chain, 21),
        lambda chain: oc.OnnxFromBytes(oc.BytesFromOnnx(chain)),
        lambda chain: oc.OnnxFromGs(oc.GsFromOnnx(chain)),
        lambda chain: oc.ExtractSubgraph(chain, ["x", "flag"], outputs),
        lambda chain: oc.ModifyOutputs(oc.ModifyOutputs(chain, oc.MARK_ALL), outputs),
        lambda chain: oc.RenameTensors(oc.RenameTensors(chain, {"x": "y", "y": "x"}), {"x": "y", "y": "x"}),
        lambda chain: oc.SetInputShapes(chain, {"x": ["n", None, 24]}),
        lambda chain: oc.SaveOnnx(chain, folder / f"{weight}.onnx", external_data_path="", size_threshold=0),
    ]


@pytest.mark.parametrize("seed", range(60))
def test_a_random_chain_keeps_the_results_of_a_random_graph(seed, tmp_path):
    chain = model = random_model(seed)
    rng, steps = np.random.default_rng(seed), _steps(model, tmp_path)
    for choice in rng.integers(len(steps), size=5):
        chain = steps[choice](chain)
    oc.SaveOnnx(chain, tmp_path / "result.onnx").run()
    assert_same_outputs(model, onnx.load(tmp_path / "result.onnx"), *random_feeds(seed), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("seed", range(100, 250))
def test_a_simplified_random_graph_keeps_its_results_and_its_ports(seed):
    model = random_model(seed)
    simple = oc.simplify(model)
    assert_same_outputs(model, simple, *random_feeds(seed), rtol=1e-4, atol=1e-4)
    assert (simple.graph.input, simple.graph.output) == (model.graph.input, model.graph.output)
    assert simple.ByteSize() <= 1.01 * model.ByteSize()


@pytest.mark.parametrize("seed", range(30))
def test_a_random_graph_works_in_fp16(seed):
    model = random_model(seed)
    half = oc.convert_to_fp16(oc.FoldConstants(model) if seed % 2 else model)
    onnx.checker.check_model(half, full_check=True)
    for feed in random_feeds(seed):
        for got, wanted in zip(infer(half, **feed).values(), infer(model, **feed).values(), strict=True):
            assert np.linalg.norm(got - wanted) <= 0.02 * np.linalg.norm(wanted)
