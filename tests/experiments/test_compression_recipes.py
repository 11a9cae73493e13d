"""DuoAttention, R-KV and KVzap, each against its definition in NumPy."""

import numpy as np
import pytest

import jaxpaged as jp
from experiments.recipes import duo_attention, kvzap
from experiments.recipes.r_kv import RKV
from tests.methods import oracle
from tests.support import assert_logits, engine, ids, tiny, with_letters

pytestmark = pytest.mark.slow
TOKENS, MODEL = ids(1, 100), tiny("llama")
SIZES = {"num_pages": 40, "max_len": 256}


def test_duo_attention_spares_the_heads_that_look_furthest_back():
    llm, layers = engine(MODEL, **SIZES), oracle.run(TOKENS + TOKENS[4:-8], [], MODEL)[1]
    want = np.array(
        [x.weights(88).mean(axis=1)[..., 4:92].sum(axis=(1, 2)) for x in layers.values()]
    )
    need = duo_attention.far_attention(llm, TOKENS, recent=8)
    np.testing.assert_allclose(need, want, rtol=1e-3)
    context = llm.context(TOKENS)
    context.compress(duo_attention.duo_attention(llm, need, share=1 / 3, recent=8))
    counts = np.where(oracle.top(want.ravel(), 2), 100, 12)
    assert context.kept.sum(axis=2).ravel().tolist() == counts.tolist()


def test_r_kv_is_its_share_of_importance_less_redundancy():
    score = RKV(window=4, kernel=3, similar=0.2)
    got = engine(MODEL, **SIZES).context(TOKENS).scores(score)
    for index, layer in oracle.run(TOKENS, [], MODEL)[1].items():
        votes = np.pad(layer.weights(4).max(axis=1).mean(axis=1)[:, :96], ((0, 0), (1, 1)))
        importance = np.lib.stride_tricks.sliding_window_view(votes, 3, axis=1).max(axis=2)
        units = layer.keys[:, :100] / np.linalg.norm(layer.keys[:, :100], axis=2, keepdims=True)
        cosines = units @ units.swapaxes(1, 2) * (1 - np.eye(100))
        for row in cosines.reshape(-1, 100):
            row[np.flatnonzero(row > 0.2)[-1:]] = 0
        want = 0.1 * importance - 0.9 * oracle.softmax(cosines.mean(axis=1), True)[:, :96]
        np.testing.assert_allclose(got[index, :, :96], want, rtol=0, atol=1e-6)


def test_kvzap_fits_a_linear_rule_and_applies_it_during_decode(tmp_path):
    llm = engine(with_letters(tmp_path, model="llama"), **SIZES)
    hidden, targets = kvzap.examples(llm, [TOKENS])
    np.testing.assert_allclose(
        hidden[2], oracle.run(TOKENS, [], MODEL)[1][2].hidden[4:100], atol=1e-3
    )
    assert (
        np.mean((kvzap.train(hidden, targets).predict(hidden) - targets) ** 2) < targets.var() / 2
    )

    rule = np.random.default_rng(0).normal(size=(3, 2, hidden.shape[2])) @ hidden.swapaxes(1, 2)
    zap = kvzap.train(hidden, rule, ridge=1e-6)
    np.testing.assert_allclose(zap.predict(hidden), rule, atol=1e-2)
    context = engine(MODEL, retention=jp.Threshold(0, zap, interval=50), **SIZES).context(
        TOKENS[:48]
    )
    for token in TOKENS[48:51]:
        logits = context.extend([token])
    mask = np.pad(rule[..., :46] >= 0, ((0, 0), (0, 0), (4, 0)), constant_values=True)
    assert_logits(logits, oracle.logits(TOKENS[:51], [(50, mask)], MODEL)[-1])
