"""A user's code runs in a process that cannot see their folder, as on another node."""

import importlib
import pickle
import shutil
import subprocess
import sys

import pytest

from jaxpaged.workers import actors
from jaxpaged.workers.own_code import SentSources, own_modules

FILES = {
    "sent.py": "import sent_parts.cached\nFIRST = int(open('number').read())\n"
    "def total():\n    import sent_late\n    return FIRST + sent_parts.cached.ten() + sent_late.N",
    "sent_parts/cached.py": "import functools\n@functools.cache\ndef ten(): return 10",
    "sent_late.py": "N = 100",
    "number": "1",
}
WORKER = """import pickle, sys
from jaxpaged.workers.actors import _Actor
print(_Actor(*pickle.load(sys.stdin.buffer)).call(str))"""


@pytest.mark.slow
def test_modules_go_with_their_values_and_those_imported_beside(tmp_path, monkeypatch):
    (folder := tmp_path / "project").joinpath("sent_parts").mkdir(parents=True)
    for name, text in FILES.items():
        (folder / name).write_text(text)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.chdir(folder)
    total = importlib.import_module("sent").total
    assert total() == 111
    modules = own_modules(["sent", "numpy"])
    assert {x.__name__ for x in modules} == {"sent", "sent_parts", "sent_late"}
    sent = pickle.dumps((actors._with_own_code(total, modules), SentSources(modules)))
    monkeypatch.chdir(tmp_path)
    shutil.rmtree(folder)
    assert subprocess.check_output([sys.executable, "-c", WORKER], input=sent).strip() == b"111"
