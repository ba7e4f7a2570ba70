import collections

import numpy as np
import onnx
import pytest

from onnxchain import InputError, attribute_to_dict, extract_model, mark, remove_marks
from support import infer, names, ops

torch = pytest.importorskip("torch", reason="needs the extra torch")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning", "ignore:.*shares memory")


@pytest.fixture(params=[False, True], ids=["traced", "dynamo"])
def export(request, tmp_path):
    def run(forward, *args, dynamic=False):
        module = forward if isinstance(forward, torch.nn.Module) else Wrapper(forward)
        inputs, options = list("xyz"[: len(args)]), {}
        if dynamic:
            options = {"dynamic_shapes": [{0: "batch"}]} if request.param else {"dynamic_axes": {"x": {0: "batch"}}}
        path = tmp_path / "m.onnx"
        torch.onnx.export(module.eval(), args, path, input_names=inputs, dynamo=request.param, verbose=False, **options)
        return onnx.load(path)

    return run


class Wrapper(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def marks(model):
    return [attribute_to_dict(node.attribute) for node in model.graph.node if (node.domain, node.op_type) == MARK]


MARK = ("mmcv", "Mark")


@mark("add", inputs=["a", "b"], outputs="c")
def add(x, y):
    return x + y


def test_eager_mode_is_unchanged():
    x = torch.ones(2)
    assert mark()(lambda value: value)(x) is x
    assert (add(x, y=x).tolist(), add.__name__) == ([2, 2], "add")
    with pytest.raises(InputError, match="takes a name"):
        mark(add)


def test_each_export_numbers_its_calls_from_zero(export):
    x, y = torch.rand(2, 3), torch.tensor(2)
    common = {"func": "add", "func_id": 0, "dtype": 1, "shape": [2, 3]}
    for _ in range(2):
        model = export(lambda x, y: add(add(x, y), y=x), x, y)
        assert marks(model)[:3] == [
            common | {"type": "input", "id": 0, "name": "a"},
            common | {"type": "input", "id": 1, "name": "b", "dtype": 7, "shape": []},
            common | {"type": "output", "id": 0, "name": "c"},
        ]
        assert [found["func_id"] for found in marks(model)] == [0, 0, 0, 1, 1, 1]
    part = extract_model(model, "add[1]:input", "add[1]:output")
    assert ops(part) == ["Add"]
    np.testing.assert_allclose(infer(part, a=x.numpy(), b=2 * x.numpy())["c"], 3 * x, 1e-6)


def test_tensors_in_containers_are_marked_and_changes_reach_the_caller(export):
    pair = collections.namedtuple("Pair", "low high")

    @mark(inputs=["features", "state"], outputs=["bounds"])
    def step(gain, features, *, state):
        features[0].mul_(gain)
        state["seen"] = state["sum"] + features[1][0]
        return pair(features[0] - 1, {"high": features[0] + 1})

    @mark("split", outputs=["left", "right"])
    def split(x):
        return x.sin(), None, x.cos()

    def forward(x, y):
        own, state = x + 1, {"sum": y}
        left, _, right = split(x)
        result = step(2, [own, (right,)], state=state)
        assert state["sum"] is y
        return own + left + state["seen"] + result.low * result.high["high"]

    x, y = torch.rand(3), torch.rand(3)
    model = export(forward, x, y)
    found = {(item["func"], item["type"], item["id"]): item["name"] for item in marks(model)}
    assert [found[key] for key in sorted(found)] == [
        *("", "left", "right"),
        *("features.0", "features.1.0", "state.sum", "bounds.0", "bounds.1.high"),
    ]
    (result,) = infer(remove_marks(model), x=x.numpy(), y=y.numpy()).values()
    np.testing.assert_allclose(result, forward(x, y), 1e-5)
    assert names(extract_model(model, "split:input", "split:output").graph.input) == ["x"]


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.linear = torch.nn.Conv2d(3, 4, 3), torch.nn.Linear(4, 5)

    @mark("backbone", inputs="image", outputs="features")
    def backbone(self, x):
        return self.conv(x).relu_()

    @mark("head", inputs="features", outputs=["scores", "best"])
    def head(self, features):
        scores = self.linear(features.reshape(features.shape[0], 4, -1).mean(2))
        return scores, scores.argmax(1)

    def forward(self, x):
        return self.head(self.backbone(x))


def test_the_parts_of_a_network_give_its_result_at_any_batch_size(export):
    torch.manual_seed(0)
    network, image = Network(), torch.rand(5, 3, 8, 8)
    model = export(network, torch.rand(2, 3, 8, 8), dynamic=True)
    assert marks(model)[0]["shape"] == [-1, 3, 8, 8]
    values = {"image": image.numpy()}
    for name in ("backbone", "head"):
        part = extract_model(model, f"{name}:input", f"{name}:output")
        onnx.checker.check_model(part, full_check=True)
        assert ("Conv" in ops(part)) == (name == "backbone")
        values = infer(part, **values)
    scores, best = network(image)
    np.testing.assert_allclose(values["scores"], scores.detach(), atol=1e-5)
    assert values["best"].tolist() == best.tolist()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_export_works_without_gradients(export, mode):
    def forward(x):
        own = x + 1
        mark("double")(lambda value: value.mul_(2))(own)
        return own

    with mode():
        model = export(forward, torch.ones(2))
    assert next(iter(infer(remove_marks(model), x=np.ones(2, np.float32)).values())).tolist() == [4, 4]


@pytest.mark.parametrize("inputs", [["a", "n", "m", "last"], ["first", "last"]])
def test_names_stay_in_place_past_none_and_a_size(export, inputs):
    @mark("f", inputs=inputs, outputs=["extra", "sum"])
    def function(first, size, mask, last):
        return mask, first.reshape(size, -1) + last

    class Caller(torch.nn.Module):
        def forward(self, x):
            return function(x, x.shape[0], None, x.sin())[1]

    model = export(Caller(), torch.rand(2, 3), dynamic=True)
    assert [found["name"] for found in marks(model) if found["shape"]] == [inputs[0], "last", "sum"]


@pytest.mark.parametrize("function", [lambda value: value, lambda value: value[0]])
def test_a_result_that_shares_memory_with_an_argument_is_warned_of(export, function):
    with pytest.warns(UserWarning, match="shares memory"):
        export(lambda x: mark("f")(function)(x + 1) * 2, torch.ones(2, 3))
