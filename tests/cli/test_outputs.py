"""No output is lost, and none holds answers of two runs."""

import json
import os
import shutil
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file

import jaxpaged as jp
from jaxpaged.cli import main, resume
from jaxpaged.cli.run_settings import RunSettings
from tests.cli.test_generate import SIZES
from tests.support import LETTERS, engine

PROMPTS = [LETTERS[3] * 5, LETTERS[4] * 9]


def double_a_weight(folder):
    tensors = load_file(folder / "model.safetensors")
    name = min(x for x in tensors if "down_proj" in x)
    (folder / "model.safetensors").unlink()
    save_file(tensors | {name: tensors[name] * 2}, folder / "model.safetensors")


@pytest.fixture
def command(model, shared_engines, tmp_path, monkeypatch):
    def run(*more, output="out.jsonl"):
        files = ["--input", "in.txt", *(["--output", output] if output else [])]
        options = ["--model", model, "--temperature", "0", "--max-tokens", "3", "--ignore-eos"]
        return main(["generate", *files, *options, *SIZES, *more])

    monkeypatch.chdir(tmp_path)
    Path("in.txt").write_text("\n".join(PROMPTS), "utf-8")
    return run


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


def rows(text):
    return [json.loads(line) for line in text.splitlines()]


def test_a_file_with_anything_in_it_is_replaced_only_when_asked(command, out, capsys):
    out.touch()
    assert command() == 0
    for earlier in (answers := out.read_bytes(), b"my notes"):
        out.write_bytes(earlier)
        assert (command(), out.read_bytes()) == (1, earlier)
        assert "--resume, replace it with --overwrite" in capsys.readouterr().err
        assert (command("--overwrite"), out.read_bytes()) == (0, answers)
    with pytest.raises(SystemExit):
        command("--overwrite", "--resume")
    assert sorted(os.listdir()) == ["in.txt", "out.jsonl"]


@pytest.mark.parametrize("flag", ["--overwrite", "--resume"])
@pytest.mark.parametrize("name", ["in.txt", "tools.json", "config.json", "m.gguf", "mine.py"])
def test_a_file_that_is_read_is_never_the_output(command, capsys, name, flag):
    for path in (Path("tools.json"), Path(name)):
        path.write_text("[]")
    Path("link").symlink_to(name)
    for output in (name, "link"):
        assert command(flag, "--tools", "tools.json", output=output) == 1
        error = capsys.readouterr().err
        assert "is the input file" in error or "a model's or a policy's file" in error
    assert Path(name).read_text() == "[]"


def test_stdout_is_never_the_input(command, capsys):
    saved = os.dup(1)
    with open("in.txt", "ab") as file:
        os.dup2(file.fileno(), 1)
    try:
        assert command(output=None) == 1
    finally:
        os.dup2(saved, 1)
        os.close(saved)
    assert "is the input file in.txt" in capsys.readouterr().err


def test_pipes_devices_and_descriptors_are_added_to(command, out, capsys):
    assert (command(output=os.devnull), command("--resume", output=os.devnull)) == (0, 1)
    assert "--resume cannot read" in capsys.readouterr().err
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        assert command(output="pipe") == 0
        piped = reader.read()
    assert [row["prompt"] for row in rows(piped)] == PROMPTS
    out.write_text("a log\n")
    with out.open("ab") as file:  # As after `3>> out.jsonl`.
        assert command(output=f"/dev/fd/{file.fileno()}") == 0
    assert out.read_bytes() == b"a log\n" + piped


def test_a_second_command_is_refused_until_the_first_has_sorted(command, out, monkeypatch, capsys):
    assert command() == 0
    first, second = (whole := out.read_bytes()).splitlines(keepends=True)
    out.write_bytes(second)
    Path("link").symlink_to(out)
    restore_order, statuses = resume.EarlierOutput.restore_order, []

    def beside_others(earlier):
        monkeypatch.setattr(resume.EarlierOutput, "restore_order", restore_order)
        assert out.read_bytes() == second + first
        statuses.append(command("--resume"))
        restore_order(earlier)
        statuses.extend([command("--overwrite"), command("--resume", output="link")])

    monkeypatch.setattr(resume.EarlierOutput, "restore_order", beside_others)
    assert (command("--resume"), statuses, out.read_bytes()) == (0, [1] * 3, whole)
    assert capsys.readouterr().err.count("another command is writing") == 3
    Path(".out.jsonl.lock").touch()  # As a killed command leaves it.
    assert command("--resume") == 0


@pytest.fixture
def half(command, out):
    """Leaves the first answer in the output, and gives both."""
    assert command() == 0
    whole = out.read_bytes()
    out.write_bytes(whole.splitlines(keepends=True)[0])
    return whole


def test_a_resume_under_other_flags_is_refused(command, out, half, capsys):
    for earlier in (out.read_bytes(), half):  # Even if there is nothing left to answer.
        out.write_bytes(earlier)
        for more, named in [
            ("--raw", "--raw was unset and is true"),
            ("--max-tokens 4 --seed 0", "--max-tokens was 3 and is 4; --seed was unset and is 0"),
            ("--temperature 1", "--temperature was 0.0 and is unset"),
            ('--logit-bias {"3":1}', "--logit-bias was"),
            ("--logprobs 0", "--logprobs was"),
            ('--chat-template-kwargs {"a":1}', "--chat-template-kwargs was"),
        ]:
            assert (command("--resume", *more.split()), out.read_bytes()) == (1, earlier)
            assert named in capsys.readouterr().err


def edit(name, **changes):
    def change(folder):
        path = folder / name
        path.write_text(
            json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes)
        )

    return change


def test_a_resume_under_another_checkpoint_is_refused(command, model, out, half, capsys):
    shutil.copytree(model, other := out.with_name("other"))
    double_a_weight(other)
    edit("tokenizer_config.json", chat_template="{{ messages[0].content }}", bos_token=None)(other)
    edit("generation_config.json", eos_token_id=[9], top_k=5)(other)
    earlier = out.read_bytes()
    assert (command("--resume", "--model", str(other)), out.read_bytes()) == (1, earlier)
    error = capsys.readouterr().err
    for named in ("the model (", "the tokenizer", "the chat template", "end tokens", "--top-k"):
        assert named in error


def test_a_resume_takes_what_changes_no_answer(command, model, out, half):
    shutil.copytree(model, moved := out.with_name("moved"))
    more = ["--model", str(moved), "--no-progress", "--no-prefix-cache", "--top-p", "1", "--n", "2"]
    assert command("--resume", *more) == 0
    assert [row for row in rows(out.read_bytes()) if not row["sample"]] == rows(half)
    assert len(rows(out.read_bytes())) == 4


def test_an_output_with_no_settings_resumes_whole(command, out, half):
    first, second = rows(half)
    del first["settings"]
    out.write_text(json.dumps(first) + "\n")
    with pytest.warns(UserWarning, match="1 answers with no settings"):
        assert command("--resume") == 0
    assert rows(out.read_bytes()) == [first, second]
    assert command("--resume", "--raw") == 1  # The line that was added has them.


def differences(earlier, now, length=5):
    before, after = (RunSettings(engine(**options), False, {}, {}) for options in (earlier, now))
    return [x.split(" was ")[0] for x in after.differences(before.for_length(length), length)]


def test_the_engines_settings_count_if_they_change_an_answer():
    roomy = {"num_pages": 99, "max_seqs": 2, "page_size": 8, "retention": jp.KeepAll()}
    assert differences({}, roomy) == []
    lossy = {"kv_dtype": "float16", "retention": {"global": jp.SinkWindow(4, 32)}}
    assert differences({}, lossy) == ["--kv-dtype", "--retention", "--page-size"]
    short, long = {"max_len": 12}, {"max_len": 20}
    assert differences(short, long, 11) == []
    assert differences(short, long, 12) == differences(long, short, 13) != []


def test_a_policy_of_ones_own_counts_by_what_it_computes():
    def run(retention, now):
        nonlocal period
        period = now
        return RunSettings(engine(retention=retention), False, {}, {}).for_length(5)

    period = 0
    by_page = jp.TopPages(4, lambda pages: pages.starts % period)
    for own in (jp.TopTokens(8, lambda tokens: tokens.positions % period), {"global": by_page}):
        assert run(own, 500) == run(own, 500) != run(own, 600)
