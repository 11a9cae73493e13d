"""Saves at odd paths, among other savers and litter, and with no room."""

import errno
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import jaxpaged as jp
from jaxpaged.io.saved import archive, arrays
from tests.models.helpers import DATA, assert_same_model
from tests.support import engine, golden, tiny

LITTER = [".DS_Store", "Thumbs.db", "desktop.ini", "._manifest.ocdbt"]


def save(path, number):
    archive.write_archive(path, "context", {"n": number}, {"x": np.full(999, number)}, None)


@archive.despite_savers
def load(path):
    opened = archive.open_archive(path, "context")
    assert opened.arrays(2**20)["x"].tolist() == [opened.contents["n"]] * 999
    return opened.contents["n"]


def listing(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


@pytest.mark.parametrize(
    "name",
    ["[lr=3]/ctx", "a\\b", "**/what?", "my runs/é 日本", "gs:/a|b%20#{c}", "~draft", "x.__lock"],
)
def test_any_legal_path(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    for number in (1, 2):
        save(name, number)
    assert load(name) == 2
    assert os.listdir() == [Path(name).parts[0]]
    assert load(Path(name).rename("plain")) == 2


def test_a_model_through_a_link_to_an_odd_path(tmp_path):
    (tmp_path / "link").symlink_to(target := tmp_path / "[a]\\b")
    jp.save_model(tiny("llama"), tmp_path / "link")
    assert (tmp_path / "link").is_symlink()
    assert_same_model(jp.load_model(target), tiny("llama"))


@pytest.mark.parametrize("name", ["[lr=3]", "a\\b"])
def test_what_the_first_release_wrote_at_an_odd_path(tmp_path, recwarn, name):
    data = tmp_path / name / f"arrays-{'0' * 16}"
    with arrays._checkpointer() as checkpointer:
        checkpointer.save(data / "orbax", {"x": np.full(999, 7)})
    assert not (data / "orbax/manifest.ocdbt").exists()
    manifest = {"format": "jaxpaged context", "version": 1, "arrays": data.name}
    manifest |= {"files": archive._checksums(data / "orbax"), "contents": {"n": 7}}
    manifest["sha256"] = archive._digest(manifest)
    (data.parent / archive.MANIFEST).write_text(json.dumps(manifest))
    before = listing(tmp_path)
    assert load(data.parent) == 7
    assert any("no checksum" in str(x.message) for x in recwarn) == ("\\" in name)
    assert listing(tmp_path) == before


def test_litter_is_ignored_and_reading_writes_nothing(tmp_path):
    for number in (1, 2):
        for folder in [tmp_path, *filter(Path.is_dir, tmp_path.rglob("*"))]:
            for name in LITTER:
                (folder / name).write_text("litter")
        if number == 1:
            save(tmp_path, 1)
    before = listing(tmp_path)
    assert load(tmp_path) == 1
    assert listing(tmp_path) == before
    save(tmp_path, 2)
    assert load(tmp_path) == 2


def test_a_hidden_file_is_not_litter(tmp_path):
    (tmp_path / ".env").touch()
    with pytest.raises(jp.CheckpointError, match="not a saved context"):
        save(tmp_path, 1)
    assert os.listdir(tmp_path) == [".env"]


def save_and_load(path, numbers):
    for number in numbers:
        save(path, number)
        load(path)


def test_savers_and_readers_in_threads(tmp_path):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(save_and_load, [tmp_path / "new"] * 3, [[1, 2], [3, 4], [5, 6]]))
    assert load(tmp_path / "new") in (2, 4, 6)
    assert len(list(tmp_path.glob("new/arrays-*"))) == 1


def in_a_process(code, path, **options):
    command = [sys.executable, "-c", f"from tests.io.test_archive import *\n{code}", path]
    return subprocess.Popen(command, cwd=DATA.parents[1], text=True, **options)


@pytest.mark.slow
def test_savers_and_readers_in_two_processes(tmp_path):
    code = "save(sys.argv[1], 0); print(flush=True); save_and_load(sys.argv[1], range(10))"
    with in_a_process(code, tmp_path, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        save_and_load(tmp_path, range(10))
    assert (other.returncode, load(tmp_path)) == (0, 9)


def overtaken(monkeypatch, step, resave):
    """``resave`` runs once, just before that step of a read."""
    real = getattr(archive, step)

    def late(*arguments):
        monkeypatch.setattr(archive, step, real)
        resave()
        return real(*arguments)

    monkeypatch.setattr(archive, step, late)


@pytest.mark.parametrize("step", ["_checksums", "list_arrays", "read_arrays"])
def test_a_reader_that_is_overtaken_gets_the_new_save(tmp_path, monkeypatch, step):
    save(tmp_path, 1)
    overtaken(monkeypatch, step, lambda: save(tmp_path, 2))
    assert load(tmp_path) == 2


@pytest.mark.slow
def test_a_model_and_a_context_are_read_again_whole(tmp_path, monkeypatch):
    jp.save_model(tiny("llama"), tmp_path / "model")
    overtaken(monkeypatch, "read_arrays", lambda: jp.save_model(tiny("qwen2"), tmp_path / "model"))
    assert_same_model(jp.load_model(tmp_path / "model"), tiny("qwen2"))

    llm, saved = engine(), shutil.copytree(DATA / "context-v1", tmp_path / "context")
    context = llm.restore(saved)
    context.rewind(20)
    overtaken(monkeypatch, "read_arrays", lambda: context.save(saved))
    assert llm.restore(saved).token_ids == golden()["tokens"][:20].tolist()


NO_ROOM = """
import resource
noise = {name: np.random.default_rng(0).random(2**16) for name in "abc"}
save(sys.argv[1], 1)
for limit, contents in [(2**16, {}), (16, {}), (2**22, {"long": "x" * 2**23})]:
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
    try:
        archive.write_archive(sys.argv[1], "context", contents, noise, None)
    except OSError as error:
        print(error)
"""


@pytest.mark.slow
def test_a_process_with_no_room_says_so_in_a_line(tmp_path):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    said, logged = in_a_process(NO_ROOM, tmp_path, **pipes).communicate()
    assert "Traceback" not in logged and "orbax" not in logged, logged
    assert ["File too large" in x and "is kept" in x for x in said.splitlines()] == [True] * 3
    assert load(tmp_path) == 1


def test_a_full_disk_is_named(tmp_path, monkeypatch):
    def fail(*_):
        raise ValueError(f"RESOURCE_EXHAUSTED:\n[OS error 28: {os.strerror(errno.ENOSPC)}]")

    save(tmp_path, 1)
    monkeypatch.setattr(archive, "write_arrays", fail)
    with pytest.raises(OSError, match=r"^\[Errno 28\] No space left on device, so .*path$"):
        save(tmp_path, 2)
    assert (load(tmp_path), len(list(tmp_path.glob("arrays-*")))) == (1, 1)
