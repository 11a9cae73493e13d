import contextlib
import errno
import io
import json
import os
import re
import resource
import signal
import sys
import threading

import jax
import pytest

import jaxpaged as jp
from jaxpaged.cli import main
from tests.cli.test_generate import SIZES
from tests.support import LETTERS, SPECIAL, after_calls, fresh, ids, with_letters

pytestmark = pytest.mark.usefixtures("shared_engines")
PROMPTS = ["".join(LETTERS[x - 2] for x in ids(seed, 40 - 3 * seed)) for seed in range(11)]
LINES = [json.dumps({"prompt": prompt}, ensure_ascii=False) for prompt in PROMPTS[:3]]


@pytest.fixture
def command(model, tmp_path):
    def run(name, contents, *flags, output="out.jsonl"):
        data = contents if isinstance(contents, bytes) else contents.encode()
        (tmp_path / name).write_bytes(data)
        files = ["--input", str(tmp_path / name), "--output", str(tmp_path / output)]
        options = ["--model", model, "--temperature", "0", "--max-tokens", "3", "--ignore-eos"]
        return main(["generate", *files, *options, *SIZES, *flags])

    return run


def written(folder):
    return [json.loads(line) for line in (folder / "out.jsonl").read_text("utf-8").splitlines()]


def test_results_keep_the_order_and_equal_fresh_runs(command, tmp_path, capsys):
    assert command("in.txt", "\n".join(PROMPTS), "--raw") == 0
    assert [row["prompt"] for row in written(tmp_path)] == PROMPTS
    for seed, row in enumerate(written(tmp_path)):
        logits = fresh([0, *ids(seed, 40 - 3 * seed), *row["token_ids"]])
        assert row["token_ids"] == logits[-4:-1].argmax(axis=1).tolist()
        assert row["text"] == "".join(LETTERS[x - 2] for x in row["token_ids"] if x > 1)
    assert "11/11" in capsys.readouterr().err


def test_messages_and_ids_equal_the_same_prompt_as_text(command, tmp_path):
    records = [{"prompt": PROMPTS[0]}, {"messages": [{"role": "user", "content": PROMPTS[0]}]}]
    records.append({"prompt": [0, *ids(0, 40), 11]})
    records.append({"system": PROMPTS[0][:-1], "prompt": PROMPTS[0][-1]})
    assert command("in.jsonl", "\n".join(map(json.dumps, records)), "--n", "2") == 0
    rows = written(tmp_path)
    assert [(row["index"], row["sample"]) for row in rows] == [divmod(i, 2) for i in range(8)]
    assert len({row["text"] for row in rows}) == 1


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (b"{'prompt': 'a'}", "line 3 is not JSON"),
        (b'["a"]', "line 3 is not a JSON object"),
        (b'{"body": {"prompt": "a", "echo": true}}', "line 3: echo=True is not supported"),
        (b'{"body": {"prompt": "a", "stop_token_ids": [256]}}', "line 3: "),
        (b'{"prompt": "a", "messages": []}', "line 3 needs just one of"),
        (b'{"prompt": ""}', 'line 3 has a "prompt"'),
        (b'{"messages": "a"}', 'line 3 has a "messages"'),
        (b'{"messages": [{"role": "user"}]}', "line 3: "),
        (b'{"prompt": [256]}', "line 3: the prompt has the token id 256"),
        (json.dumps({"prompt": LETTERS[0] * 400}).encode(), "line 3: the prompt has 402 tokens"),
        (b'{"prompt": ' + b"[" * 40 + b"]" * 40 + b"}", "line 3 is nested more than 32"),
        (b"[" * 200_000, "line 3 is nested more than 32"),
        ('{"prompt": "é"}'.encode("cp1252"), "save it as UTF-8"),
        ('{"prompt": "a"}'.encode("utf-16-le"), "save it as UTF-8"),
        (b'{"prompt": [3], "tools": [{"name": "f"}]}', 'line 3 has "tools", which need'),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_line_is_named_before_any_work(command, tmp_path, capsys, last, message):
    (tmp_path / "out.jsonl").write_text("earlier results")
    assert command("in.jsonl", LINES[0].encode() + b"\n\n" + last, "--overwrite") == 1
    [error] = capsys.readouterr().err.splitlines()
    assert message in error
    assert (tmp_path / "out.jsonl").read_text() == "earlier results"


@pytest.mark.parametrize(
    ("record", "field"),
    [('{"prompt": "a", "system": "s"}', "system"), ('{"text": "a", "tools": [{}]}', "tools")],
)
def test_what_raw_would_drop_is_refused(command, capsys, record, field):
    assert command("in.jsonl", record, "--raw") == 1
    assert re.search(f'line 1 has (a )?"{field}".*chat template', capsys.readouterr().err)


@pytest.fixture
def submitted(monkeypatch):
    prompts, submit = [], jp.LLM.submit

    def noting(llm, prompt, *arguments, **keywords):
        prompts.append(prompt)
        return submit(llm, prompt, *arguments, **keywords)

    monkeypatch.setattr(jp.LLM, "submit", noting)
    return prompts


@pytest.fixture
def ctrl_c():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    signal.signal(signal.SIGINT, before)


def test_a_long_file_is_read_as_needed_and_ctrl_c_loses_no_result(
    command, tmp_path, monkeypatch, submitted, ctrl_c
):
    flushed = []

    def interrupt():
        flushed.extend(written(tmp_path))
        ctrl_c()

    after_calls(monkeypatch, "decode", 20, interrupt)
    # Only the second prompt goes on for long, so the results after it have to wait.
    stop = int(fresh([0, 5])[-1].argmax())
    lines = [LETTERS[3], LETTERS[4], *[LETTERS[3]] * 1_998]
    flags = ["--raw", "--max-tokens", "200", "--stop-token-ids", f"{stop}"]
    assert command("in.txt", "\n".join(lines), *flags) == 130
    assert [row["index"] for row in flushed] == [0]
    indices = [row["index"] for row in written(tmp_path)]
    assert 8 < len(indices) < len(submitted) <= len(indices) + 9
    assert indices == [0, *range(2, len(indices) + 1)]


def test_settings_count_only_in_a_batch_line(command, tmp_path):
    chat = {"messages": [{"role": "user", "content": PROMPTS[0]}], "max_completion_tokens": 1}
    completion = {"prompt": PROMPTS[0], "n": 2, "logit_bias": {"9": 100}, "logprobs": 1}
    records = [{"prompt": PROMPTS[0], "max_tokens": 1}, {"custom_id": "a", "body": chat}]
    assert command("in.json", json.dumps([*records, {"body": completion}])) == 0
    plain, short, *biased = written(tmp_path)
    assert (len(plain["token_ids"]), plain["extra"]) == (3, {"max_tokens": 1})
    assert (short["token_ids"], short["extra"]) == (plain["token_ids"][:1], {"custom_id": "a"})
    assert "message" not in short
    assert [row["token_ids"] for row in biased] == [[9] * 3] * 2
    assert list(biased[0]["top_logprobs"][0]) == [str(fresh([0, *ids(0, 40)])[-1].argmax())]


@pytest.mark.filterwarnings("ignore:.*does not read tools")
def test_a_prompt_with_tools_gets_its_reply_as_a_message(command, tmp_path):
    record = {"messages": [{"role": "user", "content": PROMPTS[0]}]}
    record["tools"] = [{"type": "function", "function": {"name": "f"}}]
    assert command("in.json", json.dumps([record])) == 0
    [row] = written(tmp_path)
    assert row["message"] == {"role": "assistant", "content": row["text"]}


def test_the_conversation_flags_reach_the_template(command, tmp_path):
    folder = with_letters(tmp_path)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    config["chat_template"] = (
        "{{ bos_token }}{{ tools[0].function.name }}{{ mood }}"
        "{% for m in messages %}{{ m.content }}{% endfor %}"
        "{% if add_generation_prompt %}" + LETTERS[9] + "{% endif %}"
    )
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    (tools := tmp_path / "tools.json").write_text(json.dumps([{"name": LETTERS[1]}]))
    turns = [{"from": "human", "value": LETTERS[4]}, {"from": "gpt", "value": LETTERS[5]}]
    records = [{"conversations": turns}, {"conversations": turns, "tools": [{"name": LETTERS[2]}]}]
    flags = ["--model", str(folder), "--chat-template-kwargs", json.dumps({"mood": LETTERS[3]})]
    flags += ["--logprobs", "0", "--overwrite"]
    for more, last in [
        (["--tools", str(tools)], 11),
        (["--tools", tools.read_text(), "--continue-final-message"], 7),
    ]:
        assert command("in.json", json.dumps(records), *flags, *more) == 0
        for tool, row in zip((3, 4), written(tmp_path), strict=True):
            expected = jax.nn.log_softmax(fresh([0, tool, 5, 6, last])[-1])
            assert row["token_ids"][0] == expected.argmax()
            assert row["logprobs"][0] == pytest.approx(float(expected.max()), abs=1e-4)
            assert ("reference" in row) == (last == 11)


def test_special_tokens_can_be_shown(command, tmp_path):
    flags = ["--logit-bias", '{"1": 100}', "--no-skip-special-tokens"]
    assert command("in.txt", PROMPTS[0], *flags) == 0
    assert written(tmp_path)[0]["text"] == SPECIAL["eos_token"] * 3


FOUR = "in.txt", "\n".join(PROMPTS[:4]), "--raw", "--n", "2"


def test_resuming_repeats_no_finished_prompt_and_gives_the_whole_run(command, tmp_path, submitted):
    assert command(*FOUR, "--resume") == 0
    whole = (out := tmp_path / "out.jsonl").read_bytes()
    lines = whole.splitlines(keepends=True)
    for earlier, redone in [
        ([*lines[:2], *lines[6:], lines[2], lines[3][:45]], [1, 2]),
        ([*lines[:5], lines[5].rstrip()], [3]),
        ([*lines[4:], *lines[:4]], []),
    ]:
        out.write_bytes(b"".join(earlier))
        submitted.clear()
        assert command(*FOUR, "--resume") == 0
        assert (submitted, out.read_bytes()) == ([PROMPTS[i] for i in redone], whole)
    assert sorted(os.listdir(tmp_path)) == ["in.txt", "out.jsonl"]


def answer(index=0, sample=0, prompt=PROMPTS[0]):
    line = {"index": index, "sample": sample, "prompt": prompt, "finish_reason": "length"}
    return json.dumps(line) + "\n"


@pytest.mark.parametrize(
    ("earlier", "flags", "message"),
    [
        (answer() + answer(1), [], "line 2 answers another prompt than"),
        (answer(4), [], "line 1 has index 4, for 4 prompts"),
        (answer(sample=2), [], "line 1 has sample 2, which is not asked for"),
        (answer() * 2, [], "line 2 has sample 0 of its prompt again"),
        (answer().replace("{", '{"settings": 1, '), [], "line 1 is not a result"),
        ("my notes", [], "line 1 is not a result"),
        ('{"index": 0}', [], "line 1 is not a result"),
        (answer()[:20] + "\n" + answer(), [], "line 1 is not a result"),
        (answer() + answer()[:20], ["--max-len", "8"], "max_len is 8"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*no settings to compare")
def test_a_refused_resume_leaves_the_output(command, tmp_path, capsys, earlier, flags, message):
    (tmp_path / "out.jsonl").write_text(earlier)
    assert command(*FOUR, "--resume", *flags) == 1
    assert message in capsys.readouterr().err
    assert (tmp_path / "out.jsonl").read_text() == earlier


def test_a_full_disk_keeps_the_lines_and_can_be_resumed(command, tmp_path, capsys):
    assert command(*FOUR) == 0
    whole = (out := tmp_path / "out.jsonl").read_bytes()
    lines = whole.splitlines(keepends=True)
    room, limits = len(whole) // 2 + 30, resource.getrlimit(resource.RLIMIT_FSIZE)
    shuffled = b"".join(lines[::-1])
    for earlier, kept in [(lines[0], whole[:room]), (shuffled, shuffled)]:
        out.write_bytes(earlier)
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            status = command(*FOUR, "--resume")
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert (status, out.read_bytes()) == (1, kept)
        assert f"{out}: {os.strerror(errno.EFBIG)}" in capsys.readouterr().err
        assert (command(*FOUR, "--resume"), out.read_bytes()) == (0, whole)


def test_a_stdout_that_is_not_utf8(model, tmp_path, monkeypatch):
    (source := tmp_path / "in.jsonl").write_text(json.dumps({"prompt": PROMPTS[0], "id": "é🙂"}))
    options = ["--model", model, "--max-tokens", "1", "--logit-bias", '{"2": 100}', *SIZES]
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(data := io.BytesIO(), "cp1252"))
    assert main(["generate", PROMPTS[0], *options]) == 0
    assert main(["generate", "--input", str(source), *options]) == 0
    text, line = data.getvalue().splitlines()
    assert text == rb"\u0100"
    assert (json.loads(line)["text"], json.loads(line)["extra"]) == (LETTERS[0], {"id": "é🙂"})


@pytest.mark.parametrize("arguments", [[PROMPTS[0]], ["--input", "in.txt", "--no-progress"]])
def test_a_closed_pipe_is_quiet(model, tmp_path, monkeypatch, capsys, arguments):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.txt").write_text("\n".join(PROMPTS))
    reader, writer = os.pipe()
    os.close(reader)
    # Closing it flushes, as Python does when it exits, and that must not raise either.
    with open(writer, "w", encoding="utf-8") as pipe, contextlib.redirect_stdout(pipe):
        status = main(["generate", "--model", model, *SIZES, *arguments, "--max-tokens", "2"])
    assert (status, capsys.readouterr().err) == (141, "")
