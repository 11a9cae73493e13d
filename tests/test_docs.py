"""The manual's examples run, and its links lead somewhere."""

import ast
import re
import shlex
import sys
from pathlib import Path

import pytest

import jaxpaged as jp
from jaxpaged.cli import main
from jaxpaged.io.hf.files import Files
from jaxpaged.io.hf.text import read_text_assets
from tests.models.helpers import config_of
from tests.support import SMOLLM

ROOT = Path(__file__).parents[1]
PAGES = [
    ROOT / "README.md",
    ROOT / "CHANGELOG.md",
    ROOT / "CONTRIBUTING.md",
    *sorted(ROOT.glob("docs/*.md")),
]
EXAMPLES = {
    f"{page.name}-{index}": code
    for page in PAGES
    for index, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text(), re.S))
}
MINE = EXAMPLES.pop("README.md-1")  # A module for the command that follows it.


@pytest.fixture(scope="module")
def small_twin(tmp_path_factory):
    """SmolLM2's tokenizer on one random layer, which compiles sooner."""
    model = jp.init_model(config_of("llama", vocab_size=49152, num_hidden_layers=1))
    model.text = read_text_assets(Files(SMOLLM))
    jp.save_model(model, folder := tmp_path_factory.mktemp("twin"))
    return folder


@pytest.mark.slow
@pytest.mark.hub
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs(name, small_twin, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(EXAMPLES[name].replace(SMOLLM, str(small_twin)), {"__name__": "__main__"})


@pytest.mark.slow
@pytest.mark.hub
def test_the_readmes_sweep_runs(small_twin, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "mine", raising=False)
    Path("mine.py").write_text(MINE)
    command = re.search(r"```sh\njaxpaged (sweep .*?)```", PAGES[0].read_text(), re.S)[1]
    smaller = ["--model", str(small_twin), "--task=fwe", "--length=300", "--rows=1"]
    assert main([*shlex.split(command.replace("\\\n", "")), *smaller]) == 0
    assert "mine:outliers" in Path("results/table.md").read_text("utf-8")
    del sys.modules["mine"]


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_asserts_what_it_shows(name):
    assert any(isinstance(node, ast.Assert) for node in ast.walk(ast.parse(EXAMPLES[name])))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_excerpts_are_current(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings], file
    for file, code in re.findall(r'```python title="(.*?)"\n(.*?)```', page.read_text(), re.S):
        assert code in next(ROOT.glob(f"jaxpaged/**/{file}")).read_text()
