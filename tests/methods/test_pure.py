"""`kv.compress` and `kv.transform`, inside and outside a user's own `jit`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpaged as jp
from experiments.recipes.kivi import Kivi
from jaxpaged.scores import H2O, KeyDiff, SnapKV
from tests.methods import lookup, oracle
from tests.methods.lookup import Lookup, layer
from tests.support import assert_logits, assert_same_tree, engine, ids, padded_batch, paged, tiny

TOKENS, POLICY = ids(1, 120), jp.TopTokens(20, KeyDiff(), head_share=0.5)
OK, slow = jp.Status.OK, pytest.mark.slow


def negate(layer, keys, values):
    return keys, -values


def test_edits_in_a_scan_equal_the_oracle_and_leave_their_argument():
    driver = paged()
    driver.feed(0, TOKENS[:70])
    driver.kv = before = driver.kv.fork(0, np.array([1, 2]))[0]

    @jax.jit
    def edit(kv):
        kv, first = jax.lax.scan(lambda kv, slot: kv.compress(slot, POLICY), kv, jnp.array([1, 2]))
        return *kv.transform(jnp.array([2, 2, 9]), negate), first

    driver.kv, second, first = edit(before)
    assert (first.tolist(), second.tolist()) == ([OK] * 2, [OK, *[jp.Status.BAD_BATCH] * 2])
    before.check()
    assert driver.kv.read(0, 1).positions.ndim == 1
    held = oracle.run(TOKENS[:70], [(70, POLICY)])[1][1].held
    positions = np.asarray(driver.kv.read(1, 1).positions)
    assert [x[x >= 0].tolist() for x in positions.T] == [np.flatnonzero(x).tolist() for x in held]
    assert driver.kv.truncate(1, 69)[1] == jp.Status.NOT_RESIDENT
    for slot, changes in enumerate([[], [POLICY], [POLICY, negate]]):
        want = oracle.logits(TOKENS, [(70, x) for x in changes])
        assert_logits(driver.feed(slot, TOKENS[70:], chunk=16), want[70:])
        driver.kv = driver.kv.free(slot)
    assert driver.free == {"sliding": 12, "global": 24}


@slow
def test_an_edit_outside_jit_consumes_nothing():
    driver = paged(tiny("llama"), num_pages=6)
    driver.feed(0, TOKENS[:70])
    kv, before = driver.kv, jax.tree.map(np.array, driver.kv)
    for edit, change in ((kv.compress, POLICY), (kv.transform, negate)):
        driver.kv, status = edit(0, change)
        assert status == OK
        want = oracle.logits(TOKENS[:80], [(70, change)], driver.model)
        assert_logits(driver.feed(0, TOKENS[70:80]), want[70:])
    assert_same_tree(kv, before)


@slow
def test_an_edit_with_no_pages_to_copy_into_changes_nothing():
    driver = paged(tiny("llama"), num_pages=6)
    driver.feed(0, TOKENS[:70])
    kv = driver.kv.fork(0, 1)[0]
    for after, status in (kv.compress(1, POLICY), kv.transform(1, negate)):
        assert status == jp.Status.NO_PAGES
        assert_same_tree(after, kv)


@slow
def test_a_score_of_attention_needs_the_retention_and_the_queries():
    model, policy = tiny("llama"), jp.TopTokens(20, SnapKV(8, 3))
    with pytest.raises(ValueError, match="with this policy as its retention"):
        paged(model).kv.compress(0, policy)
    driver = paged(model, retention=policy)
    driver.feed(0, TOKENS[:70], chunk=33)
    assert driver.kv.truncate(0, 68)[0].compress(0, policy)[1] == jp.Status.NOT_RESIDENT
    driver.kv, status = driver.kv.fork(0, 1)[0].compress(1, policy)
    assert status == OK
    assert_logits(driver.feed(1, TOKENS[70:]), oracle.logits(TOKENS, [(70, policy)], model)[70:])


@slow
def test_step_keeps_an_interval_and_refuses_what_would_break_it():
    model, policy = tiny("llama"), jp.TopTokens(20, H2O(4), interval=16)
    driver, want = (
        paged(model, retention=policy, num_pages=5),
        oracle.logits(TOKENS, [], model, policy),
    )
    assert driver.step({0: TOKENS[:17]})[1] == [jp.Status.BAD_BATCH]
    assert_logits(driver.feed(0, TOKENS[:112], chunk=8), want[:112])
    assert driver.pages(0) == {"global": 2}
    driver.kv = driver.kv.fork(0, np.array([1, 2]))[0]
    assert driver.step({2: TOKENS[:3], 1: TOKENS[:3]})[1] == [OK, OK]
    assert driver.step({1: TOKENS[3:16]})[1] == [OK]  # Into its own page and the last free one.
    assert driver.step({2: TOKENS[3:16]})[1] == [jp.Status.NO_PAGES]
    driver.kv = driver.kv.free(2)
    assert_logits(driver.feed(0, TOKENS[112:]), want[112:])


def test_a_transform_gets_the_same_tokens_as_in_a_context():
    def spare_the_last(layer, keys, values):
        return keys, values.at[:-7].multiply(-1)

    model = Lookup(layer(2))
    driver, llm = paged(model, dtype="float32"), engine(model)
    driver.feed(0, TOKENS[:41])
    before = driver.kv.read(0, 0).values[:41]
    cases = (spare_the_last, lambda f: f, 34), (Kivi(2, group=8, residual=9), jax.jit, 32)
    for function, compiled, changed in cases:
        kv = compiled(lambda kv, function=function: kv.transform(0, function)[0])(driver.kv)
        context = llm.context(TOKENS[:41])
        context.transform(function)
        for after in (kv.read(0, 0).values[:41], context.read(0).values):
            assert np.flatnonzero((after != before).any(axis=(1, 2))).tolist() == [*range(changed)]


@pytest.mark.xla_too
def test_an_empty_slot_and_a_huge_budget_change_nothing():
    driver = paged(Lookup(layer(2)), dtype="float32")
    driver.feed(0, TOKENS[:41])
    for kv, status in (
        driver.kv.transform(1, lambda _, keys, values: (keys / abs(keys).max(), values)),
        driver.kv.compress(0, jp.TopTokens(2**31 - 1, KeyDiff(), head_share=0.2)),
    ):
        assert status == OK
        assert_same_tree(kv, driver.kv)


def test_quest_reads_sparsely_after_the_prompt():
    model, quest = Lookup(layer(2)), jp.Quest(2, dense_layers=0)
    tokens = lookup.TOKENS
    want = oracle.logits(tokens[:72], [], model, quest=(quest, 60))
    assert abs(want - oracle.logits(tokens[:72], [], model))[60:].max(axis=1).min() > 0.1
    driver = paged(model, dtype="float32", sparse=quest)
    assert_logits(driver.feed(0, tokens[:60]), want[:60])
    kv = driver.kv.fork(0, 1)[0]

    def decode(kv, token):
        logits, kv, _ = jp.step(model, kv, jp.Batch.decode(1, token))
        return kv, logits[0]

    assert_logits(jax.lax.scan(decode, kv, jnp.array(tokens[60:72]))[1], want[60:])
    # Beside a prompt a row of one token is still sparse, and `sparse` overrules the counts.
    [[one], _], _ = driver.step({0: tokens[60:61], 2: tokens[:9]})
    assert_logits(one, want[60])
    logits = jp.step(model, kv, padded_batch({1: tokens[60:72]}), True, sparse=True)[0]
    assert_logits(logits[:12], want[60:])

    with pytest.raises(ValueError, match="one for each row"):
        jp.step(model, kv, jp.Batch.decode(1, 5), sparse=[1, 0])
    with pytest.raises(ValueError, match="needs a cache from"):
        jp.step(model, paged(model, dtype="float32").kv, jp.Batch.decode(1, 5), sparse=True)
    with pytest.raises(ValueError, match="leave out sparse="):
        kv.compress(0, POLICY)
