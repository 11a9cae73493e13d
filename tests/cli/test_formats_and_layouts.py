"""Prompt files, read with no model."""

import json

import pytest

from jaxpaged.cli.prompt_file import read_prompts

FIRST = 'Say "é", then;\nstop'
CSV = 'id,prompt\n1,"Say ""é"", then;\nstop"\n2,Hi\n'
ROWS = [{"id": "1", "prompt": FIRST}, {"id": "2", "prompt": "Hi"}]
SYSTEM, USER, ANSWER = ({"role": x, "content": x[0]} for x in ("system", "user", "assistant"))
HUMAN, GPT = {"from": "human", "value": "u"}, {"from": "gpt", "value": "a"}


@pytest.fixture
def read(tmp_path):
    def run(name, contents, **options):
        (tmp_path / name).write_bytes(contents.encode() if isinstance(contents, str) else contents)
        return list(read_prompts(tmp_path / name, **options))

    return run


@pytest.mark.parametrize("windows", [False, True])
@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("in.csv", CSV),
        ("IN.CSV", CSV.replace("prompt", " PROMPT ")),
        ("in.csv", CSV.replace("id,", "id, ").replace("1,", "1, ").replace("2,", "2, ")),
        ("in.csv", '\n,\nid,prompt,\n,,\n1,"Say ""é"", then;\nstop",\n\n2,Hi,\n,,'),
        ("in.csv", 'id;prompt\n1;"Say ""é"", then;\nstop"\n2;Hi'),
        ("in.csv", 'sep=:\nid:prompt\n1:"Say ""é"", then;\nstop"\n2:Hi'),
        ("in.tsv", 'id\tprompt\n1\t"Say ""é"", then;\nstop"\n2\tHi'),
        ("in.json", json.dumps(ROWS)),
        ("in.json", json.dumps(ROWS, indent=2)),
        ("in.json", "\n".join(json.dumps(row, indent=2) for row in ROWS)),
        ("in.json", "\n".join(map(json.dumps, ROWS))),
        ("IN.JSONL", "\n\n" + "\n  \n".join(json.dumps(x | {"messages": None}) for x in ROWS)),
    ],
)
def test_files_as_people_save_them(read, name, contents, windows):
    records = read(name, "\ufeff" + contents.replace("\n", "\r\n") if windows else contents)
    assert [x.asked | x.extra for x in records] == ROWS


def test_plain_text_and_a_single_column(read):
    for name, contents in [
        ("in.txt", "\ufeffa, b \r\n\r\nc"),
        ("in.csv", 'Prompt\na, b\n"c"'),
        ("in.json", '["a, b", "c"]'),
    ]:
        assert [x.asked for x in read(name, contents)] == [{"prompt": "a, b"}, {"prompt": "c"}]


def test_a_title_is_skipped_with_a_warning(read):
    with pytest.warns(UserWarning, match="header on line 3"):
        records = read("in.csv", "My prompts,\n,\n" + CSV)
    assert [x.asked | x.extra for x in records] == ROWS
    assert records[1].where.endswith("line 6")


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("in.csv", "id,ask\n1,a", "line 1 is not a header with a column named prompt"),
        ("in.csv", "Hello\ntext\nBye", "line 1 is not a header"),
        ("in.csv", "id,ask,kind\n1,Why?,question\n2,Go,order", "line 1 is not a header"),
        ("in.csv", "\n", "has no header"),
        ("in.csv", f"```csv\n{CSV}```", "line 1 is a Markdown fence"),
        ("in.txt", "a\nb\0", "line 2 has a NUL"),
        ("in.jsonl", '```json\n{"prompt": "a"}\n```', "line 1 is not JSON .a Markdown fence"),
        ("in.json", '[\n// Mine\n"a"]', "line 2 is not JSON .a comment"),
        ("in.json", '["a",\n]', "line 2 is not JSON .a comma with nothing after it"),
        ("in.jsonl", '{"prompt": "a"},', "line 1 is not JSON .a comma with nothing after it"),
        ("in.jsonl", "{'prompt': 'a'}", "line 1 is not JSON .the quote ' at character 2"),
        ("in.jsonl", '{"input": "a"}\n{"instruction": "b", "input": "c"}', "line 1 lacks the"),
        ("in.jsonl", '{"Prompt": "a", "text": "b"}\n{"text": "c"}', 'line 2 lacks the "prompt"'),
        ("in.jsonl", '{"prompt": [3], "system": "s"}', "line 1 has ids"),
        ("in.jsonl", json.dumps({"messages": [SYSTEM, USER], "system": "t"}), "keep one"),
        ("in.jsonl", json.dumps({"chosen": [SYSTEM, USER], "system": "t"}), "keep one"),
        ("in.jsonl", '{"body": {"prompt": "a"}, "system": "s"}', '"system" outside its "body"'),
        ("in.csv", "prompt,history\na,b", '"history" that is not a list'),
        ("in.csv", "prompt,Prompt \na,b", "line 1 has two columns 'prompt'"),
        ("in.csv", CSV + "3,a, b", "line 5 has 3 cells, and the header names 2"),
        ("in.csv", "prompt,id\na\nb,1", "line 2 has 1 cells"),
        ("in.csv", "prompt,\na, b", "line 2 has 2 cells, and the header names 1"),
        ("in.csv", CSV + '3,"a\n4,b\n', "line 5 starts a row that cannot be read"),
        ("in.csv", CSV * 2, "line 5 repeats the header"),
        ("in.csv", "prompt,text\n,a", 'line 2 has a "prompt" of'),
        ("in.csv", CSV.encode("cp1252"), "line 2 is not UTF-8"),
        ("in.tsv", CSV.encode("utf-16"), "line 1 is not UTF-8"),
        ("in.xlsx", b"PK\x03\x04", "save it as CSV"),
        ("in.json", '[\n{"prompt": "a"},\n{"id": 1}]', 'line 3, item 2 has no "prompt"'),
        ("in.json", '[\n{"prompt": "a"},\n{"prompt": }]', "line 3 is not JSON"),
        ("in.json", '[\n{"prompt": "a"}', "line 2 is not JSON"),
        ("in.json", '["a"]\n["b"]', "line 2 has more after the array"),
        ("in.jsonl", '{"question": "a", "instruction": "b"}', "line 1 needs just one of"),
        ("in.jsonl", '{"prompt": null, "text": "a"}', 'line 1 has a "prompt" of None'),
        ("in.jsonl", '{"conversations": [{"from": "bob", "value": "a"}]}', "turn 1 is from 'bob'"),
        ("in.jsonl", json.dumps({"conversations": [GPT]}), "line 1 has no turn before"),
        ("in.jsonl", '{"url": "/v1/embeddings", "body": {"input": "a"}}', "line 1 asks for"),
        ("in.jsonl", '{"body": {"prompt": ["a", "b"]}}', "must be one text"),
    ],
)
def test_what_is_ambiguous_is_refused_with_its_line(read, name, contents, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        read(name, contents)


@pytest.mark.parametrize(
    ("row", "asked", "extra", "reference"),
    [
        ({"messages": [USER, ANSWER]}, {"messages": [USER, ANSWER]}, {}, []),
        ({"prompt": [USER], "chosen": [ANSWER]}, {"messages": [USER]}, {"chosen": [ANSWER]}, []),
        ({"prompt": "u", "question": "q", "n": 2}, {"prompt": "u"}, {"question": "q", "n": 2}, []),
        (
            {"conversations": [HUMAN, GPT], "system": "s"},
            {"messages": [SYSTEM, USER]},
            {},
            [ANSWER],
        ),
        ({"prompt": "u", "System": "s"}, {"messages": [SYSTEM, USER]}, {}, []),
        ({"prompt": "u", "system": ""}, {"prompt": "u"}, {"system": ""}, []),
        ({"messages": [SYSTEM, USER], "system": "s"}, {"messages": [SYSTEM, USER]}, {}, []),
        (
            {"messages": [USER, ANSWER], "system_prompt": "s", "history": '[["u", "a"]]'},
            {"messages": [SYSTEM, USER, ANSWER, USER, ANSWER]},
            {},
            [],
        ),
        ({"conversations": [HUMAN | {"from": " Human "}]}, {"messages": [USER]}, {}, []),
        ({"conversation": json.dumps([USER])}, {"messages": [USER]}, {}, []),
        ({"chosen": [USER, ANSWER]}, {"messages": [USER]}, {}, [ANSWER]),
        ({"instruction": "a", "input": "b", "text": "c"}, {"prompt": "a\n\nb"}, {"text": "c"}, []),
        (
            {"instruction": "u", "input": "", "system": "s", "history": [["u", "a"]]},
            {"messages": [SYSTEM, USER, ANSWER, USER]},
            {"input": ""},
            [],
        ),
        ({"Question": "q", "context": "c"}, {"prompt": "c\n\nq"}, {}, []),
        (
            {"text": "t", "tools": '[{"name": "f"}]'},
            {"prompt": "t", "tools": [{"type": "function", "function": {"name": "f"}}]},
            {},
            [],
        ),
        (
            {"custom_id": "a", "body": {"messages": [USER], "n": 2}},
            {"messages": [USER], "body": {"n": 2}},
            {"custom_id": "a"},
            [],
        ),
    ],
)
def test_layouts(read, row, asked, extra, reference):
    [record] = read("in.jsonl", json.dumps(row))
    assert (record.asked, record.extra, record.reference) == (asked, extra, reference)


def test_a_tool_call_in_sharegpt(read):
    function = {"name": "f", "arguments": {"x": 1}}
    turns = [HUMAN, {"from": "function_call", "value": json.dumps(function)}]
    turns.append({"from": "observation", "value": "2"})
    [record] = read("in.jsonl", json.dumps({"conversations": turns}))
    _, call, result = record.asked["messages"]
    assert call["tool_calls"] == [{"type": "function", "function": function}]
    assert result == {"role": "tool", "content": "2"}


def test_a_named_field_settles_it(read):
    [record] = read("in.csv", "prompt,Ask\na,b", field="ask")
    assert (record.asked, record.extra) == ({"prompt": "b"}, {"prompt": "a"})
