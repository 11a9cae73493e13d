"""`TopTokens` as an engine's retention, and `Quest`, under continuous batching."""

import numpy as np
import pytest

import jaxpaged as jp
from jaxpaged.scores import H2O, TOVA, KeyDiff, KeyNorm, Observed, SnapKV, Streaming
from tests.methods import oracle
from tests.support import assert_logits, assert_no_page_lost, engine, fresh, greedy, ids, tiny

slow = pytest.mark.slow
PROMPTS = [ids(seed, length) for seed, length in enumerate((97, 20, 65, 48, 33))]
PROMPTS.append(PROMPTS[0][:80] + PROMPTS[1])
SCORES = KeyNorm(), KeyDiff(), Streaming(), TOVA(), SnapKV(8, 3), Observed(), H2O(8)


def assert_twins_follow(prompt, result, **how):
    first, second = result.outputs
    oracle.assert_follows(prompt, first, **how)
    assert second.token_ids == first.token_ids
    np.testing.assert_allclose(second.logprobs, first.logprobs, rtol=0, atol=1e-3)


def check(policy, name, **options):
    """Six requests with two samples each equal the oracle. Returns the preemptions."""
    model = tiny(name)
    llm = engine(model, retention=policy, **options)
    for prompt, result in zip(PROMPTS, llm.generate(PROMPTS, greedy(40, n=2)), strict=True):
        how = (
            {"retention": policy}
            if policy.interval != "prompt"
            else {"edits": [(len(prompt), policy)]}
        )
        assert_twins_follow(prompt, result, model=model, **how)
    assert_no_page_lost(llm)
    return llm.stats().preemptions


@pytest.mark.parametrize("interval", [pytest.param("prompt", marks=slow), 24])
def test_a_policy_survives_preemption(interval):
    assert check(jp.TopTokens(30, H2O(8), interval), "llama", num_pages=9)


@slow
@pytest.mark.parametrize("interval", [pytest.param("prompt", marks=pytest.mark.long), 20])
@pytest.mark.parametrize("score", SCORES, ids=repr)
def test_each_score_equals_the_oracle_whatever_the_chunks_and_preemptions(score, interval):
    policy, pages = jp.TopTokens(30, score, interval), {"sliding": 12, "global": 9}
    assert check(policy, "gemma4-edge", num_pages=pages)
    check(policy, "gemma4-edge", num_pages=64, chunk_size=7)


@slow
@pytest.mark.parametrize(
    "policy",
    [
        jp.TopTokens(20, SnapKV(16, 3), 8, rerotate=True),
        jp.TopTokens([40, 9, 20], H2O(4), 16, head_share=0.3),
        jp.TopTokens(20, SnapKV(8, 3), 80),
    ],
    ids=repr,
)
def test_moved_keys_uneven_heads_and_long_intervals(policy):
    check(policy, "llama", num_pages=20)


@slow
def test_the_pages_that_a_prompt_gives_back_admit_other_requests():
    llm, running = engine(tiny("llama"), retention=jp.TopTokens(8, KeyDiff()), num_pages=14), []
    futures = [
        llm.submit(ids(seed, 96), greedy(16), on_update=lambda _, i=seed: running.append(i))
        for seed in range(4)
    ]
    assert all(len(x.result().outputs[0].token_ids) == 16 for x in futures)
    # Each needs 7 pages uncompressed, but the fourth starts before the first has finished.
    assert running.index(3) < len(running) - running[::-1].index(0)
    assert llm.stats().preemptions == 0


@slow
@pytest.mark.parametrize("name", [pytest.param("llama", marks=pytest.mark.long), "gemma4-dense"])
def test_a_sequence_outgrows_its_pool_and_the_models_positions(name):
    model, policy = (
        tiny(name, max_position_embeddings=64),
        jp.TopTokens(24, Streaming(), 16, rerotate=True),
    )
    llm, prompt = engine(model, retention=policy, num_pages=5, max_len=400), ids(7, 300)
    [result] = llm.generate(prompt, greedy(20))
    oracle.assert_follows(prompt, result.outputs[0], model=model, retention=policy)
    with pytest.raises(ValueError, match="an interval and rerotate"):
        engine(model, retention=jp.TopTokens(24, Streaming(), 16), max_len=400)


def test_a_context_carries_its_totals_through_forks_rewinds_and_edits():
    model, policy, tokens = tiny("llama"), jp.TopTokens(30, H2O(8), 24), ids(8, 128)
    llm, smaller = engine(model, retention=policy, num_pages=9), jp.TopTokens(12, H2O(8))
    with llm.context(tokens[:60]) as context, context.fork() as fork:
        fork.compress(smaller)
        want = oracle.logits(tokens, [(60, smaller)], model, policy)
        assert_logits(fork.extend(tokens[60:], all_logits=True), want[60:])
        assert llm.stats().prefill_tokens == 128
        context.rewind(55)
        want = oracle.logits(tokens, [], model, policy)
        assert_logits(context.extend(tokens[55:], all_logits=True), want[55:])


@slow
@pytest.mark.parametrize("interval", [pytest.param("prompt", marks=pytest.mark.long), 24])
def test_nothing_compiles_after_warmup(interval):
    llm = engine(retention=jp.TopTokens(30, Observed(), interval), max_contexts=17)
    llm.warmup()
    before = llm.stats().compiles
    llm.generate([*PROMPTS, ids(9, 300)], greedy(30, n=2))
    with llm.context(PROMPTS[0]) as context:
        context.generate(greedy(30))
    assert llm.stats().compiles == before


@pytest.mark.parametrize("name", ["llama", pytest.param("gemma4-edge", marks=pytest.mark.long)])
def test_quest_reads_the_pages_with_the_best_bounds_whatever_is_preempted(name):
    model, quest = tiny(name), jp.Quest(2, dense_layers=2 if name != "llama" else 1)
    llm = engine(model, sparse=quest, num_pages=12)
    for prompt, result in zip(PROMPTS, llm.generate(PROMPTS, greedy(40, n=2)), strict=True):
        assert_twins_follow(prompt, result, model=model, quest=(quest, len(prompt)))
    assert llm.stats().preemptions
    longer = PROMPTS[1] + llm.generate(PROMPTS[1], greedy(40))[0].outputs[0].token_ids
    [result] = llm.generate(longer, greedy(4))
    assert 0 < result.num_cached_tokens <= len(PROMPTS[1])
    oracle.assert_follows(longer, result.outputs[0], model=model, quest=(quest, len(longer)))
    assert_no_page_lost(llm)


@slow
def test_quest_keeps_its_bounds_through_forks_rewinds_transforms_and_restores(tmp_path):
    model, quest, tokens, other = tiny("llama"), jp.Quest(3, 0), ids(1, 190), ids(2, 70)
    llm, flip = engine(model, sparse=quest, num_pages=40), lambda _, k, v: (-k, v)

    def extend(context, new, edits=(), prompt=70):
        want = oracle.logits(context.token_ids + new, edits, model, quest=(quest, prompt))
        assert_logits(context.extend(new, all_logits=True), want[-len(new) :])

    with llm.context(tokens[:70]) as context, context.fork() as fork:
        extend(context, tokens[70:])
        extend(fork, other)
        context.rewind(100)
        extend(context, other[:30])
        context.transform(flip)
        context.save(tmp_path)
        extend(context, other[30:], [(130, flip)])
        extend(llm.restore(tmp_path), other, [(130, flip)])
        fork.rewind(40)
        extend(fork, other, prompt=40)
        with pytest.raises(ValueError, match="evicts nothing"):
            fork.compress(jp.TopTokens(8, KeyNorm()))
    with pytest.raises(jp.CheckpointError, match=r"saved under the sparse attention .*quest"):
        engine(model, num_pages=40).restore(tmp_path)


@slow
def test_quest_with_every_page_is_full_attention():
    llm, tokens = engine(tiny("llama"), sparse=jp.Quest(12, 0), num_pages=12), ids(1, 150)
    got = llm.context(tokens[:30]).extend(tokens[30:], all_logits=True)
    assert_logits(got, fresh(tokens, tiny("llama"))[30:])
    sparse = oracle.logits(tokens, model=tiny("llama"), quest=(jp.Quest(2, 0), 30))
    assert np.abs(got - sparse[30:]).max() > 1


@pytest.mark.slow
def test_a_prompt_that_an_edit_preempts_after_its_first_token_does_not_draw_it_again():
    model, policy = tiny("qwen2"), jp.TopTokens(16, KeyDiff(), interval=8)
    llm = engine(model, page_size=4, num_pages=14, max_len=48, retention=policy)
    prompts = [list(range(3, 42)), list(range(3, 22))]
    results = llm.generate(prompts, [greedy(4, n=2), greedy(4)])
    assert llm.stats().preemptions and results[1].outputs[0].token_ids == [138, 223, 86, 168]
    for prompt, result in zip(prompts, results, strict=True):
        for output in result.outputs:
            oracle.assert_follows(prompt, output, model=model, retention=policy)


@pytest.mark.parametrize(
    "options", [{"retention": jp.TopTokens(1, KeyDiff())}, {"sparse": jp.Quest(1, 0)}], ids=str
)
def test_scores_that_would_be_the_baseline_s_are_refused(options):
    llm = engine(tiny("llama"), num_pages=24, **options)
    for call in (llm.score, lambda x: llm.generate(x, greedy(1, prompt_logprobs=0))):
        with pytest.raises(ValueError, match="would be the baseline's"):
            call(ids(0, 40))


def test_so_are_those_of_a_context_that_ends_at_an_edit():
    context = (llm := engine(tiny("llama"), num_pages=24)).context(ids(0, 40))
    context.compress(jp.TopTokens(1, KeyDiff()))
    for call in (llm.score, lambda x: llm.generate(x, greedy(1, prompt_logprobs=0))):
        with pytest.raises(ValueError, match="would be the baseline's"):
            call(context)
