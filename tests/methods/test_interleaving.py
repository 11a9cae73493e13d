"""Edits among other work: steps launched ahead, failures, sleep, and neighbours."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxpaged as jp
from jaxpaged.scores import H2O, KeyDiff
from tests.methods import oracle
from tests.methods.scenarios import halve
from tests.support import (
    LETTERS,
    assert_logits,
    assert_no_page_lost,
    assert_same_tree,
    engine,
    greedy,
    ids,
    tiny,
    with_letters,
)

pytestmark = pytest.mark.slow
TOKENS, EVERY_24 = ids(1, 128), jp.TopTokens(30, H2O(8), 24)


def test_a_reply_is_of_the_context_as_it_was_whatever_comes_between_its_steps(tmp_path):
    llm = engine(with_letters(tmp_path, model="llama"), retention=EVERY_24, num_pages=9)
    want = llm.generate(TOKENS[:60], greedy(40))[0].outputs[0]
    oracle.assert_follows(TOKENS[:60], want, model=tiny("llama"), retention=EVERY_24)
    assert set(want.text) <= set(LETTERS) and len(want.text) > 30
    acts = [
        lambda x: x.compress(jp.TopTokens(9, H2O(8))),
        lambda x: (x.transform(halve), llm.sleep()),
        lambda x: (x.rewind(50), x.extend(TOKENS[:30])),
    ]
    for act in acts:
        for tokens in (1, 11, 12, 13):  # Around the compression at 72.
            with llm.context(TOKENS[:60]) as context:
                stream = llm.stream(context, greedy(40))
                text = "".join(next(stream) for _ in range(tokens))
                act(context)
                assert text + "".join(stream) == want.text
    assert_no_page_lost(llm)


def test_a_reply_may_stop_or_be_dropped_while_a_compression_is_launched_ahead(tmp_path):
    llm = engine(with_letters(tmp_path, model="llama"), retention=EVERY_24, num_pages=9)
    reply = llm.generate(TOKENS[:36], greedy(20))[0].outputs[0].token_ids
    want = oracle.logits(TOKENS[:36] + reply, [], tiny("llama"), EVERY_24)
    for count in (11, 12, 13):  # The first compression is at 48.
        stream = llm.stream(TOKENS[:36], greedy(20))
        for _ in range(count):
            next(stream)
        stream.close()
        with llm.context(TOKENS[:36]) as context:
            stop = "".join(LETTERS[token - 2] for token in reply[:count])
            context.generate(greedy(20, stop=[stop]))
            assert len(context) == 36 + count
            assert_logits(context.logits, want[35 + count])
            assert_logits(context.extend(reply[count:]), want[-1])
        assert_logits(llm.context(TOKENS[:36] + reply).logits, want[-1])
    assert_no_page_lost(llm)


def test_a_replay_that_found_no_room_to_compress_does_so_the_next_time():
    model, policy = tiny("llama"), jp.TopTokens(30, KeyDiff(), 48)
    llm = engine(model, retention=policy, num_pages=6)
    context = llm.context(TOKENS[:60])
    llm.sleep()
    others = llm.context(TOKENS[:40]), llm.context(ids(2, 30))  # It will share two pages.
    with pytest.raises(jp.OutOfPages, match="an edit of 48 tokens"):
        context.extend([5])
    for other in others:
        other.close()
    assert_logits(context.extend(TOKENS[60:70]), oracle.logits(TOKENS, [], model, policy)[69])


def test_a_replay_that_fails_at_one_edit_can_be_rewound_to_an_earlier_one():
    model, policy = tiny("llama"), jp.TopTokens(24, KeyDiff())
    llm = engine(model, num_pages=40)
    context = llm.context(TOKENS[:60])
    context.compress(policy)
    context.extend(TOKENS[60:70])
    context.transform(lambda layer, keys, values: (keys, np.asarray(values)))
    llm.update_weights(model)  # Under which the results of NumPy's transform no longer hold.
    neighbour = llm.submit(ids(2, 20), greedy(30))
    with pytest.raises(ValueError, match="cannot be replayed"):
        context.extend([5])
    oracle.assert_follows(ids(2, 20), neighbour.result().outputs[0], model=model)
    context.rewind(60)
    assert_logits(context.logits, oracle.logits(TOKENS[:60], model=model)[-1])


def test_each_head_gets_the_share_that_it_is_sure_of_and_no_more_than_is_at_stake():
    def always(tokens):
        return jnp.full(tokens.positions.shape, jnp.inf)

    def counts():
        return (context.read(0).positions >= 0).sum(axis=0).tolist()

    context = engine(tiny("llama"), num_pages=40).context(TOKENS)
    context.compress(jp.TopTokens(40, always, head_share=0.25))
    assert counts() == [70, 10]
    context.compress(jp.TopTokens(32, always, head_share=0.75))
    assert counts() == [40, 10]


@pytest.mark.parametrize("options", [{"retention": EVERY_24}, {"sparse": jp.Quest(2, 0)}], ids=str)
def test_deterministic_bits_do_not_depend_on_neighbours_or_preemptions(options):
    llm = engine(tiny("llama"), deterministic=True, num_pages=10, **options)
    prompts = [ids(seed, length) for seed, length in enumerate((45, 70, 29, 61))]
    together = [x.outputs for x in llm.generate(prompts, greedy(40))]
    assert llm.stats().preemptions
    llm.clear_cache()
    assert [llm.generate(x, greedy(40))[0].outputs for x in prompts] == together

    whole, pieces = llm.context(TOKENS[:20]), llm.context(TOKENS[:20])
    logits = whole.extend(TOKENS[20:70])
    for start, end in ((20, 21), (21, 38), (38, 61), (61, 70)):
        last = pieces.extend(TOKENS[start:end])
    np.testing.assert_array_equal(last, logits)
    # A change in the totals' last bits would show in the logits only at a near tie.
    assert_same_tree(*(x._handle.sequence.observation for x in (whole, pieces)))
