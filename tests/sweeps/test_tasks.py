"""Each generated row is solved here from its text alone, and has RULER's parameters."""

import collections
import re
import subprocess
import sys

import pytest

import jaxpaged as jp
from jaxpaged.sweeps.questions import encode
from jaxpaged.sweeps.rows import checked_row
from jaxpaged.sweeps.tasks.words import NOISE
from tests.sweeps.helpers import row

NUMBER, WORD, UUID = r"\d{7}", "[a-z]+-[a-z]+", r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
# The haystack, the forms of keys and values, and the counts of needles, asked keys and answers.
NEEDLES = {
    "niah_single_1": ("noise", WORD, NUMBER, 1, 1, 1),
    "niah_single_2": ("prose", WORD, NUMBER, 1, 1, 1),
    "niah_single_3": ("prose", WORD, UUID, 1, 1, 1),
    "niah_multikey_1": ("prose", WORD, NUMBER, 4, 1, 1),
    "niah_multikey_2": ("needles", WORD, NUMBER, None, 1, 1),
    "niah_multikey_3": ("needles", UUID, UUID, None, 1, 1),
    "niah_multivalue": ("prose", WORD, NUMBER, 4, 1, 4),
    "niah_multiquery": ("prose", WORD, NUMBER, 4, 4, 4),
}
NEW_TOKENS = dict.fromkeys(NEEDLES, 128) | {"vt": 30, "cwe": 120, "fwe": 50}


def rows_of(tokenizer, task, length=3000, count=3, **options):
    return list(jp.TaskRows(tokenizer, task, length=length, count=count, **options))


@pytest.mark.parametrize("task", NEEDLES)
def test_the_needles_of_the_asked_keys_are_the_answer(tokenizer, task):
    haystack, key, value, needles, asked, answers = NEEDLES[task]
    for x in rows_of(tokenizer, task):
        found = re.findall(f"for ({key}) is: ({value})\\.", x["context"])
        keys = re.findall(key, x["question"])
        assert sorted(x["answer"]) == sorted(value for key, value in found if key in keys)
        assert (len(keys), len(x["answer"])) == (asked, answers)
        assert len(found) == (needles or x["context"].count("\n") - 1)
        assert (NOISE in x["context"]) == (haystack == "noise")


def test_needles_lie_at_every_depth(tokenizer):
    rows = rows_of(tokenizer, "niah_single_1", count=40)
    depths = {int(4 * x["context"].index(x["answer"][0]) / len(x["context"])) for x in rows}
    assert depths == {0, 1, 2, 3}


def test_variables_follow_one_chain_of_four_assignments(tokenizer):
    for x in rows_of(tokenizer, "vt"):
        values = {}
        for name, source in re.findall(r"VAR (\w+) = (?:VAR )?(\w+)", x["context"]):
            values[name] = values.get(source, source)
        [asked] = re.findall(r"\d+", x["question"])
        assert x["answer"] == [name for name, value in values.items() if value == asked]
        assert len(x["answer"]) == 5


@pytest.mark.parametrize(("length", "often", "seldom"), [(3000, 6, 1), (12_000, 30, 3)])
def test_ten_words_are_common(tokenizer, length, often, seldom):
    for x in rows_of(tokenizer, "cwe", length):
        counts = collections.Counter(re.findall(r"\d+\. (\S+)", x["context"].splitlines()[-1]))
        assert [counts.pop(word) for word in x["answer"]] == [often] * 10
        assert set(counts.values()) == {seldom}


def test_frequent_words_follow_zipfs_law(tokenizer):
    for x in rows_of(tokenizer, "fwe", 20_000):
        words, counts = zip(
            *collections.Counter(x["context"].splitlines()[-1].split()).most_common(5), strict=True
        )
        assert list(words[:4]) == ["...", *x["answer"]]
        assert counts == pytest.approx([counts[0] / rank**2 for rank in range(1, 6)], abs=1)


@pytest.mark.parametrize("length", [2500, 4096 * 4])
def test_a_row_fills_its_length_with_its_template_and_reply(tokenizer, length):
    rows = rows_of(tokenizer, "RULER, loss", length, count=1)
    assert {x["task"]: x["max_new_tokens"] for x in rows} == NEW_TOKENS | {"loss": 0}
    for x in rows:
        # A token is a byte. The template has one token before the text, and one after it.
        reply = x["max_new_tokens"] + 1 if x["task"] != "loss" else len(x["answer"][0].encode())
        tokens = len((x["context"] + x["question"] + x["answer_prefix"]).encode()) + reply
        assert length - 400 < tokens <= length, x["task"]


def test_a_row_depends_on_the_seed_and_not_on_the_other_rows(tokenizer):
    rows = rows_of(tokenizer, "ruler", count=2)
    assert rows_of(tokenizer, "vt")[:2] == [x for x in rows if x["task"] == "vt"]
    others = rows_of(tokenizer, "ruler", count=2, seed=1)
    assert len({x["context"] for x in rows + others}) == 44


@pytest.mark.slow
def test_another_process_makes_the_same_rows(tokenizer, byte_model):
    code = f"import jaxpaged as jp; t = jp.load_model({byte_model!r}).text.tokenizer\n"
    code += "print(ascii(list(jp.TaskRows(t, 'ruler', length=3000, count=1))))"
    printed = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert printed.strip() == ascii(rows_of(tokenizer, "ruler", count=1))


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("vt,niah", {}, "no generated task is named 'niah'"),
        ("qa_1", {}, "need the published rows"),
        ("cwe", {"length": 300}, "the task cwe does not fit a length of 300"),
        ("loss", {"length": 10**6}, "the task loss cannot fill"),
        ("vt", {"length": 10**12}, "length"),
        ("vt", {"count": 0}, "the number of rows"),
    ],
)
def test_what_cannot_be_generated_is_refused(tokenizer, task, options, message):
    with pytest.raises(ValueError, match=message):
        jp.TaskRows(tokenizer, task, **options)


@pytest.mark.parametrize(
    ("task", "reply", "score"),
    [
        ("vt", "it is ROME, or Oslo", 2 / 3),
        ("vt", "Paris", 0),
        ("QA", "in oslo.", 1),
        ("QA_2", "Paris", 0),
        ("qatar", "Bern", 1 / 3),
    ],
)
def test_a_reply_scores_by_the_references_that_it_contains(tokenizer, task, reply, score):
    checked = checked_row("", 0, row(task=task, answer=["Rome", "Oslo", "Bern"]))
    assert encode(tokenizer, checked).question.grade(reply) == score
