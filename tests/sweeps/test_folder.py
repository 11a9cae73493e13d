"""A run resumes, and its folder never mixes the results of two experiments."""

import json

import jax
import numpy as np
import pytest

import jaxpaged as jp
from jaxpaged.sweeps.answering import Answerer
from tests.sweeps.helpers import SIZES, contents, lines_in, row

ROWS = [row(0), row(1), row(2)]


def method_with(power, calls_back=False):
    def score(tokens):
        if calls_back:
            jax.debug.callback(lambda: None)
            jax.pure_callback(np.negative, tokens.length, tokens.length)
        return jax.nn.relu(tokens.keys[..., 0]) ** power

    return {"mine": lambda keep: jp.TopTokens(keep, score)}


@pytest.fixture
def sweep(llm, tmp_path, monkeypatch):
    monkeypatch.setattr(jp.SweepResult, "_png", lambda _: b"")  # It is slow, and tested elsewhere.

    def run(llm=llm, methods=None, keeps=(0.5,), rows=ROWS, **options):
        """Returns how many trials it ran."""
        counts.clear()
        jp.sweep(llm, methods or method_with(2), keeps, rows, output=tmp_path, **options)
        return sum(counts)

    def counted(self, job, answer=Answerer.lines):
        counts.append(len(job.trials))
        return answer(self, job)

    counts = []
    monkeypatch.setattr(Answerer, "lines", counted)
    return run


def test_an_interrupted_run_goes_on_to_the_same_folder(sweep, tmp_path):
    assert sweep() == 6
    whole = contents(tmp_path)
    assert set(whole) == {"results.jsonl", "settings.json", "table.csv", "table.md", "picture.png"}
    assert (sweep(), contents(tmp_path)) == (0, whole)
    lines = whole["results.jsonl"].splitlines(keepends=True)
    failed = json.dumps(json.loads(lines[1]) | {"score": None, "error": "no room"}).encode()
    (tmp_path / "results.jsonl").write_bytes(lines[4] + lines[0] + failed + b"\n" + lines[2][:30])
    assert (sweep(), contents(tmp_path)) == (4, whole)


def test_ctrl_c_keeps_the_finished_lines(sweep, tmp_path, monkeypatch):
    def interrupted(self, job, answer=Answerer.lines):
        for line in answer(self, job):
            yield line
            if line["row"] == 2:
                raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Answerer, "lines", interrupted)
        sweep()
    assert [x["row"] for x in lines_in(tmp_path)] == [0, 0, 1, 1, 2]
    assert sweep() == 1


def test_more_rows_and_keeps_add_to_a_folder(sweep, llm, tmp_path):
    rows = [*ROWS, row(3) | {"context": "short " * 12}]
    assert (sweep(), sweep(keeps=(0.25, 0.5), rows=rows)) == (6, 6)
    assert lines_in(tmp_path) == jp.sweep(llm, method_with(2), (0.25, 0.5), rows).lines


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"methods": method_with(3)}, "another version of mine at keep 0.5"),
        ({"see_question": True}, "see_question was false and is true"),
        ({"keeps": [0.25]}, "mine at keep 0.5, in line 2 .* does not ask for"),
        ({"rows": ROWS[:2]}, "row 2 of quiz, in line 5"),
        ({"rows": [*ROWS[:2], row(2, answer=["b"])]}, "an answer to another row 2"),
        ({"kv_dtype": "float16"}, 'kv_dtype was null and is "float16"'),
    ],
)
def test_another_experiment_is_refused_with_nothing_lost(
    sweep, byte_model, tmp_path, change, message
):
    sweep()
    before = contents(tmp_path)
    if "kv_dtype" in change:
        change = {"llm": jp.LLM(byte_model, **SIZES, **change)}
    with pytest.raises(ValueError, match=message):
        sweep(**change)
    assert contents(tmp_path) == before


def test_a_score_that_calls_back_resumes_only_unchanged(sweep):
    assert [sweep(methods=method_with(2, calls_back=True)) for _ in range(2)] == [6, 0]
    with pytest.raises(ValueError, match="another version of mine"):
        sweep(methods=method_with(3, calls_back=True))


@pytest.mark.parametrize("name", ["results.jsonl", "table.csv", "picture.png", "settings.json"])
def test_a_file_of_someone_elses_is_never_replaced(sweep, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(ValueError, match=f"has a {name}"):
        sweep()
    assert contents(tmp_path) == {name: b"mine"}
