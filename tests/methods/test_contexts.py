"""Edits of a context, against the dense oracle with the same tokens masked."""

import jax.numpy as jnp
import numpy as np
import pytest

import jaxpaged as jp
from jaxpaged.scores import H2O, TOVA, KeyDiff, KeyNorm, Observed, SnapKV, Streaming
from tests.methods import oracle
from tests.methods.scenarios import edit, halve
from tests.support import (
    assert_logits,
    assert_no_page_lost,
    engine,
    fresh,
    greedy,
    ids,
    paged,
    tiny,
)

DOCUMENT, QUESTION = ids(1, 101), ids(2, 20)
SNAP = jp.TopTokens(24, SnapKV(8, 3))
slow = pytest.mark.slow
POLICIES = [
    SNAP,
    jp.TopTokens(24, H2O(8), head_share=0.25),
    jp.TopTokens(24, KeyDiff(), rerotate=True),
    pytest.param(jp.TopTokens(30, KeyNorm()), marks=slow),
    pytest.param(jp.TopTokens(17, Streaming()), marks=slow),
    pytest.param(jp.TopTokens(1, TOVA()), marks=slow),
    pytest.param(jp.TopTokens([0, 60, 0, 12], Observed()), marks=slow),
    pytest.param(jp.TopTokens(24, SnapKV(8, 4), head_share=0.0), marks=slow),
]


@pytest.fixture
def llm():
    llm = engine(num_pages={"sliding": 16, "global": 32})
    yield llm
    assert_no_page_lost(llm)


def answer(context, edits, model=None):
    """Extends it by the question, as the oracle does."""
    want = oracle.logits(context.token_ids + QUESTION, edits, model)[-len(QUESTION) :]
    assert_logits(context.extend(QUESTION, all_logits=True), want)


def test_with_no_edit_the_oracle_is_the_dense_cache():
    assert_logits(oracle.logits(DOCUMENT), fresh(DOCUMENT))


@pytest.mark.parametrize("policy", POLICIES, ids=repr)
def test_a_compressed_fork_masks_what_it_dropped_and_leaves_its_parent(llm, policy):
    with llm.context(DOCUMENT) as full, full.fork() as small:
        small.compress(policy)
        assert small.token_ids == DOCUMENT
        np.testing.assert_array_equal(small.logits, full.logits)
        layers = oracle.run(DOCUMENT, [(101, policy)])[1]
        mean = np.mean([layers[i].held.sum(axis=1) for i in (1, 3)])
        assert mean <= 16 * small.pages["global"] < mean + 32
        for index in (1, 3):
            keys, _, positions = small.read(index)
            for head, held in enumerate(layers[index].held):
                kept = np.flatnonzero(held).tolist()
                assert positions[:, head].tolist() == kept + [-1] * (len(positions) - len(kept))
                want = layers[index].keys[head, kept]
                np.testing.assert_allclose(keys[: len(kept), head], want, atol=1e-3)
        answer(small, [(101, policy)])
        answer(full, [])


@slow
@pytest.mark.parametrize("name", [pytest.param("llama", marks=pytest.mark.long), "gemma4-edge"])
def test_edits_compose_and_are_replayed_where_they_were_made(name):
    llm, model = engine(tiny(name), num_pages=40), tiny(name)
    moved = jp.TopTokens(40, KeyDiff(), rerotate=True)
    edits = [(50, moved), (70, halve), (70, jp.TopTokens(30, Observed(), head_share=0.5))]
    edits += [(75, SNAP), (101, jp.TopTokens(20, TOVA(), rerotate=True))]
    with llm.context(DOCUMENT[:50]) as context:
        for length, change in edits:
            if length > len(context):
                context.extend(DOCUMENT[len(context) : length])
            edit(context, change)
        answer(context, edits, model)
        llm.sleep()
        answer(context, edits, model)
        context.rewind(72)
        answer(context, edits[:3], model)
        context.rewind(49)
        answer(context, [], model)
        assert context.read(1).positions.ndim == 1
    assert_no_page_lost(llm)


@pytest.mark.xla_too
def test_a_rewind_to_an_edit_keeps_it_and_computes_nothing():
    llm = engine(tiny("llama"), num_pages=40)
    with llm.context(DOCUMENT) as context:
        before = context.logits
        context.compress(SNAP)
        context.generate(greedy(20))
        computed = llm.stats().prefill_tokens
        context.rewind(101)
        np.testing.assert_array_equal(context.logits, before)
        [result] = llm.generate(context, greedy(8))
        assert llm.stats().prefill_tokens == computed
        oracle.assert_follows(DOCUMENT, result.outputs[0], [(101, SNAP)], tiny("llama"))


@pytest.mark.parametrize("change", [SNAP, halve])
def test_no_later_request_sees_an_edit(llm, change):
    with llm.context(DOCUMENT) as context:
        edit(context, change)
        for prompt in (context, DOCUMENT, DOCUMENT + QUESTION):
            [result] = llm.generate(prompt, greedy(6))
            edits = [(101, change)] if prompt is context else []
            oracle.assert_follows(result.prompt_token_ids, result.outputs[0], edits)
        longer = DOCUMENT + llm.generate(context, greedy(20))[0].outputs[0].token_ids
        oracle.assert_follows(longer, llm.generate(longer, greedy(4))[0].outputs[0])


@slow
def test_forks_of_a_compressed_context_decode_together_on_shared_pages():
    llm, document = engine(tiny("llama"), num_pages=64), ids(3, 300)
    policy = jp.TopTokens(170, KeyDiff(), head_share=0.5)
    with llm.context(document) as context:
        context.compress(policy)
        forks = [context.fork() for _ in range(3)]
        llm.extend(forks, [[5], [6, 7], [8]])
        assert 64 - llm.stats().free_pages["global"] == context.pages["global"] + 3
        for fork, result in zip(forks, llm.generate(forks, greedy(12)), strict=True):
            oracle.assert_follows(fork.token_ids, result.outputs[0], [(300, policy)], tiny("llama"))


def test_scores_of_attention_run_no_token_again_or_share_one_replay(llm):
    with llm.context(DOCUMENT) as full:
        forks = [full.fork() for _ in range(4)]
        for fork, score in zip(forks, [SNAP.score, TOVA()], strict=False):
            fork.compress(jp.TopTokens(24, score))
        assert llm.stats().prefill_tokens == 101  # Though the sliding layers' pages are gone.
        for fork, budget in zip(forks[2:], (24, 30), strict=True):
            fork.compress(jp.TopTokens(budget, H2O(8)))
            fork.close()
        assert llm.stats().prefill_tokens == 202
        for fork in forks:
            fork.close()


def test_a_new_budget_or_length_compiles_nothing(llm):
    for length, budget in ((101, 24), (90, 40), (120, 9)):
        with llm.context(ids(length, length)) as context:
            before = llm.stats().compiles
            context.compress(jp.TopTokens(budget, SNAP.score))
            assert length == 101 or llm.stats().compiles == before


def test_a_sole_holder_is_edited_in_a_full_pool_and_a_fork_is_refused():
    llm = engine(tiny("llama"), num_pages=7, max_len=128)
    with llm.context(DOCUMENT) as context:
        with context.fork() as fork:
            for change in (jp.TopTokens(24, KeyDiff()), halve):
                with pytest.raises(jp.OutOfPages, match="more global pages to copy into"):
                    edit(fork, change)
            assert_logits(fork.logits, context.logits)
            np.testing.assert_array_equal(fork.read(0).keys, context.read(0).keys)
        whole = context.nbytes
        context.transform(halve)
        context.compress(policy := jp.TopTokens(24, KeyDiff()))
        assert (whole, context.nbytes) == (7 * 3 * 2 * 16 * 2 * 32 * 4, whole // 7 * 3)
        answer(context, [(101, halve), (101, policy)], tiny("llama"))


def test_a_nan_ranks_last_and_padding_is_never_kept(llm):
    def only_odd(tokens):
        scores = jnp.where(tokens.positions % 2, -jnp.inf, jnp.nan)
        return jnp.where(tokens.filled, scores, jnp.inf)

    with llm.context(DOCUMENT) as context:
        context.compress(jp.TopTokens(52, only_odd))
        assert context.read(3).positions[:, 0].tolist() == [0, 1, 2, *range(3, 101, 2)]


def fails(*_):
    raise KeyError("mine")


@pytest.mark.parametrize(
    ("act", "error", "cause"),
    [
        (lambda x: x.compress(jp.TopTokens(0, KeyNorm())), ValueError, "budget must be at least 1"),
        (lambda x: x.compress(jp.TopTokens(31, SnapKV())), ValueError, "always keeps 32"),
        (lambda x: x.compress(jp.TopTokens([9, 9, 9, 3], H2O(4))), ValueError, r"budget\[3\] is 3"),
        (lambda x: x.compress(jp.TopTokens([9, 9], KeyNorm())), ValueError, "has 4 layers"),
        (lambda x: x.compress(jp.TopTokens(9, KeyNorm)), TypeError, "function of Tokens"),
        (lambda x: x.compress(jp.TopTokens(9, lambda t: t.keys)), ValueError, "kv_heads, tokens"),
        (lambda x: x.compress(jp.TopTokens(9, lambda t: t.queries(65))), ValueError, "at most 64"),
        (lambda x: x.compress(jp.TopTokens(9, fails)), KeyError, "mine"),
        (
            lambda x: x.compress(jp.TopTokens([9, 9, 9, 8], TOVA(), rerotate=True)),
            ValueError,
            "one budget",
        ),
        (lambda x: x.compress(jp.TopTokens(9, TOVA(), head_share=2)), ValueError, "head_share"),
        (
            lambda x: x.compress(jp.SinkWindow(4, 16)),
            TypeError,
            "takes a method that chooses tokens",
        ),
        (lambda x: x.transform(lambda i, k, v: (k, v[1:] if i else v)), ValueError, "for layer"),
        (lambda x: x.transform(lambda i, k, v: k), ValueError, "keys and values"),
        (lambda x: x.transform(fails), KeyError, "mine"),
        (lambda x: x.transform(3), TypeError, "takes a function"),
    ],
)
def test_a_bad_edit_names_its_cause_and_leaves_the_context(llm, act, error, cause):
    with llm.context(DOCUMENT[:40]) as context:
        before = context.read(1)
        with pytest.raises(error, match=cause):
            act(context)
        np.testing.assert_equal(context.read(1), before)


def test_what_a_model_cannot_do_is_refused():
    spec = jp.KVSpec([jp.LayerSpec(2, 1, 8)], 16, 64)
    with pytest.raises(ValueError, match=r"layers \[0\], which have no RoPE"):
        jp.TopTokens(4, KeyNorm(), rerotate=True).kept_limits(spec, None)
    with pytest.raises(ValueError, match="all of this model's are sliding"):
        paged(tiny("mistral"), num_pages=2).kv.compress(0, SNAP)
    with pytest.raises(ValueError, match="a sliding layer keeps its window"):
        engine(retention={"sliding": SNAP})
