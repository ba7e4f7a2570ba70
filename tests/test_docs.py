"""The examples in the manual run, and its reference is up to date."""

import re
import shutil

import pytest

from support import DEMO, ROOT, command, load_script

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    found = re.findall(rf"(<!-- not run -->\n)?```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    return [code for skipped, code in found if not skipped]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_examples_run_and_the_links_lead_somewhere(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(DEMO, "model.onnx")
    if code := "\n".join(blocks(page, "python")):
        (tmp_path / "examples.py").write_text(code)
        load_script(tmp_path / "examples.py")
    for text in blocks(page, "yaml"):
        if re.search(r"^(models|checks):", text, re.MULTILINE):
            (tmp_path / "pipeline.yaml").write_text(text)
            result = command("run", "pipeline.yaml", "--plan")
            assert result.exit_code == 0, result.stderr
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        assert not anchor or anchor in anchors(linked), f"{target}#{anchor}"


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("name", ["steps", "reference"])
def test_the_references_are_made_from_the_source(name):
    wanted = load_script(ROOT / "docs" / f"make_{name}.py").render()
    assert (ROOT / "docs" / f"{name}.md").read_text("utf-8") == wanted, "run `make docs`"
