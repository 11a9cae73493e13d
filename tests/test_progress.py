"""What a waiting user sees. Each call goes on until the screen shows what is expected."""

import contextvars
import json
import multiprocessing
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import nbformat
import pytest
from nbclient import NotebookClient
from safetensors.numpy import load_file
from tqdm.std import TqdmDefaultWriteLock, tqdm

import jaxpaged as jp
from jaxpaged import activity
from jaxpaged.io.hf.source import SafetensorsSource
from jaxpaged.progress import Progress
from tests.terminal import HEIGHT, attach_terminal

ROOT = Path(__file__).parents[1]


def many_ticks():
    time.sleep(0.1)


@pytest.mark.parametrize(("show", "is_tty"), [(None, True), (True, True), (True, False)])
def test_a_long_call_shows_its_innermost_task_and_leaves_nothing(monkeypatch, show, is_tty):
    terminal = attach_terminal(monkeypatch, is_tty=is_tty)
    with Progress(show).showing():
        terminal.wait_for("working")
        with activity.doing("generating", total=8, unit="token") as task:
            with ThreadPoolExecutor() as pool:
                pool.submit(task.advance, 2)
            terminal.wait_for(r"generating: +25%.* 2/8 .*token")
            with Progress(show).showing(), activity.doing("loading"):
                assert len([x for x in terminal.wait_for(r"loading \[..:..\]\n") if x]) == 1
            task.total = 4
            terminal.wait_for(r"50%.* 2/4")
    assert not any(terminal.lines())
    assert ("\x1b" in terminal.getvalue()) == is_tty


@pytest.mark.parametrize(
    ("show", "is_tty", "delay"), [(False, True, 0), (None, False, 0), (True, True, 3600)]
)
def test_silence(monkeypatch, show, is_tty, delay):
    terminal = attach_terminal(monkeypatch, delay, is_tty)
    with Progress(show).showing(), Progress(True).showing(), activity.doing("loading", total=1):
        many_ticks()
    assert terminal.getvalue() == ""


@pytest.mark.parametrize("show", [0, 1, "yes"])
def test_other_settings_are_refused(show):
    with pytest.raises(TypeError, match="progress must be True, False or None"):
        Progress(show)


@pytest.mark.parametrize("earlier", [0, HEIGHT], ids=["top", "bottom"])
def test_a_bar_in_the_middle_of_a_streamed_line_spares_it(monkeypatch, earlier):
    terminal = attach_terminal(monkeypatch)
    terminal.write("earlier\n" * earlier)
    for piece in ("Once", " upon", " a time"):
        with Progress().showing(), activity.doing("generating"):
            terminal.wait_for("generating")
        terminal.write(piece)
    assert "\n".join(terminal.lines()).rstrip() == "earlier\n" * earlier + "Once upon a time"


def test_the_clock_moves_while_the_caller_is_blocked(monkeypatch):
    terminal = attach_terminal(monkeypatch)
    with Progress().showing():
        terminal.wait_for(r"working \[00:..\]")
        monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic: now() + 7 * 60)
        terminal.wait_for(r"working \[07:..\]")


@pytest.mark.parametrize("in_worker", [False, True])
def test_compiling_is_noticed(monkeypatch, in_worker):
    terminal = attach_terminal(monkeypatch)

    @jax.jit
    def slow_to_trace(x):
        y = jax.jit(lambda x: x + 1)(x)  # The end of an inner trace is not the end.
        many_ticks()
        terminal.wait_for("compiling")
        return y

    with Progress().showing(), activity.doing("generating"), ThreadPoolExecutor() as pool:
        if in_worker:
            pool.submit(contextvars.copy_context().run, slow_to_trace, 1).result()
        else:
            slow_to_trace(1)
        terminal.wait_for("generating")


def test_threads_share_one_line_which_outlasts_the_first_of_them(monkeypatch):
    terminal = attach_terminal(monkeypatch)
    began, finish = threading.Event(), threading.Event()

    def second():
        with Progress().showing(), activity.doing("second"):
            began.set()
            finish.wait(60)

    with ThreadPoolExecutor() as pool:
        with Progress().showing(), activity.doing("first"):
            pool.submit(second)
            began.wait(60)
            many_ticks()
            both = terminal.wait_for("first")
        terminal.wait_for("second")
        finish.set()
    assert len(list(filter(None, both))) == 1
    assert not any(terminal.lines())


def test_an_interrupt_erases_the_bar_and_the_next_call_starts_afresh(monkeypatch):
    terminal = attach_terminal(monkeypatch)
    for label in ("first", "second"):
        with pytest.raises(KeyboardInterrupt), Progress().showing(), activity.doing(label):
            terminal.wait_for(label)
            raise KeyboardInterrupt
        many_ticks()
        assert not any(terminal.lines())


@pytest.mark.filterwarnings("error::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.parametrize("show", [None, True])
def test_a_closed_or_missing_stderr_harms_no_call(monkeypatch, show):
    attach_terminal(monkeypatch).close()
    for stream in (sys.stderr, None):
        monkeypatch.setattr(sys, "stderr", stream)
        with Progress(show).showing():
            many_ticks()


def test_a_bar_leaves_the_start_method_of_multiprocessing_open(monkeypatch):
    terminal = attach_terminal(monkeypatch)
    monkeypatch.delattr(tqdm, "_lock", raising=False)  # As before a process's first bar.
    monkeypatch.delattr(TqdmDefaultWriteLock, "mp_lock", raising=False)
    monkeypatch.setattr(multiprocessing.context._default_context, "_actual_context", None)
    with Progress().showing():
        terminal.wait_for("working")
    assert multiprocessing.get_start_method(allow_none=True) is None


def test_load_model_alone_shows_how_far_it_is(monkeypatch):
    terminal, read = attach_terminal(monkeypatch), SafetensorsSource.read
    names = []

    def slow_read(source, name, rows):
        names.append(name)
        if len(names) == len(load_file(ROOT / "tests/data/llama/model.safetensors")):
            terminal.wait_for(r"loading: +[1-9]\d+%")
        return read(source, name, rows)

    monkeypatch.setattr(SafetensorsSource, "read", slow_read)
    jp.load_model(ROOT / "tests/data/llama")
    assert "loading" in terminal.getvalue() and not any(terminal.lines())


SETUP = """
import sys, time
sys.modules["ipywidgets"] = None
import jaxpaged.io.hf.hub
from jaxpaged import activity, progress
progress.DELAY = 0
"""
CELL = """
with progress.Progress().showing(), activity.doing({label!r}):
    while {label!r} not in progress._shown:
        time.sleep(0.01)
"""


def test_in_a_notebook_each_cell_has_its_own_bar_and_no_warning(tmp_path, monkeypatch):
    kernel = tmp_path / "kernels" / "under-test"
    kernel.mkdir(parents=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (kernel / "kernel.json").write_text(json.dumps({"argv": argv, "display_name": "test"}))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    labels = ["loading", "generating"]
    sources = [SETUP, *(CELL.format(label=label) for label in labels)]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, sources)))
    NotebookClient(notebook, kernel_name=kernel.name, timeout=120).execute(cwd=ROOT)

    setup, *cells = notebook.cells
    assert setup.outputs == []
    for cell, label in zip(cells, labels, strict=True):
        assert {output.name for output in cell.outputs} == {"stderr"}
        *frames, blank, end = "".join(output.text for output in cell.outputs).split("\r")
        assert frames[-1].startswith(label)
        assert blank + end == " " * len(frames[-1].rstrip())
