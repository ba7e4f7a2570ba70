import gc
import inspect
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import FrozenInstanceError, dataclass

import onnx
import pytest

import onnxchain as oc
from onnxchain.loaders.evaluation import Evaluation
from support import DEMO, names, ops, parse

FOLDABLE = "g (float[2] x) => (float[2] y) <float[2] c = {1, 2}> { d = Neg(c) y = Add(x, d) }"


@dataclass(frozen=True)
class Spy(oc.Transform):
    seen: list

    def transform(self, graph):
        self.seen.append(weakref.ref(graph))


def test_making_a_chain_does_no_work(tmp_path):
    chain = oc.OnnxFromPath(tmp_path / "absent.onnx").then(oc.FoldConstants).then(oc.SaveOnnx, tmp_path / "out.onnx")
    assert chain == oc.SaveOnnx(oc.FoldConstants(oc.OnnxFromPath(tmp_path / "absent.onnx")), tmp_path / "out.onnx")
    with pytest.raises(FrozenInstanceError):
        chain.path = "other"
    with pytest.raises(oc.InputError, match=r"OnnxFromPath: .*absent\.onnx: no such file"):
        chain.run()


@pytest.mark.parametrize("form", [str, lambda p: p, onnx.load, lambda p: lambda: onnx.load(p), oc.gs_from_onnx])
def test_a_model_may_come_in_any_form(form):
    assert len(oc.fold_constants(form(DEMO)).graph.node) == 12


def test_something_else_is_refused():
    with pytest.raises(oc.InputError, match="FoldConstants: expected a model, not int"):
        oc.fold_constants(3)


def test_a_shared_step_runs_once_and_its_readers_do_not_disturb_each_other():
    shared = Spy(parse(FOLDABLE), [])
    folded, marked = oc.FoldConstants(shared), oc.ModifyOutputs(shared, ["d"])
    evaluation = Evaluation([folded, marked])
    assert ops(evaluation.plain(folded)) == ["Add"]
    assert names(evaluation.plain(marked).graph.output) == ["d"]
    assert len(shared.seen) == 1


def test_a_result_is_freed_after_its_last_use():
    first, other = Spy(DEMO, []), oc.OnnxFromPath(DEMO)
    as_bytes = oc.BytesFromOnnx(first)
    evaluation = Evaluation([as_bytes, other])
    gc.disable()
    try:
        evaluation.result(as_bytes)
        assert first.seen[0]() is None
    finally:
        gc.enable()


def test_the_callers_proto_changes_only_under_copy_false():
    model = parse(FOLDABLE)
    assert oc.fold_constants(model) is not model
    assert ops(model) == ["Neg", "Add"]
    assert oc.fold_constants(oc.ModifyOutputs(model, ["d"], copy=False), copy=False) is model
    assert (ops(model), names(model.graph.output)) == ([], ["d"])


def test_a_long_chain_does_not_recurse():
    chain = oc.OnnxFromPath(DEMO)
    for number in range(3000):
        chain = chain.then(oc.SetMetadata, model_version=number)
    assert chain().model_version == 2999


def test_a_loader_can_be_called_again_and_from_several_threads(tmp_path):
    chain = oc.SaveOnnx(oc.FoldConstants(DEMO), tmp_path / "out.onnx", external_data_path="")
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda _: chain(), range(8)))
    assert all(result == results[0] for result in results)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.onnx", "out.onnx.data"]


def test_a_twin_has_the_name_and_the_arguments_of_its_loader():
    assert oc.convert_to_fp16.__name__ == "convert_to_fp16"
    assert inspect.signature(oc.save_onnx).parameters == inspect.signature(oc.SaveOnnx).parameters


def test_a_subclass_may_implement_call_impl():
    class Stamp(oc.Loader):
        def __init__(self, model):
            self._model = model

        def call_impl(self):
            model = self._model()
            model.doc_string = "stamped"
            return model

    stamp = Stamp(oc.OnnxFromPath(DEMO))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert stamp.then(oc.FoldConstants)().doc_string == "stamped"
    for loader in (stamp, oc.OnnxFromPath(DEMO)):
        with pytest.warns(UserWarning, match="directly is not recommended"):
            assert loader.call_impl().graph.name == "demo"


def test_call_impl_may_extend_a_step():
    class FoldAndStamp(oc.FoldConstants):
        def call_impl(self):
            model = super().call_impl()
            model.doc_string = "stamped"
            return model

    model = FoldAndStamp(parse(FOLDABLE))()
    assert (ops(model), model.doc_string) == (["Add"], "stamped")


def test_a_foreign_error_is_put_down_to_its_step():
    def broken():
        raise KeyError("oops")

    with pytest.raises(oc.StepError, match="broken: KeyError: 'oops'"):
        oc.fold_constants(broken)


SHARED_WITH_POLYGRAPHY = {
    "onnx": "BytesFromOnnx ConvertToFp16 ExtractSubgraph FoldConstants GsFromOnnx InferShapes ModifyOutputs "
    "OnnxFromBytes OnnxFromPath SaveOnnx SetUpperBound",
    "common": "BytesFromPath InvokeFromScript SaveBytes",
    "onnxrt": "OnnxrtRunner SessionFromOnnx",
}


@pytest.mark.parametrize(
    ("module", "name"), [(module, name) for module, all_ in SHARED_WITH_POLYGRAPHY.items() for name in all_.split()]
)
def test_signatures_start_as_polygraphys_do(module, name):
    theirs = getattr(pytest.importorskip(f"polygraphy.backend.{module}"), name)
    wanted = [(p.name, p.default) for p in inspect.signature(theirs.__init__).parameters.values()][1:]
    if name == "FoldConstants":
        wanted[wanted.index(("size_threshold", None))] = ("size_threshold", "auto")
    ours = [(p.name, p.default) for p in inspect.signature(getattr(oc, name)).parameters.values()]
    assert ours[: len(wanted)] == wanted
    assert all(default is not inspect.Parameter.empty for _, default in ours[len(wanted) :])
