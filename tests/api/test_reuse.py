"""The prefix cache, preemption, and forks against the reset loop."""

import dataclasses

import numpy as np
import pytest

import jaxpaged as jp
from jaxpaged.engine.prefix_index import PrefixIndex
from jaxpaged.engine.sequence import Sequence
from tests.support import (
    SMOLLM,
    assert_follows_oracle,
    assert_no_page_lost,
    engine,
    golden,
    greedy,
    ids,
    runner_of,
    tiny,
)

TOKENS = golden()["tokens"].tolist()
THREE = jp.SamplingParams(n=3, temperature=0.8, top_k=40, seed=0, max_tokens=24, ignore_eos=True)


def cached(llm, prompts, max_tokens=4):
    """How much of each prompt was cached, once its reply has been checked against a fresh run."""
    results = llm.generate(prompts, greedy(max_tokens))
    for result in results:
        assert_follows_oracle(result.prompt_token_ids, result.outputs[0], greedy=True)
    return [result.num_cached_tokens for result in results]


@pytest.mark.parametrize("length", [32, 39, 40, 100])
def test_a_repeated_prompt_replays_only_its_last_token(llm, length):
    assert cached(llm, TOKENS[:length]) == [0]
    shared = llm._engine._cache.find(Sequence(TOKENS), length, None).entry.slot
    before = runner_of(llm).cache.export(shared)[1]
    assert cached(llm, TOKENS[:length]) == [length - 1]
    assert llm.stats().prefill_tokens == length + 1
    np.testing.assert_equal(runner_of(llm).cache.export(shared)[1], before)


def test_a_hit_needs_the_window_in_every_group(llm):
    cached(llm, TOKENS, max_tokens=1)
    assert cached(llm, TOKENS[:96] + ids(0, 9)) == [96]
    assert cached(llm, TOKENS[:64] + ids(1, 9)) == [0]


def test_a_conversation_goes_on_from_its_last_reply(llm):
    reply = llm.generate(TOKENS[:50], greedy(40))[0].outputs[0].token_ids
    assert cached(llm, TOKENS[:50] + reply + ids(0, 9)) == [89]


@pytest.mark.parametrize("together", [False, True])
def test_the_third_request_reuses_a_prefix_whose_tails_pass_the_window(llm, together):
    prompts = [TOKENS[:50] + ids(seed, 45) for seed in range(4)]
    hits = cached(llm, prompts) if together else [cached(llm, x)[0] for x in prompts]
    assert hits == [0, 0, 48, 48]


def test_pages_are_not_offered_before_they_are_written(llm):
    hog = llm.context(ids(0, 22 * 16))
    with pytest.raises(jp.OutOfPages):
        llm.generate(TOKENS[:64], greedy(2))
    hog.close()
    assert cached(llm, TOKENS[:64]) == [0]


def test_a_prompt_that_is_preempted_halfway_is_computed_again(llm):
    with llm.context(ids(0, 20)) as context:
        scheduler = llm._engine._scheduler
        schedule = scheduler.schedule

        def preempting():
            started = any(job.sequence.num_computed for job in scheduler.running)
            if started and not scheduler.preemptions:
                scheduler._preempt(scheduler.running)
            return schedule()

        scheduler.schedule = preempting
        assert cached(llm, TOKENS[:64]) == [0]
        assert scheduler.preemptions == 1
        assert llm.stats().prefill_tokens == len(context) + 32 + 64


def test_a_look_up_does_not_scan_the_entries():
    class Counted(int):
        uses = 0
        __hash__ = int.__hash__

        def __eq__(self, other):
            Counted.uses += 1
            return int(self) == int(other)

    index, uses = PrefixIndex(16), []
    for entries in (range(3), range(3, 1000)):
        for entry in entries:
            index.add(entry, TOKENS[:32] + [entry] * 20, floor=0, salt=None)
        Counted.uses = 0
        assert index.find([Counted(x) for x in TOKENS[:32] + [2] * 30], 61, None) == (2, 52, 48)
        uses.append(Counted.uses)
    assert uses[0] == uses[1]


def test_preempted_requests_match_fresh_runs(llm):
    ctx = llm.context(TOKENS[:40])
    cached(llm, [ids(seed, 60) for seed in range(5)], max_tokens=70)
    assert llm.stats().preemptions > 0
    computed = llm.stats().prefill_tokens
    ctx.extend([5])
    assert llm.stats().prefill_tokens == computed + 1


def test_a_request_that_can_never_fit_ends_with_a_reason(llm):
    with pytest.raises(jp.OutOfPages):
        llm.generate(ids(0, 385))
    [output] = llm.generate(ids(0, 380), greedy(20))[0].outputs
    assert (len(output.token_ids), output.finish_reason) == (4, "length")
    assert cached(llm, ids(1, 10)) == [0]


def assert_forks_equal_the_reset_loop(llm, prompt):
    forks = llm.generate(prompt, THREE)[0].outputs
    assert llm.stats().prefill_tokens == len(prompt)
    assert len({tuple(output.token_ids) for output in forks}) == 3
    each = [dataclasses.replace(THREE, n=1, first_sample=index) for index in range(3)]
    assert forks == [llm.generate(prompt, params)[0].outputs[0] for params in each]
    assert llm.stats().prefill_tokens == 4 * len(prompt)
    with llm.context(prompt) as root:
        for output, params in zip(forks, each, strict=True):
            with root.fork() as fork:
                assert fork.generate(params) == output
    assert llm.stats().free_pages == llm.stats().total_pages
    return forks


def dense_reset_loop(model, prompt, sample):
    kv = jp.DenseKV.create(model.kv_spec, max_seqs=1, max_len=128)
    tokens, reply = prompt, []
    for _ in range(THREE.max_tokens):
        logits, kv, _ = jp.step(model, kv, jp.Batch.pack({0: tokens}))
        tokens = jp.sample(logits, THREE, kv.lengths, samples=sample).tolist()
        reply += tokens
    return reply


def test_forks_equal_the_reset_loop_across_the_window():
    llm = engine(deterministic=True, prefix_cache=False, num_pages=16)
    forks = assert_forks_equal_the_reset_loop(llm, TOKENS[:37])
    assert [x.token_ids for x in forks] == [
        dense_reset_loop(tiny(), TOKENS[:37], i) for i in range(3)
    ]


@pytest.mark.long
@pytest.mark.hub
def test_forks_equal_the_reset_loop_on_a_real_model():
    llm = jp.LLM(SMOLLM, deterministic=True, prefix_cache=False, num_pages=16)
    prompt = llm.encode([{"role": "user", "content": "Tell me a story about a lighthouse."}])
    for index, output in enumerate(assert_forks_equal_the_reset_loop(llm, prompt)):
        assert output.text == llm.tokenizer.decode(dense_reset_loop(llm.model, prompt, index))


@pytest.mark.slow
def test_deterministic_bits_survive_neighbours_hits_and_preemption():
    prompts = [TOKENS[:50] + ids(seed, 7 * seed) for seed in range(4)]
    params = dataclasses.replace(THREE, n=2, max_tokens=70)
    roomy = engine(deterministic=True, prefix_cache=False, num_pages=200, chunk_size=7)
    alone = [roomy.generate(prompt, params)[0].outputs for prompt in prompts]
    tight = engine(deterministic=True, num_pages=16)
    results = tight.generate(prompts, params)
    assert [result.outputs for result in results] == alone
    assert (roomy.stats().preemptions, tight.stats().preemptions > 0) == (0, True)
    assert any(result.num_cached_tokens for result in results)
    assert_no_page_lost(tight)


def test_forks_of_a_long_prompt_decode_over_their_shared_pages(llm):
    prompt = ids(0, 200)
    for output in llm.generate(prompt, THREE)[0].outputs:
        assert_follows_oracle(prompt, output)
