"""The page table under steps: what is held, what is released, and what is refused."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpaged as jp
from jaxpaged import Status
from tests.support import (
    assert_logits,
    assert_same_tree,
    fresh,
    golden,
    ids,
    padded_batch,
    paged,
    tiny,
)

WHOLE = {"sliding": 12, "global": 24}
NARROW = ["bfloat16", "float8_e4m3fn/int4"]
TOKENS, LOGITS = golden()["tokens"].tolist(), golden()["logits"]


def test_each_page_is_released_at_the_earliest_step():
    run = paged()
    for n, token in enumerate(TOKENS, start=1):
        assert_logits(run.feed(0, [token])[0], LOGITS[n - 1])
        needed = {p // 16 for p in range(max(n - 23, 0), n)}  # What position n sees.
        assert run.pages(0) == {"sliding": len(needed), "global": -(-n // 16)}
    run.kv = run.kv.free(0)
    assert run.free == WHOLE


def test_a_chunk_longer_than_the_window_releases_only_afterwards():
    run = paged()
    run.feed(0, TOKENS[:32])
    assert_logits(run.feed(0, TOKENS[32:96]), LOGITS[32:96])
    assert run.kv.table.groups["sliding"].rows.logical[0, :2].tolist() == [4, 5]
    assert run.pages(0) == {"sliding": 2, "global": 6}


def test_release_changes_nothing_and_fits_where_keeping_does_not():
    first, second = ids(1, 160), ids(2, 160)
    releasing, keeping = paged(), paged(retention=jp.KeepAll())
    kept = keeping.feed(0, first, chunk=20)
    logits, held = [], [set(), set()]
    for start in range(0, 160, 20):
        rows, status = releasing.step({0: first[start:][:20], 1: second[start:][:20]})
        assert status == [Status.OK] * 2
        logits.append(rows[0])
        for slot, pages in enumerate(held):
            row = releasing.kv.table.groups["sliding"].rows.pages[slot]
            pages.update(row.tolist()[: releasing.pages(slot)["sliding"]])
    assert held[0] & held[1], "the second sequence never reused a released page"
    assert_logits(np.concatenate(logits), kept, atol=1e-5)
    assert keeping.pages(0) == {"sliding": 10, "global": 10}
    assert keeping.step({1: second[:48]})[1] == [Status.NO_PAGES]


def test_a_released_page_is_not_freed_a_second_time():
    run = paged()
    run.feed(0, ids(1, 38))
    page = int(run.kv.table.groups["sliding"].rows.pages[0, 0])
    run.feed(0, [7])
    run.feed(1, TOKENS[:10])
    assert int(run.kv.table.groups["sliding"].rows.pages[1, 0]) == page
    run.kv = run.kv.free(0)
    run.feed(2, ids(3, 64))
    assert_logits(run.feed(1, TOKENS[10:20]), LOGITS[10:20])
    run.kv = run.kv.free([1, 2, 2])
    run.kv.check()
    assert run.free == WHOLE


def test_idle_rows_write_nowhere():
    run = paged()
    prompts = [ids(0, 250), ids(1, 100), ids(2, 15)]
    for slot, prompt in enumerate(prompts):
        run.feed(slot, prompt)
    assert run.free["global"] == 0  # So the first and last pages are live.
    before = run.kv.pools
    rows, status = run.step({0: [5], 1: [6], 2: [7], 3: []})
    assert status == [Status.OK] * 4
    for old, new in zip(jax.tree.leaves(before), jax.tree.leaves(run.kv.pools), strict=True):
        layers = len(new) // (24 if new.shape[3] == 512 else 12)
        assert np.any(np.asarray(old) != np.asarray(new), axis=(1, 3)).sum() == 3 * layers
    for prompt, token, logits in zip(prompts, (5, 6, 7), rows, strict=False):
        assert_logits(logits[0], fresh([*prompt, token])[-1])


def test_stale_nan_never_reaches_an_output():
    run = paged()
    run.kv = run.kv.replace(pools=jax.tree.map(lambda x: x * jnp.nan, run.kv.pools))
    assert_logits(run.feed(3, TOKENS, chunk=31), LOGITS)


@pytest.mark.parametrize(
    ("row", "code"),
    [
        ((6, [1]), Status.BAD_BATCH),
        ((-1, [1]), Status.BAD_BATCH),
        ((0, [1]), Status.BAD_BATCH),  # A slot twice.
        ((1, [3, 256]), Status.BAD_BATCH),
        ((1, [-1]), Status.BAD_BATCH),
        ((2, [1] * 7), Status.ROW_FULL),
        ((1, [1] * 40), Status.NO_PAGES),  # Sliding pages are free, but global ones are not.
    ],
)
def test_a_refused_row_is_unchanged_and_the_others_go_on(row, code):
    run = paged()
    run.feed(2, ids(1, 250))
    run.feed(1, ids(2, 80))
    other = paged()
    other.kv = run.kv
    rows, status = run.step([(0, [0, 255]), row, (4, TOKENS[:3])])
    assert status == [Status.OK, code, Status.OK]
    assert not rows[1].any()
    assert_logits(rows[0], fresh([0, 255]))
    assert_logits(rows[2], LOGITS[:3])
    other.step([(0, [0, 255]), (4, TOKENS[:3])])
    assert_same_tree(run.kv, other.kv)


def test_counts_that_are_negative_or_pass_the_tokens_are_refused():
    run = paged()
    batch = jp.Batch(np.arange(4), np.array(TOKENS[:64]), np.array([-3, 60, 2**31 - 1, 0]))
    logits, kv, status = jp.step(run.model, run.kv, batch, all_logits=True)
    assert status.tolist() == [Status.BAD_BATCH, Status.OK, Status.BAD_BATCH, Status.OK]
    assert kv.lengths.tolist() == [0, 60, 0, 0, 0, 0]
    assert_logits(logits[:60], LOGITS[:60])


def with_group(kv, name, **changes):
    groups = kv.table.groups | {name: kv.table.groups[name].replace(**changes)}
    return kv.replace(table=kv.table.replace(groups=groups))


def test_a_kernels_refusal_reaches_the_status_and_gives_the_pages_back():
    run = paged()
    run.feed(0, TOKENS[:20])
    sound = run.kv.table.groups["global"].rows
    damaged = with_group(run.kv, "global", rows=sound._replace(pages=sound.pages.at[0, 1].set(24)))
    batch = padded_batch({0: TOKENS[20:50], 1: TOKENS[:5]})
    logits, kv, status = jp.step(run.model, damaged, batch, all_logits=True)
    assert status.tolist()[:2] == [Status.BAD_BATCH, Status.OK]
    assert kv.lengths.tolist()[:2] == [20, 5]
    assert not logits[:30].any()
    assert_logits(logits[30:35], LOGITS[:5])
    held = kv.table.groups["global"].rows
    run.kv = with_group(
        kv, "global", rows=held._replace(pages=held.pages.at[0].set(sound.pages[0]))
    )
    assert run.free == {"sliding": 9, "global": 21}
    assert_logits(run.feed(0, TOKENS[20:50]), LOGITS[20:50])


@pytest.mark.parametrize(
    ("part", "field", "damage", "message"),
    [
        ("allocator", "refs", lambda x: x.at[0].add(1), "reference count"),
        ("allocator", "free", lambda x: x - 1, "free stack"),
        ("rows", "size", lambda x: x.at[0].add(1), "left-packed"),
        ("rows", "pages", lambda x: x.at[0, 0].set(99), "outside the pool"),
        ("rows", "logical", lambda x: x.at[0, 0].set(1), "out of order"),
    ],
)
def test_check_names_the_broken_invariant(part, field, damage, message):
    run = paged()
    run.feed(0, TOKENS[:20])
    record = getattr(run.kv.table.groups["global"], part)
    broken = record._replace(**{field: damage(getattr(record, field))})
    with pytest.raises(AssertionError, match=f"global group: .*{message}"):
        with_group(run.kv, "global", **{part: broken}).check()


def test_a_step_does_not_consume_its_cache():
    run = paged()
    start = run.kv
    first = run.feed(0, TOKENS[:9])
    run.kv = start
    np.testing.assert_array_equal(run.feed(0, TOKENS[:9]), first)


@pytest.mark.parametrize(
    "dtype", ["float32", *(pytest.param(x, marks=pytest.mark.slow) for x in NARROW)]
)
@pytest.mark.xla_too
def test_a_donated_step_neither_copies_a_pool_nor_grows_with_it(dtype):
    model, scratch = tiny("llama"), []
    for pages in (64, 4096):
        kv = paged(model, num_pages=pages, dtype=dtype).kv
        step = jax.jit(jp.step, donate_argnums=1).lower(model, kv, jp.Batch.decode([0], [5]))
        compiled = step.compile()
        scratch.append(compiled.memory_analysis().temp_size_in_bytes)
    assert scratch[0] == scratch[1]
    assert not re.search(
        r"\[(12288,2,16|393216)(,32|,16)?\]\S* (copy|convert)\(", compiled.as_text()
    )


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_pages": {"sliding": 2**27, "global": 1}}, ValueError, "overflows int32"),
        ({"num_pages": 0}, ValueError, "num_pages.* at least 1"),
        ({"num_pages": {"global": 4}}, ValueError, "groups are"),
        ({"max_len": 2.5}, TypeError, "max_len must be an integer"),
        ({"retention": jp.KeepAll}, TypeError, "must be a policy"),
        ({"backend": "triton"}, ValueError, "unknown backend"),
        ({"backend": "interpret"}, ValueError, "float32"),
        ({"dtype": "int16"}, ValueError, "int16"),
    ],
)
def test_create_refuses_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        paged(**options)


def test_bad_batches_and_slots_are_named():
    run = paged()
    with pytest.raises(ValueError, match="empty"):
        jp.Batch.pack({0: []})
    with pytest.raises(TypeError, match="integers"):
        jp.Batch.pack({0: [1.5]})
    with pytest.raises(ValueError, match="int32"):
        jp.Batch.pack({0: [2**32 + 5]})
    with pytest.raises(ValueError, match="slot must be at least 0"):
        run.kv.free(-1)
    with pytest.raises(ValueError, match="another model"):
        jp.step(tiny("llama"), run.kv, jp.Batch.pack({0: [1]}))


@pytest.mark.xla_too
def test_decode_with_a_mask_inside_a_users_scan():
    run = paged()
    run.feed(0, TOKENS[:30])
    run.feed(2, TOKENS[:50])

    def one(kv, tokens):
        batch = jp.Batch.decode(jnp.arange(3), tokens, active=jnp.array([True, False, True]))
        logits, kv, _ = jp.step(run.model, kv, batch)
        return kv, logits

    tokens = np.array([TOKENS[30:70], [9] * 40, TOKENS[50:90]], np.int32).T
    kv, logits = jax.lax.scan(one, run.kv, tokens)
    kv.check()
    assert kv.lengths.tolist()[:3] == [70, 0, 90]
    assert_logits(logits[:, 0], LOGITS[30:70])
    assert_logits(logits[:, 2], LOGITS[50:90])
    assert not logits[:, 1].any()
