import json
import re
import sys
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

import jaxpaged as jp
from tests.support import SMOLLM

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def case(path):
    marks = [pytest.mark.hub] if SMOLLM in path.read_text(encoding="utf-8") else []
    return pytest.param(path, marks=marks, id=path.stem)


def test_the_notebooks_have_no_outputs_and_use_only_public_names():
    assert len(NOTEBOOKS) == 4
    for path in NOTEBOOKS:
        cells = [x for x in nbformat.read(path, 4).cells if x.cell_type == "code"]
        assert not any(cell.outputs or cell.execution_count for cell in cells), path.name
        code = "\n".join(cell.source for cell in cells)
        assert set(re.findall(r"\bjp\.(\w+)", code)) <= set(jp.__all__), path.name
        assert not re.search(r"\._[a-z]|jaxpaged\.", code), path.name


@pytest.mark.slow
@pytest.mark.parametrize("path", [case(path) for path in NOTEBOOKS])
def test_a_notebook_runs_and_draws_the_cache(path, tmp_path, monkeypatch):
    # A kernel of its own, since the user's "python3" may be another interpreter.
    kernel = tmp_path / "kernels" / "under-test"
    kernel.mkdir(parents=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    spec = {"argv": argv, "display_name": "test", "language": "python"}
    (kernel / "kernel.json").write_text(json.dumps(spec | {"env": {"PYTHONPATH": str(ROOT)}}))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    monkeypatch.delenv("MPLBACKEND", raising=False)

    notebook = nbformat.read(path, 4)
    NotebookClient(notebook, kernel_name=kernel.name, timeout=300).execute(cwd=tmp_path)
    nbformat.write(notebook, tmp_path / path.name)  # To look at, with pytest's --basetemp.
    shown = [x.get("data", {}) for cell in notebook.cells for x in cell.get("outputs", [])]
    assert any("Pages by sequence and group" in x.get("text/html", "") for x in shown)
    assert any("image/png" in x for x in shown) == (".plot(" in path.read_text(encoding="utf-8"))
