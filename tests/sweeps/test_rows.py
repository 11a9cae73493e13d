"""Rows as users save them, in files and on the hub."""

import json

import datasets
import pandas
import pytest

from jaxpaged.sweeps.sources import read_rows, selected
from tests.sweeps.helpers import row, write_rows

ROWS = [
    row(0, 'Où, "exactly"?\n', answer=["Zürich", "it's"], task="qa_1"),
    row(1, answer_prefix="", answer=["007"], task="vt"),
    row(2, task="vt"),
]


def read(source):
    return [x.fields() for x in read_rows(source)]


SAVERS = {
    "rows.jsonl": lambda frame, path: frame.to_json(path, orient="records", lines=True),
    "rows.JSON": lambda frame, path: frame.to_json(path, orient="records", indent=2),
    "rows.csv": lambda frame, path: frame.to_csv(path),
    "bom.csv": lambda frame, path: frame.to_csv(path, sep=";", encoding="utf-8-sig", index=False),
    "rows.tsv": lambda frame, path: frame.to_csv(path, sep="\t", lineterminator="\r\n"),
    "rows[1].parquet": lambda frame, path: frame.to_parquet(path),
}


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize("spelled", [str, str.upper])
def test_a_saved_file_gives_the_clean_rows(tmp_path, name, spelled):
    frame = pandas.DataFrame(ROWS).assign(task=lambda x: x.task.map(spelled), note="not read")
    SAVERS[name](frame.rename(columns=spelled), tmp_path / name)
    assert read(tmp_path / name) == ROWS


def test_json_lines_may_have_a_bom_and_blank_lines(tmp_path):
    text = "\r\n\r\n".join(json.dumps(x, ensure_ascii=False) for x in ROWS)
    (path := tmp_path / "rows.jsonl").write_bytes(text.encode("utf-8-sig"))
    assert read(path) == ROWS


@pytest.mark.parametrize("answer", ["007", '["007"]', "['007']", ("007",)])
def test_one_answer_needs_no_list(answer):
    assert read([row(answer=answer)])[0]["answer"] == ["007"]


@pytest.mark.parametrize(
    ("cell", "answer"), [("['a'\n \"b's\"]", ["a", "b's"]), ("[1] Smith", ["[1] Smith"])]
)
def test_only_quoted_texts_in_brackets_are_a_list(cell, answer):
    assert read([row(answer=cell)])[0]["answer"] == answer


def test_a_task_in_two_letter_cases_is_one():
    assert [x["task"] for x in read([row(task="Quiz"), row(task="QUIZ")])] == ["Quiz"] * 2


@pytest.mark.parametrize("field", row())
def test_a_missing_field_is_refused_by_name(tmp_path, field):
    lacking = {name: value for name, value in row().items() if name != field}
    with pytest.raises(ValueError, match=f'rows.jsonl, line 2 lacks the field "{field}"'):
        read(write_rows(tmp_path / "rows.jsonl", [row(), lacking]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"answer": []}, "at least one text"),
        ({"answer": ["a", " "]}, '"answer" is empty'),
        ({"answer": "[2, 3]"}, "may be a list or one text"),
        ({"task": "loss"}, "must list one text"),
        ({"max_new_tokens": 0}, "max_new_tokens"),
        ({"max_new_tokens": "many"}, "max_new_tokens"),
        ({"Task": "other"}, 'two fields "task"'),
        ({"question": 5}, '"question"'),
    ],
)
def test_a_bad_field_is_refused_with_its_row(changes, message):
    with pytest.raises(ValueError, match=f"row 1.*{message}"):
        read([row(), row() | changes])


def test_the_hub_gives_a_configs_test_split(monkeypatch):
    def load_dataset(path, name):
        assert (path, name) == ("owner/ruler", "4096")
        return splits

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    splits = {"train": [row(9)], "test": datasets.Dataset.from_list(ROWS)}
    assert read("owner/ruler:4096") == ROWS
    splits = {"train": ROWS, "dev": ROWS}
    with pytest.raises(ValueError, match=r"cannot read the dataset owner/ruler.*none named test"):
        read("owner/ruler:4096")


@pytest.mark.parametrize("name", ["data/rows.jsonl", "rows.xlsx", "."])
def test_a_missing_file_is_not_looked_for_on_the_hub(name):
    with pytest.raises(ValueError, match="is not a file of rows"):
        read(name)


def test_tasks_and_a_count_choose_among_rows():
    def numbers(tasks, count):
        return [x.number for x in selected(read_rows(ROWS), tasks, count)]

    assert [numbers(None, 1), numbers("ruler", None), numbers("QA_1", 5)] == [[0, 1], [1, 2], [0]]
    with pytest.raises(ValueError, match="no row has the task 'cwe'"):
        numbers("vt,cwe", None)
