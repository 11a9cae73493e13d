import json

import pytest

from jaxpaged.cli import generate, main
from jaxpaged.engine import programs
from jaxpaged.io import prompt_file
from tests.cli.test_generate import SIZES
from tests.support import LETTERS, fresh, ids, with_letters

PROMPTS = ["".join(LETTERS[x - 2] for x in ids(seed, 40 - 3 * seed)) for seed in range(11)]
LINES = [json.dumps({"prompt": prompt}, ensure_ascii=False) for prompt in PROMPTS[:3]]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return str(with_letters(tmp_path_factory.mktemp("model")))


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
    assert command("in.jsonl", "\n".join(map(json.dumps, records)), "--n", "2") == 0
    rows = written(tmp_path)
    assert [(row["index"], row["sample"]) for row in rows] == [divmod(i, 2) for i in range(6)]
    assert len({row["text"] for row in rows}) == 1


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("in.jsonl", "\ufeff" + "\r\n".join(LINES) + "\r\n"),
        ("IN.JSONL", "\n\n" + "\n  \n".join(LINES)),
        ("in.jsonl", "\n".join(line[:-1] + ', "id": 7, "messages": null}' for line in LINES)),
        ("in.txt", "\ufeff" + " \r\n\r\n".join(PROMPTS[:3])),
    ],
)
def test_files_as_people_save_them(tmp_path, name, contents):
    (tmp_path / name).write_bytes(contents.encode())
    records = [record for _, record in prompt_file.read_prompts(tmp_path / name)]
    assert records == [{"prompt": prompt} for prompt in PROMPTS[:3]]


@pytest.mark.parametrize(
    ("last", "message"),
    [
        (b"{'prompt': 'a'}", "line 3 is not JSON"),
        (b'["a"]', "line 3 needs just one of"),
        (b'{"prompt": "a", "messages": []}', "line 3 needs just one of"),
        (b'{"prompt": ""}', 'line 3 has a "prompt"'),
        (b'{"messages": "a"}', 'line 3 has a "messages"'),
        (b'{"messages": [{"role": "user"}]}', "line 3: "),
        (b'{"prompt": [256]}', "line 3: it has the token id 256"),
        (json.dumps({"prompt": LETTERS[0] * 400}).encode(), "line 3: it has 402 tokens"),
        (b'{"prompt": ' + b"[" * 40 + b"]" * 40 + b"}", "line 3 is nested more than 32"),
        (b"[" * 200_000, "line 3 is nested more than 32"),
        ('{"prompt": "é"}'.encode("cp1252"), "save it as UTF-8"),
        ('{"prompt": "a"}'.encode("utf-16-le"), "save it as UTF-8"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_line_is_named_before_any_work(command, tmp_path, capsys, last, message):
    (tmp_path / "out.jsonl").write_text("earlier results")
    assert command("in.jsonl", LINES[0].encode() + b"\n\n" + last) == 1
    [error] = capsys.readouterr().err.splitlines()
    assert message in error
    assert (tmp_path / "out.jsonl").read_text() == "earlier results"


@pytest.mark.parametrize("output", ["in.txt", "link.txt"])
def test_the_output_never_overwrites_the_input(command, tmp_path, capsys, output):
    (tmp_path / "link.txt").symlink_to(tmp_path / "in.txt")
    assert command("in.txt", "hello", output=output) == 1
    assert "is the input file" in capsys.readouterr().err
    assert (tmp_path / "in.txt").read_text() == "hello"


def test_a_long_file_is_read_as_needed_and_ctrl_c_loses_no_result(command, tmp_path, monkeypatch):
    decode, encode, seen = programs.decode, generate._encode, {"steps": 0, "reads": 0}

    def interrupting(*arguments):
        seen["steps"] += 1
        if seen["steps"] == 9:
            seen["flushed"] = written(tmp_path)
            raise KeyboardInterrupt
        return decode(*arguments)

    def counting(*arguments):
        seen["reads"] += 1
        return encode(*arguments)

    monkeypatch.setattr(programs, "decode", interrupting)
    monkeypatch.setattr(generate, "_encode", counting)
    # Only the second prompt goes on for long, so the results after it have to wait.
    stop = int(fresh([0, 5])[-1].argmax())
    lines = [LETTERS[3], LETTERS[4], *[LETTERS[3]] * 99_998]
    flags = ["--raw", "--max-tokens", "200", "--stop-token-ids", f"{stop}"]
    assert command("in.txt", "\n".join(lines), *flags) == 130
    assert 100_000 < seen["reads"] < 100_100  # Once to check each line, then as needed.
    assert [row["index"] for row in seen["flushed"]] == [0]
    indices = [row["index"] for row in written(tmp_path)]
    assert len(indices) > 8
    assert indices == [0, *range(2, len(indices) + 1)]
