"""The recurrent kernels, against their definitions in float64."""

import jax
import numpy as np
import pytest

from pallas_kernels import StateRows, convolve, delta_rule
from tests.kernels.backends import GENERAL

PAGES, NONE = 9, 2**31 - 1
# A fresh row, an idle one, one in place, two that share a source, and one that stores nothing.
SOURCES, TARGETS = [NONE, 7, 2, 4, 4, 1], [0, 7, 2, 5, 6, NONE]
COUNTS = {"mixed": [70, 0, 1, 2, 131, 3], "decode": [1, 0, 1, 1, 1, 1]}
COUNTS["invariant"] = COUNTS["mixed"]


def batch(counts, sources=SOURCES, targets=TARGETS):
    return StateRows(*map(np.int32, (np.cumsum([0, *counts]), sources, targets)))


def by_definition(update, inputs, pool, rows):
    pool, before, outputs = pool.astype(float), pool, []
    for row, (source, target) in enumerate(zip(rows.source, rows.target, strict=True)):
        state = before[source].astype(float) if source < len(pool) else np.zeros(pool.shape[1:])
        for token in range(*rows.q_indptr[row : row + 2]):
            state, out = update(state, *(x[token] for x in inputs))
            outputs.append(out)
            if target < len(pool):
                pool[target] = state
    padding = [0 * outputs[0]] * (len(inputs[0]) - len(outputs))
    return np.stack(outputs + padding), pool


def delta_update(state, q, k, v, log_decay, beta):
    outputs, state = [], state.copy()
    for head in range(len(v)):
        query, key = (x[head * len(x) // len(v)] for x in (q, k))
        forget = np.exp(log_decay[head]) * (np.eye(len(key)) - beta[head] * np.outer(key, key))
        state[head] = forget @ state[head] + beta[head] * np.outer(key, v[head])
        outputs.append(query @ state[head])
    return state, np.stack(outputs)


def delta_inputs(tokens, key_heads=2, heads=4, key_dim=16, value_dim=24, padding=3):
    rng = np.random.default_rng(0)
    q, k = rng.normal(size=(2, tokens + padding, key_heads, key_dim))
    k /= np.linalg.norm(k, axis=2, keepdims=True)
    v = rng.normal(size=(len(q), heads, value_dim))
    inputs = [q, k, v, -np.exp(rng.uniform(-7, 4, v.shape[:2])), rng.uniform(size=v.shape[:2])]
    for x in inputs:
        x[tokens:] = np.nan
    pool = rng.normal(size=(PAGES, heads, key_dim, value_dim))
    return [x.astype(np.float32) for x in inputs], pool.astype(np.float32)


def assert_close(got, want):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=0, atol=2e-5), got, want)


@pytest.mark.parametrize("mode", COUNTS)
@pytest.mark.parametrize("backend", GENERAL)
def test_the_delta_rule_follows_its_definition(backend, mode):
    rows = batch(COUNTS[mode])
    inputs, pool = delta_inputs(sum(COUNTS[mode]))
    got = delta_rule(*inputs, pool, rows, mode=mode, backend=backend)
    assert_close(got, by_definition(delta_update, inputs, pool, rows))


@pytest.mark.parametrize("backend", GENERAL)
def test_a_nan_stays_in_its_own_row(backend):
    rows = batch(COUNTS["mixed"])
    inputs, pool = delta_inputs(sum(COUNTS["mixed"]))
    inputs[2][71] = np.nan
    out, pool = delta_rule(*inputs, pool, rows, backend=backend)
    assert np.flatnonzero(np.isnan(out).any(axis=(1, 2))).tolist() == [71, 72]
    assert np.flatnonzero(np.isnan(pool).any(axis=(1, 2, 3))).tolist() == [5]


@pytest.mark.parametrize("counts", COUNTS.values(), ids=COUNTS)
@pytest.mark.parametrize("backend", GENERAL)
def test_the_convolution_follows_its_definition(backend, counts):
    rng, rows = np.random.default_rng(0), batch(counts)
    x, weight, pool = (
        rng.normal(size=shape).astype(np.float32)
        for shape in [(sum(counts) + 2, 21), (21, 4), (PAGES, 3, 21)]
    )
    x[-2:] = np.nan

    def update(state, token):
        window = np.vstack([state, token])
        return window[1:], (window * weight.T).sum(axis=0)

    got = convolve(x, weight, pool, rows, backend=backend)
    assert_close(got, by_definition(update, [x], pool, rows))
