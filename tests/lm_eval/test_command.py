import errno
import json
import os
import sys

import pytest

from jaxpaged.cli import flags, main
from tests.lm_eval import local
from tests.lm_eval.test_harness import GOLDEN

SIZES = ["--num-pages=24", "--max-seqs=4", "--max-contexts=16", "--chunk-size=32", "--max-len=96"]
POLICY = "TopTokens(24, KeyDiff())"


def run(checkpoint, *more):
    usual = ["--model", checkpoint, "--include-path", local.TASKS, "--tasks", "local_choices"]
    return main(["eval", *SIZES, *map(str, (*usual, *more))])


def scores(rows):
    return [score for _, (score, _) in rows]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:some contexts lose")
def test_one_flag_scores_a_policy_and_records_it(checkpoint, tmp_path, capsys):
    def results(*more):
        chat = ["--apply-chat-template", "--system-instruction", "Say."]
        chat += ["--chat-template-kwargs", json.dumps(local.VARIABLES)]
        assert run(checkpoint, *chat, "--log-samples", "--output", path, *more) == 0
        assert "|local_choices|" in capsys.readouterr().out
        written = json.loads(path.read_text())
        by_request = [x for sample in written["samples"]["local_choices"] for x in sample["resps"]]
        return written["config"], [score for [(score, _)] in by_request]

    path, want = tmp_path / "out.json", scores(GOLDEN["chat"]["local_choices"])
    config, got = results()
    assert got == pytest.approx(want, rel=1e-5, abs=1e-3)
    assert (config["system_instruction"], config["chat_template_kwargs"]) == (
        "Say.",
        local.VARIABLES,
    )
    config, got = results("--retention", POLICY, "--limit", 1, "--overwrite")
    assert min(abs(a - b) for a, b in zip(got, want[:4], strict=True)) > 0.01
    assert "TopTokens(budget=24, score=KeyDiff()" in config["settings"]["retention"]["global"]
    assert os.listdir(tmp_path) == ["out.json"]
    assert not {"torch", "transformers"} & set(sys.modules)


@pytest.mark.slow
def test_a_failure_leaves_an_earlier_output(checkpoint, tmp_path, monkeypatch, capsys):
    def full_disk(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (path := tmp_path / "out.json").write_text("earlier")
    into = "--output", path, "--overwrite"
    assert run(checkpoint, *into, "--tasks", "local_rolling", "--retention", POLICY) == 1
    assert "the perplexity task local_rolling" in capsys.readouterr().err
    monkeypatch.setattr(os, "fsync", full_disk)
    assert run(checkpoint, *into, "--limit", 1, "--num-fewshot", 0, "--seed", 3) == 1
    printed = capsys.readouterr()
    assert "|local_choices|" in printed.out and "No space left" in printed.err
    assert (path.read_text(), os.listdir(tmp_path)) == ("earlier", ["out.json"])


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (["--include-path", "missing"], "must be a folder"),
        (["--output", "missing/out.json"], "a folder that exists"),
        (["--output", "missing/../broken.yaml"], "a folder that exists"),
        (["--output", "pipe"], "an ordinary file"),
        (["--output", "dangling"], "a folder that exists"),
        (["--output", "broken.yaml"], "--overwrite"),
        (["--log-samples"], "give --output"),
        (["--limit", "0"], "--limit must be"),
        (["--num-fewshot", "-1"], "--num-fewshot must be"),
        (["--chat-template-kwargs", "{}"], "give --apply-chat-template"),
        pytest.param(
            ["--include-path", ".", "--tasks", "broken"],
            "cannot load the task broken",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_bad_input_is_one_line_before_the_model_loads(more, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(flags, "load")
    os.mkfifo("pipe")
    os.symlink("missing/out.json", "dangling")
    (tmp_path / "broken.yaml").write_text("task: broken\ncustom_dataset: !function gone.load\n")
    assert run("unread", *more) == 1
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line


@pytest.mark.slow
def test_a_group_of_one_s_own_can_hold_the_harness_s_tasks(
    checkpoint, tmp_path, monkeypatch, capsys
):
    # The local tasks stand in for its own, which take half a minute to list, and need the hub.
    monkeypatch.setattr("lm_eval.tasks.manager.__file__", str(local.TASKS / "manager.py"))
    (tmp_path / "mine.yaml").write_text(
        "group: mine\ntask: [local_choices]\naggregate_metric_list: [{metric: acc}]\n"
    )
    assert (
        run(checkpoint, "--include-path", tmp_path, "--tasks", "mine,local_p*", "--limit", 1) == 0
    )
    table = capsys.readouterr().out
    assert all(x in table for x in ("- local_choices", "|local_pairs", "|Groups"))
    monkeypatch.delattr(flags, "load")
    assert run(checkpoint, "--include-path", tmp_path, "--tasks", "mine,local_choice") == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "no task is named 'local_choice': try local_choices" in line


@pytest.mark.slow
def test_a_task_gets_the_model_s_name_and_the_metadata(tmp_path, capsys):
    (tmp_path / "sized.py").write_text(
        "def load(pretrained, lengths, **_):\n    raise KeyError(pretrained, lengths)"
    )
    (tmp_path / "sized.yaml").write_text("task: sized\ncustom_dataset: !function sized.load\n")
    metadata = "--metadata", '{"lengths": [8]}'
    assert run("a/b", "--include-path", tmp_path, "--tasks", "sized", *metadata) == 1
    assert "('a/b', [8])" in capsys.readouterr().err


def test_a_missing_extra_is_one_line(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    assert run("unread") == 1
    [line] = capsys.readouterr().err.splitlines()
    assert "jaxpaged[eval]" in line
