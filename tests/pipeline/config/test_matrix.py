import shlex

import onnx
import pytest

from support import command, ops, parse, save

SUITE = """
    matrix:
      model: "*.onnx"
      variant: {folded: [FoldConstants], same: []}
      runner: [onnxruntime, reference]
      exclude: [{model: "b.*", runner: reference}]
    models:
      changed: {from: "${model}", steps: ["${variant}", SaveOnnx: "out/${model.stem}-${variant.name}.onnx"]}
    checks: [{reference: "${model}", candidate: "changed@${runner}"}]
"""


def entries(report):
    return [" ".join(check["matrix"].values()) for check in report["checks"]]


def test_every_combination_runs_but_those_excluded(project):
    project.write(SUITE)
    report = project.run()
    assert entries(report) == [
        "a.onnx folded onnxruntime",
        "a.onnx folded reference",
        "a.onnx same onnxruntime",
        "a.onnx same reference",
        "b.onnx folded onnxruntime",
        "b.onnx same onnxruntime",
    ]
    assert report["verdict"] == "pass"
    assert ["Transpose" in ops(onnx.load(f"out/b-{name}.onnx")) for name in ("folded", "same")] == [False, True]


@pytest.mark.parametrize("source", ["damaged.onnx", "absent.onnx"])
def test_an_entry_with_a_bad_model_does_not_stop_the_others(project, source):
    project.write("no model", "damaged.onnx")
    project.write(f"matrix: {{m: [a.onnx, {source}, b.onnx]}}\nchecks: [{{reference: '${{m}}', candidate: '${{m}}'}}]")
    report = project.run()
    assert [check["verdict"] for check in report["checks"]] == ["pass", "error", "pass"]
    assert (report["result"].exit_code, f"[m={source}]: p.yaml:2: " in report["result"].stderr) == (2, True)
    assert command("run", "p.yaml", "--plan").exit_code == 2


@pytest.mark.parametrize(
    ("options", "wanted"),
    [
        (["-k", "B.ONNX and not same"], ["b.onnx folded onnxruntime"]),
        (["-k", "same, runner=ref or b.onnx and same"], ["a.onnx same reference", "b.onnx same onnxruntime"]),
        (["--set", "variant=same", "--set", "model=b*.onnx"], ["b.onnx same onnxruntime"]),
    ],
)
def test_a_part_can_be_chosen_and_only_its_models_are_made(project, options, wanted):
    project.write(SUITE)
    assert entries(project.run(*options)) == wanted
    assert len(list(project.folder.glob("out/*"))) == len(wanted)


def test_choosing_nothing_is_an_error(project):
    result = command("run", project.write(SUITE), "-k", "resnet")
    assert (result.exit_code, "selects nothing" in result.stderr) == (2, True)


def test_the_command_in_a_report_repeats_just_that_failure(project):
    project.write("""
        vars: {other: a.onnx}
        checks: [{reference: a.onnx, candidate: ["${other}", "${other}", a.onnx], locate: false}]
    """)
    failure = project.run("--set", "other=b.onnx")["checks"][0]
    again = project.run(*shlex.split(failure["command"])[3:])
    assert (again["checks"], failure["verdict"]) == ([failure], "mismatch")


def test_shared_inputs_may_name_the_dimensions_of_any_entry(project):
    save(parse("g (float[rows] x) => (float[rows] y) { y = Neg(x) }"), "c.onnx")
    text = (
        "matrix: {m: [a.onnx, c.onnx]}\nchecks: [{reference: '${m}', candidate: '${m}'}]\ninputs: {dims: {n: 5, %s: 9}}"
    )
    project.write(text % "rows")
    assert [check["feeds"][0]["x"] for check in project.run()["checks"]] == [[5, 64], [9]]
    assert project.outcomes("-k", "c.onnx") == ["cached"]
    assert "0 of 2 checks would run" in command("run", "p.yaml", "--plan").stdout
    project.write(text % "rowz")
    assert project.outcomes() == ["error", "error"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"*.onnx"', "zoo/*.onnx", "p.yaml:3: no file matches zoo/*.onnx"),
        ("runner: reference}", "runner: refrence}", "no runner 'refrence' to exclude. Did you mean 'reference'?"),
        ("runner: reference}", "runer: reference}", "unknown variable 'runer' in an exclusion"),
        ("[onnxruntime, reference]", "[]", "no values for 'runner'"),
        ('{model: "b.*", runner: reference}', "{model: '*'}", "excludes all"),
        ("-${variant.name}", "", "Put ${variant.name} in that path"),
        ("model.stem", "model.stam", "has no 'stam'. Did you mean 'stem'?"),
        ("same: []", "same: [Folding]", "variant=same"),
        ("[FoldConstants]", "[Rewrite: [{patern: a}]]", "unknown key 'patern' in 'rules' of Rewrite. Did you mean"),
    ],
)
def test_a_bad_matrix_gets_one_message_before_any_work(project, old, new, message):
    project.write(SUITE.replace(old, new))
    result = command("run", "p.yaml")
    assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
    assert not (project.folder / "out").exists()


def test_a_script_can_start_a_chain_and_continue_one(project):
    project.write(
        """
        import onnx
        def make(): return onnx.load("a.onnx")
        def sign(model): model.doc_string = "signed"
        """,
        "s.py",
    )
    project.write("""
        models:
          m: [InvokeFromScript: {path: s.py, name: make}, InvokeFromScript: {path: s.py, name: sign}, SaveOnnx: o.onnx]
    """)
    assert project.run()["verdict"] == "pass"
    assert onnx.load("o.onnx").doc_string == "signed"
