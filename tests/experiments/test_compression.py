"""The compression ablation: its tasks, its methods, its measure and its plot."""

import re

import jax
import numpy as np
import pytest
from scipy.stats import binomtest, norm

import jaxpaged as jp
from experiments.ablations import compression, tasks, tradeoff
from experiments.ablations.grid import runs
from experiments.ablations.subject import RANDOM, Subject
from experiments.methods import policy_named
from tests.methods import oracle
from tests.methods.test_kvpress import BUDGET, CASES
from tests.support import DATA


def oldest(tokens):
    return -tokens.positions


@pytest.fixture(scope="module")
def subject():
    return Subject(str(DATA / "llama"), seed=0)


def texts(subject, task, index=0):
    example = tasks.example(subject, task, index, 300)
    assert len(example.document) == 300
    return [bytes(x).decode(errors="replace") for x in example[:3]]


def test_each_answer_follows_from_its_document(subject):
    for index in range(5):
        for task, count in [("needle", 1), ("keys", 4)]:
            document, question, answer = texts(subject, task, index)
            assert document.count("The secret number") == count and document.count(question) == 1
            assert f"{question}{answer}." in document
        document, question, answer = texts(subject, "variables", index)
        chain = re.findall(r"VAR (\w+) = (\w+)", document)
        assert [x for _, x in chain[1:]] == [x for x, _ in chain[:-1]]
        assert re.findall(r"VAR (\w+) = (\w+)", question + answer) == chain[::-1]
        *_, tokens, given = tasks.example(subject, "variables", index, 400)
        scored = bytes(x for at, x in enumerate(tokens) if at not in given).decode()
        assert scored.split() == [x for _, x in chain[::-1]]
        assert "".join(texts(subject, "loss", index)).strip("\ufffd") in subject.text
    assert texts(subject, "keys") == texts(subject, "keys") != texts(subject, "keys", 1)
    assert texts(Subject(RANDOM, seed=1), "keys") != texts(subject, "keys")
    for task, length, message in [
        ("x", 99, "one of"),
        ("keys", 9, "facts"),
        ("loss", 10**7, "has"),
    ]:
        with pytest.raises(ValueError, match=message):
            tasks.example(subject, task, 0, length)


def test_methods_are_found_by_name():
    pyramid = policy_named("PyramidKV", BUDGET, 30).budget
    np.testing.assert_allclose(pyramid, CASES["pyramid"]["kept"], atol=1)
    assert policy_named("PyramidKV", 40, 3).budget == (48, 40, 32)
    assert policy_named("jaxpaged.scores:TOVA", 9, 2) == jp.TopTokens(9, jp.scores.TOVA())
    assert policy_named(f"{__name__}:oldest", 9, 2).score is oldest
    with pytest.raises(ValueError, match="use module:name, or one of"):
        policy_named("snap", 9, 2)


WEIGHT = np.ones(1, np.float32)


def weighted(tokens):
    return tokens.positions * WEIGHT


def test_a_score_of_ones_own_is_known_by_what_it_computes(subject, monkeypatch):
    def known(name):
        return compression.identify(subject, {"score": f"{__name__}:{name}", "budget": 8})

    before = known("weighted")
    assert known("weighted") == before != known("oldest")
    monkeypatch.setitem(globals(), "WEIGHT", -WEIGHT)
    assert known("weighted") != before


def test_error_bars_are_one_standard_error():
    assert tradeoff.estimate("loss", [1, 3]) == pytest.approx((2, 1, 1))
    assert tradeoff.estimate("loss", [5]) == (5, 0, 0)
    for solved in (0, 3, 8):
        mean, below, above = tradeoff.estimate("keys", [1] * solved + [0] * (8 - solved))
        wilson = binomtest(solved, 8).proportion_ci(2 * norm.cdf(1) - 1, "wilson")
        assert (mean - below, mean + above) == pytest.approx(tuple(wilson))


def test_the_plot_has_each_score_against_bytes_beside_the_full_cache():
    grid = {"length": [9], "task": ["loss"], "document": [0, 1], "score": ["a"], "budget": [4, 2]}
    rows = []
    for x in runs(grid):
        full, budget = 10 * x["document"], x["budget"]
        results = {"full": full, "unseen": full + 8 / budget, "seen": full + 4 / budget}
        results |= {"unseen_mib": budget, "seen_mib": budget + 1}
        rows.append(
            {"settings": x, "results": results | {"unseen_full_mib": 7, "seen_full_mib": 8}}
        )
    unseen, seen = (
        {x.get_label(): x.lines[0].get_xydata().tolist() for x in axes.containers}
        for axes in tradeoff.draw(rows, "title").axes
    )
    assert unseen == {"a": [[2, 4], [4, 2]], "full cache": [[7, 0]]}
    assert seen == {"a": [[3, 2], [5, 1]], "full cache": [[8, 0]]}


@pytest.mark.slow
def test_the_loss_is_the_oracles_and_a_document_is_computed_once(subject):
    length, llm = 128, compression.llm_for(subject, 128)
    document, question, answer, _ = tasks.example(subject, "loss", 0, length)

    def loss(edits):
        logits = oracle.logits(document + question + answer, edits, subject.model)
        logprobs = np.asarray(jax.nn.log_softmax(logits[-len(answer) - 1 : -1]))
        return pytest.approx(-logprobs[np.arange(len(answer)), answer].mean(), abs=1e-3)

    def measure(score, budget):
        before = llm.stats().prefill_tokens
        results = compression.measure(subject, length, "loss", 0, score, budget)
        return results, llm.stats().prefill_tokens - before

    for score in ("Observed", "SnapKV"):
        results, _ = measure(score, 32)
        policy = policy_named(score, 32, 0)
        assert results["full"] == loss([])
        assert results["unseen"] == loss([(length, policy)])
        assert results["seen"] == loss([(length + len(question) - 1, policy)])
        assert results["unseen_mib"] == results["unseen_full_mib"] / 4
    for score in ("H2O", "TOVA", "KeyDiff"):  # Only the question once, and the answer twice.
        assert measure(score, 48)[1] == len(question) + 2 * len(answer) - 1


@pytest.mark.slow
def test_a_puzzle_is_solved_only_by_the_whole_greedy_answer(subject):
    llm = compression.llm_for(subject, 128)
    opened = compression.Document(llm, subject, "needle", 0, 128)
    document, question, *_ = opened.example
    params = jp.SamplingParams(temperature=0, max_tokens=4, ignore_eos=True)
    reply = llm.generate(document + question, params)[0].outputs[0].token_ids
    for answer, solved in [(reply, 1), ([*reply[:3], reply[3] ^ 1], 0)]:
        opened.example = opened.example._replace(answer=answer)
        assert [opened.quality(x.fork()) for x in (opened.unseen, opened.seen)] == [solved] * 2
