"""Recurrent state in the pure cache."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpaged as jp
from jaxpaged import Status
from tests.kernels.backends import GENERAL, long, slow
from tests.support import Driver, assert_logits, assert_same_tree, golden, padded_batch, paged, tiny

NAME = "qwen3.5"
TOKENS, LOGITS = golden(NAME)["tokens"].tolist(), golden(NAME)["logits"]


def hybrid(states=8, **options):
    return paged(tiny(NAME), num_pages={"global": 24, "recurrent": states}, **options)


@pytest.mark.parametrize("backend", [GENERAL[-1], *map(slow, GENERAL[:-1])])
def test_rows_of_any_lengths_share_a_step(backend):
    run, at = hybrid(backend=backend), dict.fromkeys(range(4), 0)
    for counts in ([1, 2, 3, 58], [40, 1, 1, 1], [2, 0, 61, 1], [1, 1, 1, 1]):
        appends = {slot: TOKENS[at[slot] :][:count] for slot, count in enumerate(counts)}
        for slot, got in enumerate(run.step(appends)[0]):
            assert_logits(got, LOGITS[at[slot] :][: counts[slot]])
            at[slot] += counts[slot]


def test_forks_share_a_state_until_they_write():
    run = hybrid()
    run.feed(0, TOKENS[:20])
    run.kv, _ = run.kv.fork(0, [1, 2])
    assert run.free["recurrent"] == 7
    rows, _ = run.step({0: [5], 1: TOKENS[20:23]})
    assert run.free["recurrent"] == 5
    assert_logits(rows[1], LOGITS[20:23])
    assert_logits(run.feed(2, TOKENS[20:40]), LOGITS[20:40])


def test_a_state_cannot_go_back_but_can_start_again():
    run = hybrid()
    run.feed(0, TOKENS[:20])
    dense = Driver(run.model, jp.DenseKV.create(run.model.kv_spec, max_seqs=1, max_len=384))
    dense.feed(0, TOKENS[:20])
    for each in (run, dense):
        refused, status = each.kv.truncate(0, 19)
        assert status == Status.NOT_RESIDENT
        assert_same_tree(refused, each.kv)
        each.kv, _ = each.kv.truncate(0, 0)
        assert_logits(each.feed(0, TOKENS[:9]), LOGITS[:9])


def test_a_row_with_no_page_for_its_next_state_is_left_as_it_was():
    run = hybrid()
    for slot in range(6):
        run.feed(slot, TOKENS[:5])
    rows, status = run.step(dict.fromkeys(range(3), TOKENS[5:7]))
    assert status == [Status.OK, Status.OK, Status.NO_PAGES]
    assert_logits(rows[1], LOGITS[5:7])
    assert_logits(run.feed(2, TOKENS[5:9]), LOGITS[5:9])


def test_a_row_that_overflows_keeps_its_old_state():
    run = hybrid()
    run.feed(0, TOKENS[:10])
    broken = jax.tree.map(jnp.copy, run.model)
    broken.layers[0].linear_attn.dt_bias[...] = jnp.full(4, jnp.nan)
    batch = padded_batch({0: TOKENS[10:13]})
    _, run.kv, status = jp.step(broken, run.kv, batch, all_logits=True)
    assert status[0] == Status.NOT_FINITE
    assert_logits(run.feed(0, TOKENS[10:20]), LOGITS[10:20])


@pytest.mark.parametrize("backend", [slow(GENERAL[-1]), *map(long, GENERAL[:-1])])
def test_a_step_copies_no_pool_of_states(backend):
    kv = jax.eval_shape(lambda: hybrid(states=4099, backend=backend).kv)
    one_pool = kv.states[0]["conv"].size * 4
    for batch in (jp.Batch.decode([0, 1], [5, 6]), padded_batch({0: [5, 6]})):
        step = jax.jit(jp.step, donate_argnums=1).lower(tiny(NAME), kv, batch).compile()
        assert step.memory_analysis().temp_size_in_bytes < one_pool / 2


@pytest.mark.slow
def test_a_users_scan_decodes_greedily():
    run, length = hybrid(), int(golden(NAME)["greedy_prompt_len"])
    run.feed(0, TOKENS[: length - 1])

    def decode(carry, _):
        logits, kv, _ = jp.step(run.model, carry[0], jp.Batch.decode([0], carry[1]))
        return (kv, logits.argmax(axis=1)), logits.argmax()

    _, tokens = jax.lax.scan(decode, (run.kv, jnp.array(TOKENS[length - 1 : length])), length=24)
    assert tokens.tolist() == golden(NAME)["greedy"].tolist()


def test_by_default_every_slot_can_step_at_once():
    kv = jp.PagedKV.create(tiny(NAME).kv_spec, num_pages=3, max_seqs=5, max_len=64)
    assert kv.total_pages == {"global": 3, "recurrent": 10}


def test_the_picture_has_a_panel_of_states():
    run = hybrid()
    run.feed(0, TOKENS[:40])
    assert "recurrent layers, one state a sequence" in run.kv._repr_html_()
    assert "3/24 global pages, 1/8 recurrent pages" in repr(run.kv)


def test_what_a_state_cannot_take_is_refused_by_name():
    with pytest.raises(ValueError, match=r"retention\['recurrent'\] cannot be"):
        hybrid(retention={"recurrent": jp.SinkWindow(4, 32)})
    with pytest.raises(ValueError, match="layer 0 is recurrent, so it has no keys"):
        hybrid().kv.read(0, 0)
    spec = tiny(NAME).kv_spec
    recurrent = dataclasses.replace(spec, layers=spec.layers[:2])
    kv = jp.PagedKV.create(recurrent, num_pages=4, max_seqs=2, max_len=64)
    with pytest.raises(ValueError, match="all of this model's are recurrent"):
        kv.compress(0, jp.TopTokens(8, jp.scores.KeyNorm()))
    with pytest.raises(ValueError, match="all of this model's layers recur"):
        kv.transform(0, lambda layer, keys, values: (keys, values))
    assert np.asarray(kv.free_pages["recurrent"]) == 4
