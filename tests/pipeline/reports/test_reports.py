import os
import re
import shutil
import subprocess
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest

import onnxchain as oc
from onnxchain.comparators.metrics.distance import error_histogram
from support import command, parse, save

ODD = "<script>document.title='run'</script><img src=x>]]>&amp; | ``` [a](b) \x1b[2J\x00\n# é"
SHOWN = ODD.replace("\x1b", r"\x1b").replace("\x00", r"\x00").replace("\n", r"\n")
SUITE = """
    matrix: {runner: [onnxruntime, reference]}
    models:
      folded: {from: odd.onnx, steps: [FoldConstants]}
      wrong: {from: folded, steps: [Rewrite: [{pattern: y = Relu(x), replacement: y = Abs(x)}], InferShapes]}
      unmade: {from: a.onnx, steps: [Rewrite: [{pattern: y = Sin(x), replacement: y = Cos(x), expect: 1}]]}
    checks:
      - {reference: odd.onnx, candidate: ["folded@${runner}", "wrong@${runner}", "unmade@${runner}"]}
      - {reference: still.onnx, candidate: "still.onnx@${runner}"}
"""


@pytest.fixture
def suite(project):
    save(oc.rename_tensors("a.onnx", {"y": ODD}), "odd.onnx")
    save(parse("g (float[2] x) => (float[2] y) { y = Sub(x, x) }"), "still.onnx")
    project.write(SUITE)
    return project


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data

    def count(self, name):
        return sum(name in attributes.get("class", "").split() for _, attributes in self.tags)


def test_a_mismatch_is_located_unless_that_is_switched_off(suite):
    report = suite.run("-k", "wrong@onnxruntime")
    culprit = report["checks"][0]["culprit"]
    assert (culprit["op_type"], culprit["tensor"], culprit["step"]) == ("Abs", ODD, "Rewrite")
    assert "the step that broke it: Rewrite" in report["result"].stdout
    assert suite.run("-k", "wrong@onnxruntime", "--no-locate")["checks"][0]["culprit"] is None
    suite.write(SUITE.replace("{reference: odd.onnx,", "{reference: odd.onnx, locate: false,"))
    assert suite.run("-k", "wrong@onnxruntime")["checks"][0]["culprit"] is None


def test_junit_has_a_test_for_each_check_and_none_that_failed_looks_passed(suite):
    suite.run("--junit", "out/r.xml")
    root = ElementTree.parse("out/r.xml").getroot()
    assert [root.get(key) for key in ("tests", "failures", "errors")] == ["8", "4", "2"]
    bodies = [case[0] for case in root.iter("testcase")]
    assert [body.get("type") for body in bodies] == [None, "mismatch", "error", "inconclusive"] * 2
    assert all(part in bodies[1].text for part in ("culprit: Abs", "broke it: Rewrite", "onnxchain run p.yaml -k"))
    assert SHOWN in bodies[0].text
    assert "Rewrite: rule 1 expects" in bodies[2].get("message")


def test_a_model_that_fails_without_a_check_is_an_error_in_junit(project):
    project.write("models: {good: a.onnx, bad: {from: good, steps: [ModifyOutputs: absent]}}")
    project.run("--junit", "r.xml")
    cases = {case.get("name"): case[0].tag for case in ElementTree.parse("r.xml").iter("testcase")}
    assert cases == {"making good": "system-out", "making bad": "error"}


def test_markdown_has_the_grid_and_keeps_names_as_text(suite):
    from markdown_it import MarkdownIt  # rich needs it

    name = "<b>|*a*" * (os.name != "nt") + "_b_`[c](d).onnx"
    shutil.copy("a.onnx", name)
    suite.write(SUITE + f"      - {{reference: a.onnx, candidate: '{name}@${{runner}}'}}\n")
    suite.run("--markdown", "r.md")
    page = Page(MarkdownIt().enable("table").render((suite.folder / "r.md").read_text("utf-8")))
    tags = [tag for tag, _ in page.tags]
    assert set(tags) == {"h2", "h3", "p", "table", "thead", "tbody", "tr", "th", "td", "pre", "code"}
    assert (tags.count("tr"), tags.count("td")) == (12, 35)  # the grid, and a table for each runner's candidates
    assert all(part in page.text for part in (name, SHOWN, "culprit: Abs", "onnxchain run p.yaml -k"))


def check_page(page):
    assert all(part in page.text for part in (SHOWN, "4 → 3", "broke it is Rewrite", "onnxchain run p.yaml -k"))
    assert (page.count("grid"), page.count("histogram"), page.count("layers"), page.count("mark")) == (1, 6, 2, 2)
    assert not {"script", "img", "link", "iframe"} & {tag for tag, _ in page.tags}
    anchors = {f"#{attributes['id']}" for _, attributes in page.tags if "id" in attributes}
    assert {attributes["href"] for _, attributes in page.tags if "href" in attributes} <= anchors


def test_the_page_is_whole_and_needs_no_other_file(suite):
    suite.run("--html", "r.html")
    text = (suite.folder / "r.html").read_text("utf-8")
    check_page(Page(text))
    assert not re.search(r"https?:|url\(", text)


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")
def test_a_browser_shows_the_page(suite):
    suite.run("--html", "r.html")
    quiet = ("gpu", "quic", "background-networking", "component-update", "sync")
    flags = ["--headless", "--no-first-run", *(f"--disable-{name}" for name in quiet), "--user-data-dir=profile"]
    flags += ["--no-sandbox"] * (os.geteuid() == 0)
    words = ["chromium", *flags, "--dump-dom", "--screenshot=shot.png", (suite.folder / "r.html").as_uri()]
    dom = subprocess.run(words, capture_output=True, text=True, timeout=120, check=True).stdout
    check_page(Page(dom))
    assert "<title>onnxchain: error</title>" in dom
    assert os.path.getsize("shot.png") > 10_000  # a blank page packs to far less


def test_compare_writes_the_reports_too(project):
    result = command("compare", "a.onnx", "b.onnx", "--locate", "--junit", "r.xml", "--html", "r.html")
    assert (result.exit_code, ElementTree.parse("r.xml").getroot().get("failures")) == (1, "1")
    assert Page((project.folder / "r.html").read_text("utf-8")).count("mark") == 1


def test_the_histogram_counts_every_value_once():
    reference = np.array([1, np.nan, np.inf, 0, 0, 0, 0, 0], np.float32)
    candidate = np.array([1, np.nan, np.inf, 1e-20, 0.05, -0.07, 5e3, np.nan], np.float32)
    assert error_histogram(reference, candidate) == {"0": 3, "1e-9": 1, "1e-1": 2, "inf": 2}


@pytest.mark.posix
def test_a_report_can_go_into_a_pipe(project):
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as reader:
        assert command("compare", "a.onnx", "a.onnx", "--markdown", "pipe").exit_code == 0
        assert "1 pass" in reader.read()
