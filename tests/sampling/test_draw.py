import json

import jax
import numpy as np
import pytest

import jaxpaged as jp
from jaxpaged import SamplingParams as P
from tests.support import DATA

DRAWS = 1000


def counts(logits, params, rows=DRAWS):
    tokens = jp.sample(np.tile(np.float32(logits), (rows, 1)), params, np.arange(rows))
    return np.bincount(tokens, minlength=len(logits))


def spread(probabilities, vocab=256):
    """Logits with these probabilities at scattered ids, and the ids."""
    where = np.random.default_rng(0).permutation(vocab)[: len(probabilities)]
    logits = np.full(vocab, -np.inf)
    logits[where] = np.log(probabilities)
    return logits, where


@pytest.mark.parametrize(("top_k", "least", "most"), [(0, 340, 460), (256, 340, 460), (1, 0, 0)])
def test_no_top_k_is_not_greedy_even_beside_a_greedy_row(top_k, least, most):
    logits, (first, second) = spread([0.6, 0.4])
    params = P(top_k=top_k, seed=0)
    alone = counts(logits, params)
    assert least <= alone[second] <= most
    assert alone[first] + alone[second] == DRAWS
    mixed = jp.sample(
        np.tile(logits, (DRAWS, 1)), [P(temperature=0)] + [params] * 999, np.arange(DRAWS)
    )
    assert mixed[0] == first
    assert least <= (mixed == second).sum() <= most


@pytest.mark.parametrize("vocab", [256, 5000])
@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [0.4, 0.3, 0.2, 0.1]),
        ({"temperature": 0.5}, [0.16, 0.09, 0.04, 0.01]),
        ({"temperature": 1e-30}, [1, 0, 0, 0]),
        ({"top_k": 3}, [0.4, 0.3, 0.2, 0]),
        ({"top_k": 100, "top_p": 0.65}, [0.4, 0.3, 0, 0]),
        ({"top_p": 0.75}, [0.4, 0.3, 0.2, 0]),
        ({"top_p": 1e-9}, [1, 0, 0, 0]),
        ({"top_k": 2, "top_p": 0.55}, [1, 0, 0, 0]),  # Top-p sees what top-k left.
        ({"min_p": 0.6}, [0.4, 0.3, 0, 0]),
    ],
)
def test_frequencies_follow_the_closed_form(options, weights, vocab):
    logits, where = spread([0.4, 0.3, 0.2, 0.1], vocab)
    got, p = counts(logits, P(seed=1, **options))[where], np.array(weights) / sum(weights)
    assert got.sum() == DRAWS
    assert (np.abs(got - DRAWS * p) <= 4 * np.sqrt(DRAWS * p * (1 - p))).all()


@pytest.mark.parametrize("top_k", [5, 64, 65])
def test_top_k_keeps_just_the_best(top_k):
    logits = np.random.default_rng(0).normal(size=5000) / 100
    drawn = np.flatnonzero(counts(logits, P(top_k=top_k, seed=0)))
    assert set(drawn) == set(np.argsort(-logits)[:top_k])


def test_a_draw_depends_on_seed_sample_and_position_alone():
    logits = np.zeros((DRAWS, 256), np.float32)
    together = jp.sample(logits, P(n=DRAWS, seed=5), 7)
    order = np.random.default_rng(0).permutation(DRAWS)
    apart = jp.sample(logits, [P(first_sample=int(i), seed=5) for i in order], 7)
    np.testing.assert_array_equal(together[order], apart)
    for other in (P(n=DRAWS, seed=6), P(n=DRAWS, seed=5 + 2**32)):
        others = jp.sample(logits, other, 7)
        assert max((np.roll(others, shift) == together).mean() for shift in (-1, 0, 1)) < 0.02
    traced = jax.jit(lambda x, at: jp.sample(x, P(n=DRAWS, seed=5), at))
    np.testing.assert_array_equal(traced(logits, 7), together)
    assert (traced(logits, 8) == together).mean() < 0.02


def test_the_pure_sampler_needs_a_seed():
    with pytest.raises(ValueError, match="seed"):
        jp.sample(np.zeros((1, 8)), P(), 0)


@pytest.mark.parametrize("vocab", [256, 5000])
def test_a_seed_draws_what_it_drew_in_the_first_release(vocab):
    recorded = json.loads((DATA / "first-release-draws.json").read_text())
    logits = np.random.default_rng(vocab).normal(size=(64, vocab)).astype(np.float32) * 2
    params = [P(seed=row, **recorded["settings"][row % 8]) for row in range(64)]
    want = recorded["tokens"][str(vocab)]
    assert jp.sample(logits, params, np.arange(64)).tolist() == want
    for kind in range(8):  # Alone, each kind runs fewer programs.
        got = jp.sample(logits[kind::8], params[kind::8], np.arange(kind, 64, 8))
        assert got.tolist() == want[kind::8]
