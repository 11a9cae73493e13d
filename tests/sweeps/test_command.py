"""`jaxpaged sweep` in one process."""

import socket
from pathlib import Path

import pytest

import jaxpaged as jp
from jaxpaged.cli import flags, main
from tests.sweeps.helpers import FLAGS, KEY_DIFF, lines_in, row, write_rows

ROWS = [row(0), row(1, task="vt")]
MINE = """import jaxpaged as jp
def factory(keep): return jp.TopTokens(keep, jp.scores.KeyDiff())
"""


@pytest.fixture
def command(byte_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    write_rows(Path("rows.jsonl"), ROWS)
    write_rows(Path("lacking.jsonl"), [{"context": "a"}])
    return lambda *more: main(["sweep", "--model", byte_model, "--output", "out", *more])


def test_it_prints_the_table_and_writes_what_the_function_gives(command, llm, capsys):
    Path("swept.py").write_text(MINE)
    methods = [KEY_DIFF, "swept:factory"]
    given = ["--data", "rows.jsonl", "--keep", "0.5, 20", *(f"--method={x}" for x in methods)]
    assert command(*given, *FLAGS[:-1]) == 0
    printed, want = capsys.readouterr(), jp.sweep(llm, methods, [0.5, 20], ROWS)
    assert (printed.out, lines_in(Path("out"))) == (f"{want}\n", want.lines)
    assert "10/10" in printed.err


@pytest.mark.slow
def test_formats_can_be_added_to_a_folder_and_go_with_every_kind_of_method(command):
    write_rows(Path("rows.jsonl"), [row(answer=[" so"], task="loss", max_new_tokens=0)])
    given = ["--data", "rows.jsonl", "--method", "SinkWindow(4, 16)", *FLAGS]
    assert command(*given) == 0
    earlier = lines_in(Path("out"))
    assert command(*given, "--kv-dtype", '{"keys": "int8", "values": "int4"}') == 0
    full, window, narrow, both = lines = lines_in(Path("out"))
    assert lines[:2] == earlier
    assert both["method"] == "SinkWindow(4, 16) in int8/int4"
    assert narrow["nbytes"] / full["nbytes"] == both["nbytes"] / window["nbytes"] == 56 / 256
    assert full["kl"] < 1e-9 < narrow["kl"] < both["kl"]


@pytest.mark.filterwarnings("ignore:.*too long")
def test_a_failed_row_gives_status_1_after_the_others_ran(command, capsys):
    write_rows(Path("rows.jsonl"), [row(0, "?" * 300), row(1)])
    assert command("--data", "rows.jsonl", *FLAGS) == 1
    assert "The first is full cache on row 0 of quiz" in capsys.readouterr().err
    assert ["error" in x for x in lines_in(Path("out"))] == [True, False]


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("--task niah", "no generated task is named 'niah'"),
        ("--length 5000", "the length is 5,000, but the model knows 4,096 positions"),
        ("--task cwe --length 200", "the task cwe does not fit a length of 200"),
        ("--rows 0", "--rows"),
        ("--data lacking.jsonl", 'line 1 lacks the field "question"'),
        ("--data rows.jsonl --max-len 32", "no row fits the model"),
        ("--method TopTokens(keep", "'TopTokens(keep' is not a policy"),
        ("--kv-dtype int8,int3", "the KV dtype cannot be 'int3'"),
        ("--workers 2", "give --ray too"),
        ("--ray 127.0.0.1:{port}", "cannot reach the Ray cluster at 127.0.0.1:"),
        ("--ray locl", "give local, auto, HOST:PORT"),
    ],
)
def test_bad_input_is_refused_before_the_model_loads(command, capsys, monkeypatch, given, message):
    monkeypatch.setattr(flags, "load", lambda *_, **__: pytest.fail("the model was loaded"))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert command(*given.format(port=deaf.getsockname()[1]).split()) == 1
    assert message in capsys.readouterr().err
    assert not Path("out").exists()
