"""Each recipe against a plainer way to the same answer."""

import jax
import numpy as np
import optax
import pytest

import jaxpaged as jp
from experiments.recipes.attention_map import attention_map, draw
from experiments.recipes.beam_search import beam_search
from experiments.recipes.own_model import OwnModel
from experiments.recipes.policy_gradient import share_of_even_ids, train
from experiments.recipes.speculate import look_up, speculate
from tests.support import (
    assert_follows_oracle,
    assert_no_page_lost,
    engine,
    fresh,
    greedy,
    ids,
    paged,
    tiny,
)


def plain_beam_search(prompt, width, steps):
    """Every beam is computed from its start on a `DenseKV`, at every step."""
    beams = [(0.0, [])]
    for _ in range(steps):
        candidates = [
            (score + logprob, [*tokens, token])
            for score, tokens in beams
            for token, logprob in enumerate(jax.nn.log_softmax(fresh(prompt + tokens)[-1]).tolist())
        ]
        beams = sorted(candidates, reverse=True)[:width]
    return beams


@pytest.mark.slow
def test_beam_search_equals_a_plain_search_across_the_window():
    prompt, cache = ids(0, 13), paged()
    logits = cache.feed(0, prompt)[-1]
    beams, cache.kv = beam_search(tiny(), cache.kv, logits, width=3, steps=32)
    scores, tokens = zip(*plain_beam_search(prompt, width=3, steps=32), strict=True)
    assert beams.ok
    assert beams.tokens.tolist() == list(tokens)
    np.testing.assert_allclose(beams.scores, scores, rtol=0, atol=1e-2)
    cache.kv.check()
    assert cache.free == cache.kv.total_pages

    logits = cache.feed(0, ids(0, 250))[-1]  # Six tokens short of max_len.
    assert not beam_search(tiny(), cache.kv, logits, width=3, steps=32)[0].ok


def test_look_up_prefers_the_longest_and_then_the_latest_match():
    assert look_up([1, 2, 7, 8, 2, 9, 1, 2], 2) == [7, 8]
    assert look_up([2, 7, 2, 9, 5, 2], 2) == [9, 5]
    assert look_up([1, 2, 3], 2) == look_up([1], 2) == look_up([1, 1], 0) == []


def test_greedy_speculation_gives_the_greedy_text_in_fewer_steps():
    llm, prompt = engine(), ids(0, 20)
    reply, steps = speculate(llm, prompt, 120)
    assert reply == llm.generate(prompt, greedy(120))[0].outputs[0].token_ids
    assert steps < 120
    assert_no_page_lost(llm)


@pytest.mark.slow
def test_the_reward_rises_and_nothing_recompiles(caplog):
    llm = engine()
    steps = train(llm, [ids(0, 5), ids(1, 7)], share_of_even_ids, optax.adam(3e-3), steps=30, n=4)
    first = [next(steps) for _ in range(5)]
    compiles = llm.stats().compiles
    with jax.log_compiles():
        later = list(steps)
    assert np.mean(later[-5:]) > np.mean(first) + 0.2
    assert llm.stats().compiles == compiles
    assert "Compiling" not in caplog.text


@pytest.mark.slow
def test_the_own_model_equals_its_dense_form():
    model, prompt = OwnModel(), ids(0, 64)
    params = jp.SamplingParams(n=2, max_tokens=30, seed=0)
    for output in engine(model).generate(prompt, params, keep=True)[0].outputs:
        assert_follows_oracle(prompt, output, model)
        assert output.context.pages["sliding"] < output.context.pages["global"]


@pytest.mark.slow
@pytest.mark.parametrize(("layer", "visible"), [(2, 24), (1, 40)], ids=["sliding", "global"])
def test_the_attention_map_times_the_cached_values_is_the_layers_output(layer, visible):
    weights, values, output = attention_map(tiny(), ids(0, 40), layer)
    np.testing.assert_allclose(np.einsum("hqk,khd->qhd", weights, values), output, atol=1e-3)
    assert np.flatnonzero(weights[:, -1].sum(axis=0)).tolist() == list(range(40 - visible, 40))
    assert len(draw(weights, "title").axes) == 4 + 1  # The heads and the colour bar.
