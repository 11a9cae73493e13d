"""The recipes that fit and join caches, on tiny models, by what the engine then serves."""

import numpy as np
import pytest
from flax import nnx
from scipy.special import softmax

import jaxpaged as jp
from experiments.recipes import self_study as study
from experiments.recipes.attention_matching import match, match_head
from experiments.recipes.cartridge import distil
from experiments.recipes.joined_documents import join
from experiments.recipes.lora import add_lora
from experiments.recipes.lora_over_cache import adapt
from tests.support import DATA, engine, ids, tiny


def studied(model):
    """An engine, a document's past, a quarter of that, and text to fit to."""
    llm = engine(model, num_pages=64)
    context = llm.context(ids(0, 64))
    small = study.evicted(context, jp.TopTokens(16, jp.scores.Streaming()))
    return llm, context.past(), small, study.self_study(llm, context, 4, tokens=16)


def served_logits(llm, past, rows):
    return np.stack([study.served(llm, past, row.tolist()) for row in rows])


def test_matching_folds_repeated_keys_into_a_bias_and_a_mean_value():
    rng = np.random.default_rng(0)
    queries, keys, values = rng.normal(size=(3, 200, 8))
    keys = keys[[0, 1, 1, 1, 2]] / 2
    keys[2:4] *= 0.999
    slots, bias, fitted = match_head(queries, keys, values[:5], keep=4, ridge=1e-9)
    got = softmax(queries @ keys[slots].T + bias, axis=1) @ fitted
    np.testing.assert_allclose(got, softmax(queries @ keys.T, axis=1) @ values[:5], atol=0.01)
    assert np.exp(bias).sum() == pytest.approx(5, abs=0.01)


@pytest.mark.long
@pytest.mark.parametrize("name", ["llama", "gemma4-edge"])
def test_a_trained_and_a_matched_cache_come_closer_than_the_evicted_one(name):
    llm, full, small, rows = studied(tiny(name))
    *_, (trained, _) = distil(tiny(name), full, small, rows, steps=40)
    want = served_logits(llm, full, rows)
    evicted, distilled, matched = (
        study.divergence(want, served_logits(llm, past, rows))
        for past in (small, trained, match(tiny(name), full, rows, 16))
    )
    # Random weights attend too sharply for a quarter of their own keys to do much better.
    assert distilled < evicted / 2 and matched < evicted


@pytest.mark.long
def test_a_lora_learns_to_read_the_compressed_cache():
    add_lora(model := jp.load_model(DATA / "llama"), rank=4)
    llm, full, small, rows = studied(model)
    want, before = (served_logits(llm, past, rows) for past in (full, small))
    losses = list(adapt(model, full, small, rows, steps=40, learning_rate=0.01))
    llm.update_weights(nnx.state(model, nnx.LoRAParam))
    assert study.divergence(want, before) == pytest.approx(losses[0], rel=1e-3)
    assert study.divergence(want, served_logits(llm, small, rows)) < losses[0] / 2


@pytest.mark.long
def test_joined_documents_keep_one_opening():
    llm = engine(tiny("llama"), num_pages=24)
    pasts = [llm.context([5, 6, *ids(seed, 8)]).past() for seed in range(2)]
    kept = llm.context([7], past=join(pasts, 2)).kept
    assert np.flatnonzero(~kept.any(axis=(0, 1))).tolist() == [10, 11]
