import shutil

import numpy as np
import onnx
import pytest

import onnxchain as oc
from support import DEMO, command, names, parse, save


@pytest.fixture
def config(tmp_path):
    shutil.copy(DEMO, tmp_path / "m.onnx")

    def write(text, encoding="utf-8"):
        (tmp_path / "p.yaml").write_bytes(text.encode(encoding))
        return tmp_path / "p.yaml"

    return write


def steps(*lines):
    return "models:\n  a:\n    from: m.onnx\n    steps:\n" + "".join(f"      - {line}\n" for line in lines)


def check(*lines):
    return "models: {a: m.onnx}\nchecks:\n  - reference: a\n" + "".join(f"    {line}\n" for line in lines)


def test_every_section_works_and_paths_are_relative_to_the_file(config, tmp_path):
    (tmp_path / "feeds").mkdir()
    for number, feed in enumerate(oc.generate_feeds(DEMO)[:2]):
        np.savez(tmp_path / "feeds" / f"{number}.npz", **feed)
    path = config("""
vars: {name: first, keep: [hidden]}
models:
  half: {from: folded, steps: [ConvertToFp16, SaveOnnx: "out/${name}.onnx"]}
  folded:
    - OnnxFromPath: {path: m.onnx}
    - FoldConstants
    - ModifyOutputs: {outputs: ${keep}}
inputs: {files: [feeds/*.npz]}
runners:
  plain: {type: onnxruntime, optimization_level: none}
checks:
  - reference: m.onnx@plain
    candidate: [folded, half@plain]
    tolerance: {hidden: {rel_l2: 1e-2}}
    mask: attention_mask
""")
    report = oc.Pipeline.from_yaml(path, name="second").run()
    assert (report.verdict, report.exit_code) == ("pass", 0)
    assert [(one.candidate, len(one.feeds)) for one in report.checks] == [("folded@onnxruntime", 2), ("half@plain", 2)]
    assert names(onnx.load(tmp_path / "out" / "second.onnx").graph.output) == ["hidden"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_as_people_type_and_save_it(config, tmp_path, encoding):
    model = parse("g (float[2] x) => (float[2] y) { a = Neg(x) b = Abs(a) c = Exp(b) d = Sin(c) y = Cos(d) }")
    save(oc.rename_tensors(model, {"a": "123", "b": "on", "c": "007", "d": "1.10"}), tmp_path / "m.onnx")
    text = steps("ModifyOutputs: {outputs: [123, on, 007, 1.10]}", "SaveOnnx: {path: é b.onnx}")
    text += "checks: [{reference: m.onnx, candidate: a, tolerance: 1e-5}]\n"
    report = oc.Pipeline.from_yaml(config(text.replace("\n", "\r\n"), encoding)).run()
    assert report
    assert report.checks[0].outputs["123"].tolerance.rel_l2 == 1e-5
    assert names(onnx.load(tmp_path / "é b.onnx").graph.output) == ["123", "on", "007", "1.10"]


BOMB = "vars:\n  v0: &v0 [x, x]\n" + "".join(f"  v{i}: &v{i} [*v{i - 1}, *v{i - 1}]\n" for i in range(1, 40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (steps("FoldConstant"), "p.yaml:5: unknown step 'FoldConstant'. Did you mean 'FoldConstants'?"),
        (steps("FoldConstants:\n          num_pases: 1"), "p.yaml:6: unknown argument 'num_pases'"),
        (steps("FoldConstants: {num_passes: many}"), "p.yaml:5: 'num_passes' of FoldConstants cannot take 'many'"),
        (steps("SaveOnnx"), "p.yaml:5: SaveOnnx needs 'path'"),
        (steps("OnnxFromPath: m.onnx"), "can only come first"),
        (steps("SaveOnnx: out.onnx") + "  b: absent.onnx", "p.yaml:6: "),
        (steps("SaveOnnx: out.onnx") + "  b: p.yaml", "p.yaml is not an ONNX model"),
        ("models: {a: [FoldConstants]}", "FoldConstants needs a model"),
        ("model: {a: m.onnx}", "p.yaml:1: unknown key 'model' in the config. Did you mean 'models'?"),
        ("models:\n  a: m.onnx\n  a: m.onnx", "p.yaml:3: the key 'a' is there twice"),
        ("models:\n\ta: m.onnx", "p.yaml:2: not valid YAML: a tab"),
        ("models: {a: {from: b}, b: {from: a}}", "models depend on each other in a cycle: a → b → a"),
        (
            "vars: {source: m.onnx}\nmodels:\n  a: ${sorce}",
            "p.yaml:3: unknown variable 'sorce'. Did you mean 'source'?",
        ),
        ("vars: {a: ${b}, b: ${a}}\nmodels: {a: ${a}}", "depends on itself"),
        ("models: {a: !!python/object/apply:os.getcwd []}", "means nothing here"),
        ("format: 2\nmodels: {a: m.onnx}", "format 1, not 2"),
        ("", "nothing to do"),
        (check("candidate: aa"), "p.yaml:4: unknown model 'aa'. Did you mean 'a'?"),
        (check("candidate: a@onnxrntime"), "Did you mean 'onnxruntime'?"),
        (check("candidate: a", "tolerance: fp17"), "p.yaml:5: unknown tolerance 'fp17'"),
        (check("candidate: a", "inputs: {files: [no/*.npz]}"), "p.yaml:5: no feed file matches"),
        (check("candidate: a") + "inputs: {dims: {bach: 2}}", "Did you mean 'batch'?"),
        (check(), "needs a candidate"),
        pytest.param(BOMB, "aliases expand to more than", id="aliases"),
    ],
)
def test_a_bad_config_gets_one_message_before_anything_is_written(config, tmp_path, text, message):
    result = command("run", config(text))
    (line,) = (line for line in result.stderr.splitlines() if not line.startswith("["))
    assert (result.exit_code, message in line) == (2, True), line
    assert sorted(path.name for path in tmp_path.iterdir()) == ["m.onnx", "p.yaml"]


def test_a_step_that_fails_does_not_stop_the_others(config):
    text = steps("ConvertOpset: 1") + "  b: m.onnx\nchecks: [{reference: b, candidate: [a, b]}]"
    report = oc.Pipeline.from_yaml(config(text)).run()
    assert ([one.verdict for one in report.checks], report.exit_code) == (["error", "pass"], 3)
    assert "ConvertOpset: " in report.models[0].error


def test_the_steps_with_richer_arguments_work_from_yaml(config, tmp_path):
    path = config(
        steps(
            "SetInputShapes: {dims: {batch: 2}, shapes: {attention_mask: [2, tokens]}}",
            "ExtractSubgraph: {input_metadata: {embedded: {shape: [2, n, 16]}}, output_metadata: [scores]}",
            "SetUpperBound: 10",
            "Verify: {reference: m.onnx, inputs: {count: 1, dims: {batch: 2}}, tolerance: fp32}",
            "RenameTensors: {names: {scores: 1}}",
            "SetMetadata: {metadata: {version: 2}}",
            "GsFromOnnx",
            "OnnxFromGs",
            "BytesFromOnnx",
            "SaveBytes: out.onnx",
        )
    )
    report = oc.Pipeline.from_yaml(path).run()
    assert report, report.models
    model = onnx.load(tmp_path / "out.onnx")
    assert (names(model.graph.input), names(model.graph.output)) == (["embedded"], ["1"])
