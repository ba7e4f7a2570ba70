"""The examples in the manual run, and its reference is up to date."""

import re
import shutil

import pytest

from support import DEMO, ROOT, command, load_script

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    found = re.findall(rf"(<!-- not run -->\n)?```{language}\n(.*?)```", page.read_text(), re.DOTALL)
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
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
        assert (page.parent / target).exists(), target


def test_the_reference_of_steps_is_made_from_their_declarations():
    wanted = load_script(ROOT / "docs" / "make_steps.py").render()
    assert (ROOT / "docs" / "steps.md").read_text() == wanted, "run `make docs`"
