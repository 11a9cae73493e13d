"""The notebooks run, and are stored with their outputs. To renew: python -m tests.test_notebooks"""

import json
import os
import re
import sys
import tempfile
from pathlib import Path
from unittest import mock

import nbformat
import pytest
from nbclient import NotebookClient

import jaxpaged as jp
from tests.support import SMOLLM

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted((ROOT / "notebooks").glob("*.ipynb"))


def case(path):
    marks = [pytest.mark.hub] if SMOLLM in path.read_text(encoding="utf-8") else []
    marks += [pytest.mark.long] * (path.stem >= "3")
    return pytest.param(path, marks=marks, id=path.stem)


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def run(path, folder):
    """The notebook with new outputs, less the progress lines and warnings on stderr."""
    # A kernel of its own, since the user's "python3" may be another interpreter.
    kernel = folder / "kernels" / "under-test"
    kernel.mkdir(parents=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    spec = {"argv": argv, "display_name": "test", "language": "python"}
    (kernel / "kernel.json").write_text(json.dumps(spec | {"env": {"PYTHONPATH": str(ROOT)}}))

    notebook = nbformat.read(path, 4)
    metadata = notebook.metadata.copy()
    options = {"timeout": 300, "record_timing": False, "coalesce_streams": True}
    with mock.patch.dict(os.environ, JUPYTER_PATH=str(folder)):
        os.environ.pop("MPLBACKEND", None)
        NotebookClient(notebook, kernel_name=kernel.name, **options).execute(cwd=folder)
    notebook.metadata = metadata
    for cell in code_cells(notebook):
        cell.outputs = [x for x in cell.outputs if x.get("name") != "stderr"]
    return notebook


def assert_draws_the_cache(notebook):
    cells = code_cells(notebook)
    shown = [x.get("data", {}) for cell in cells for x in cell.outputs]
    keeps = any(".kept(" in cell.source for cell in cells)
    label = "Kept tokens by layer and head" if keeps else "Pages by sequence and group"
    assert any(label in x.get("text/html", "") for x in shown)
    assert any("image/png" in x for x in shown) == any(".plot(" in cell.source for cell in cells)


def test_the_notebooks_use_only_public_names():
    assert len(NOTEBOOKS) == 6
    for path in NOTEBOOKS:
        code = "\n".join(cell.source for cell in code_cells(nbformat.read(path, 4)))
        assert set(re.findall(r"\bjp\.(\w+)", code)) <= set(jp.__all__), path.name
        assert not re.search(r"\._[a-z]|jaxpaged\.", code), path.name


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_a_notebook_is_stored_with_the_clean_outputs_of_one_run(path):
    notebook = nbformat.read(path, 4)
    cells = code_cells(notebook)
    assert [cell.execution_count for cell in cells] == list(range(1, len(cells) + 1))
    assert_draws_the_cache(notebook)
    for output in (x for cell in cells for x in cell.outputs):
        assert output.output_type != "error" and output.get("name") != "stderr"
        text = output.get("text") or output.data["text/plain"]
        assert not re.search(r"\r|Warning|/\w+/\w+", text)
    assert path.stat().st_size < 200_000


@pytest.mark.slow
@pytest.mark.parametrize("path", [case(path) for path in NOTEBOOKS])
def test_a_notebook_runs_and_draws_the_cache(path, tmp_path):
    assert_draws_the_cache(run(path, tmp_path))


if __name__ == "__main__":
    for path in map(Path, sys.argv[1:] or NOTEBOOKS):
        with tempfile.TemporaryDirectory() as folder:
            nbformat.write(run(path, Path(folder)), path)
