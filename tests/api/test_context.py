import copy
import gc

import jax
import numpy as np
import pytest

import jaxpaged as jp
from tests.support import (
    after_calls,
    assert_follows_oracle,
    assert_logits,
    engine,
    fresh,
    golden,
    greedy,
    ids,
)

TOKENS, LOGITS = golden()["tokens"].tolist(), golden()["logits"]


def test_extend_gives_the_logits_of_a_fresh_run(llm):
    with llm.context(TOKENS[:10]) as ctx:
        assert_logits(ctx.logits, LOGITS[9])
        assert_logits(ctx.extend(TOKENS[10:11]), LOGITS[10])
        assert_logits(ctx.extend(TOKENS[11:], all_logits=True), LOGITS[11:])
        assert (len(ctx), ctx.token_ids, ctx.logits.dtype) == (100, TOKENS, np.float32)
        assert ctx.pages == {"sliding": 3, "global": 7}
        assert llm.stats().prefill_tokens == 100


@pytest.mark.xla_too
def test_forks_share_pages_and_diverge(llm):
    root = llm.context(TOKENS[:40])
    before = llm.stats().free_pages
    forks = [root.fork(), root.fork()]
    assert llm.stats().free_pages == before
    tails = [ids(0, 1), ids(1, 5)]
    for tail, logits in zip(tails, llm.extend(forks, tails, all_logits=True), strict=True):
        assert_logits(logits, fresh(TOKENS[:40] + tail)[40:])
    assert llm.stats().free_pages == {group: free - 2 for group, free in before.items()}
    assert_logits(root.extend(TOKENS[40:50]), LOGITS[49])


@pytest.mark.parametrize(("length", "recomputed"), [(99, 0), (87, 0), (86, 86), (5, 5), (0, 0)])
@pytest.mark.xla_too
def test_rewind_is_exact_and_recomputes_what_was_released(llm, length, recomputed):
    ctx = llm.context(TOKENS)
    ctx.rewind(length)
    assert llm.stats().prefill_tokens == 100 + recomputed
    if length:
        assert_logits(ctx.logits, LOGITS[length - 1])
    assert_logits(ctx.extend(TOKENS[length:], all_logits=True), LOGITS[length:])


def test_generate_leaves_a_context_as_it_was_and_keep_opens_new_ones(llm):
    root = llm.context(TOKENS[:30])
    params = jp.SamplingParams(n=2, seed=0, temperature=3, max_tokens=20, ignore_eos=True)
    [result] = llm.generate(root, params, keep=True)
    assert (root.token_ids, result.num_cached_tokens) == (TOKENS[:30], 30)
    for output in result.outputs:
        assert_follows_oracle(TOKENS[:30], output)
        assert output.context.token_ids == TOKENS[:30] + output.token_ids
        assert_logits(output.context.logits, fresh(output.context.token_ids)[-1])
    assert llm.stats().prefill_tokens == 30


def test_a_context_keeps_just_the_ids_of_its_reply(llm):
    ctx, reply = llm.context(TOKENS[:30]), llm.generate(TOKENS[:30], greedy(9))[0].outputs[0]
    end = reply.token_ids[4]
    output = ctx.generate(greedy(9, stop_token_ids=[end]))
    assert output.token_ids == reply.token_ids[: reply.token_ids.index(end) + 1]
    ctx.generate(greedy(1))
    assert ctx.token_ids == TOKENS[:30] + reply.token_ids[: len(output.token_ids) + 1]
    assert_logits(ctx.extend([9]), fresh(ctx.token_ids)[-1])


@pytest.mark.xla_too
def test_score(llm):
    llm.generate(TOKENS, greedy(1))  # A cached prefix has no logits to give.
    whole, single = llm.score([TOKENS, [5]])
    want = jax.nn.log_softmax(LOGITS)[np.arange(99), np.array(TOKENS[1:])]
    np.testing.assert_allclose(whole, want, rtol=0, atol=1e-3)
    assert (whole.dtype, single.shape) == (np.float32, (0,))


def test_closed_dropped_and_foreign_contexts(llm):
    kept, closed = llm.context(TOKENS[:5]), llm.context(ids(0, 40))
    llm.context(ids(1, 40))
    closed.close()
    closed.close()
    assert llm.stats().free_pages == {"sliding": 11, "global": 23}
    for use in (closed.fork, lambda: len(closed), lambda: llm.generate([kept, closed])):
        with pytest.raises(ValueError, match="closed"):
            use()
    other = engine()
    with pytest.raises(ValueError, match="another LLM"):
        other.generate(kept)
    with pytest.raises(ValueError, match="listed twice"):
        llm.extend([kept, kept], [[1], [2]])
    with pytest.raises(ValueError, match="outside the vocabulary"):
        llm.extend([kept, kept.fork()], [[1], [256]])
    with pytest.raises(ValueError, match="at most 5"):
        kept.rewind(6)
    with pytest.raises(TypeError, match="fork"):
        copy.copy(kept)
    assert_logits(kept.extend(TOKENS[5:8]), LOGITS[7])
    orphan = other.context([5])
    other.close()
    with pytest.raises(ValueError, match="LLM is closed"):
        orphan.extend([1])


def test_cached_prefixes_give_way_to_max_contexts(llm):
    llm.generate([[1], [2], [3]], greedy(1))
    contexts = [root := llm.context([7]), *(root.fork() for _ in range(15))]
    assert llm.stats().free_pages == {"sliding": 11, "global": 23}
    with pytest.raises(jp.OutOfPages, match="max_contexts is 16"):
        root.fork()
    with pytest.raises(jp.OutOfPages, match="max_contexts is 16"):
        llm.generate(contexts[:1], greedy(1), keep=True)


def test_contexts_that_leave_too_few_pages_are_unharmed(llm):
    large, small = llm.context(ids(0, 250)), llm.context(TOKENS[:50])
    before = llm.stats().free_pages
    attempts = [
        lambda: llm.generate([[5], ids(1, 100)], greedy(4)),
        lambda: llm.generate(small, greedy(200), keep=True),
        lambda: llm.context(ids(1, 100)),
        lambda: small.extend(ids(1, 100)),
    ]
    for attempt in attempts:
        with pytest.raises(jp.OutOfPages, match="close some contexts"):
            attempt()
        llm.clear_cache()
        assert llm.stats().free_pages == before
    assert_logits(small.extend(TOKENS[50:]), LOGITS[-1])
    assert_logits(large.extend([5]), fresh([*ids(0, 250), 5])[-1])


@pytest.mark.parametrize(("program", "count"), [("forward", 1), ("forward", 3), ("decode", 5)])
def test_ctrl_c_loses_nothing(llm, monkeypatch, ctrl_c, program, count):
    ctx = llm.context(TOKENS[:50])
    after_calls(monkeypatch, program, count, ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        llm.generate([ctx, ids(0, 70)], greedy(30, n=2), keep=True)
    computed = llm.stats().prefill_tokens
    assert_logits(ctx.extend(TOKENS[50:]), LOGITS[-1])
    assert llm.stats().prefill_tokens == computed + 50


def test_an_interrupted_extend_is_undone(llm, monkeypatch, ctrl_c):
    ctx = llm.context(TOKENS[:50])
    after_calls(monkeypatch, "forward", 2, ctrl_c)
    with pytest.raises(KeyboardInterrupt):
        ctx.extend(ids(0, 100))
    assert_logits(ctx.extend(TOKENS[50:]), LOGITS[-1])


def test_after_a_failed_step_contexts_recompute(llm, monkeypatch):
    ctx = llm.context(TOKENS[:50])
    after_calls(monkeypatch, "decode", 2, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        llm.generate(ids(0, 9), greedy(9))
    assert_logits(ctx.logits, LOGITS[49])


def test_a_context_collected_in_the_middle_of_a_step(llm, monkeypatch):
    doomed = [llm.context(TOKENS[:40])]
    after_calls(monkeypatch, "decode", 3, lambda: (doomed.clear(), gc.collect()))
    [result] = llm.generate(TOKENS[:45], greedy(30))
    assert result.num_cached_tokens == 40
    assert_follows_oracle(TOKENS[:45], result.outputs[0], greedy=True)


@pytest.mark.parametrize("edit", ["extend", "rewind", "generate", "interrupt"])
def test_a_failed_edit_leaves_a_fork_its_shared_pages(llm, monkeypatch, ctrl_c, edit):
    first = llm.context(ids(0, 200))
    second = first.fork()
    first.extend(ids(1, 40))
    before = llm.stats()
    if edit == "interrupt":
        after_calls(monkeypatch, "forward", 2, ctrl_c)
    with pytest.raises(KeyboardInterrupt if edit == "interrupt" else jp.OutOfPages):
        {
            "extend": lambda: second.extend(ids(2, 180)),
            "rewind": lambda: second.rewind(170),
            "generate": lambda: second.generate(greedy(180)),
            "interrupt": lambda: second.extend(ids(2, 90)),
        }[edit]()
    after = llm.stats()
    assert after.free_pages == before.free_pages
    assert_logits(second.extend([5]), fresh([*ids(0, 200), 5])[-1])
    assert llm.stats().prefill_tokens == after.prefill_tokens + 1


def test_edits_fit_wherever_their_results_do(llm):
    with llm.context(ids(0, 380)) as ctx:
        ctx.rewind(300)  # The old and the new pages do not fit side by side.
        assert_logits(ctx.logits, fresh(ids(0, 300))[-1])
    contexts = [llm.context(ids(seed, 40)) for seed in range(5)]
    assert_follows_oracle(ids(0, 40), contexts[0].generate(greedy(40)), greedy=True)


def test_a_context_is_not_reused_while_it_grows(llm):
    first = llm.context(TOKENS[:90])
    second = first.fork()
    second.rewind(0)
    _, logits = llm.extend([first, second], [ids(1, 80), TOKENS])
    assert_logits(logits, LOGITS[-1])


def test_a_preempted_reply_forks_from_its_context_again():
    llm = engine(prefix_cache=False)
    [result] = llm.generate(llm.context(ids(0, 200)), greedy(60, n=4))
    assert llm.stats().preemptions > 0
    for output in result.outputs:
        assert_follows_oracle(ids(0, 200), output, greedy=True)


@pytest.mark.slow
def test_one_row_and_one_context():
    llm = engine(max_seqs=1, max_contexts=1)
    ctx = llm.context(TOKENS[:30])
    for output in llm.generate(TOKENS[:40], greedy(9, n=2))[0].outputs:
        assert_follows_oracle(TOKENS[:40], output, greedy=True)
    assert_follows_oracle(TOKENS[:30], ctx.generate(greedy(9)), greedy=True)
