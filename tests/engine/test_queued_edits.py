"""Forks, truncations and frees wait on the host, and go to the device together."""

import pytest

from tests.support import assert_logits, assert_no_page_lost, engine, fresh, ids, spy_on

TOKENS = ids(0, 21)


@pytest.fixture(scope="module")
def llm():
    return engine(max_contexts=160)


@pytest.mark.slow
def test_64_forks_rewinds_or_closes_cost_one_call(llm, monkeypatch):
    def calls_for(edit):
        before = spy.calls
        edit()
        llm.stats()  # Which needs them applied.
        return spy.calls - before

    root, forks = llm.context(TOKENS), []
    spy = spy_on(monkeypatch, "share")
    assert calls_for(lambda: forks.extend(root.fork() for _ in range(64))) == 1
    assert calls_for(lambda: [x.rewind(1 + i % 20) for i, x in enumerate(forks)]) == 1
    assert_logits(forks[17].extend([7]), fresh([*TOKENS[:18], 7])[-1])
    llm.stats()
    assert calls_for(lambda: [x.close() for x in forks]) == 1
    root.close()
    assert_no_page_lost(llm)


@pytest.mark.slow
def test_a_chain_of_forks_longer_than_the_queue(llm):
    chain = [llm.context(TOKENS)]
    for _ in range(150):
        chain.append(chain[-1].fork())
    for context in chain[:-1]:
        context.close()
    with chain[-1] as last:
        assert_logits(last.extend([7]), fresh([*TOKENS, 7])[-1])
    assert_no_page_lost(llm)


def test_edits_of_queued_edits_compose(monkeypatch):
    llm = engine()
    source, unrelated = llm.context(TOKENS), llm.context(ids(1, 10))
    spy, computed = spy_on(monkeypatch, "share"), llm.stats().prefill_tokens
    child = source.fork()
    child.rewind(18)
    grandchild = child.fork()
    child.rewind(5)
    source.close()
    heir = unrelated.fork()  # It takes the slot that the queued forks still read.
    late, heirs_child = grandchild.fork(), heir.fork()
    unrelated.close()
    assert spy.calls == 0

    contexts = [child, grandchild, late, heir, heirs_child]
    starts = [TOKENS[:5], TOKENS[:18], TOKENS[:18], ids(1, 10), ids(1, 10)]
    for token in (3, 4):  # The second reads what the first wrote, into pages that were shared.
        more = [[token + 2 * index] for index in range(5)]
        starts = [start + new for start, new in zip(starts, more, strict=True)]
        for tokens, logits in zip(starts, llm.extend(contexts, more), strict=True):
            assert_logits(logits, fresh(tokens)[-1])
    assert llm.stats().prefill_tokens == computed + 10
    for context in contexts:
        context.close()
    assert_no_page_lost(llm)
