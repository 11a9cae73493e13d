"""Caches and engines whose pages hold 8 or 4 bits."""

import warnings

import jax
import numpy as np
import pytest

import jaxpaged as jp
from jaxpaged.cache.pools import resolve_format
from jaxpaged.scores import KeyDiff
from tests.kernels.backends import long
from tests.kernels.rounding import rounded
from tests.methods import oracle
from tests.methods.lookup import DIM, TOKENS, Lookup, layer
from tests.support import Driver, assert_logits, assert_no_page_lost, engine, greedy, paged, tiny

PAIR = {"keys": "int8", "values": "int4"}
MODEL, SIZES = Lookup(layer(2)), {"num_pages": 16, "max_len": 80, "max_seqs": 1, "chunk_size": 64}


def test_int4_gives_the_oracles_logits_in_four_and_a_half_bits(tmp_path):
    llm = engine(MODEL, kv_dtype="int4", **SIZES)
    want = oracle.logits(TOKENS[:60], [], MODEL, store=lambda x: rounded(x, "int4"))
    assert abs(want - oracle.logits(TOKENS[:60], [], MODEL)).max() > 0.1
    context = llm.context(TOKENS[:41])
    assert context.nbytes * 8 == 4.5 * (48 * 2 * 2 * DIM)
    values = np.float64(MODEL.table[...][0, 2, np.array(TOKENS[:41]), :2])
    np.testing.assert_allclose(context.read(0).values, rounded(values, "int4"), atol=1e-5)
    context.fork().extend(TOKENS[100:110])  # Which must copy the page that they share.
    context.save(tmp_path)
    context.rewind(30)
    assert_logits(context.extend(TOKENS[30:60], all_logits=True), want[30:])
    assert_logits(llm.restore(tmp_path).extend(TOKENS[41:60], all_logits=True), want[41:])
    with pytest.raises(jp.CheckpointError, match="kv_dtype=int4, but this LLM has int8"):
        engine(MODEL, kv_dtype="int8", **SIZES).restore(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("kv_dtype", [PAIR, long("int8"), long("int4"), long("float8_e4m3fn")])
def test_a_fork_a_restore_and_a_prefix_hit_give_a_fresh_runs_bits(kv_dtype, tmp_path):
    llm = engine(kv_dtype=kv_dtype, deterministic=True, num_pages=40)
    with llm.context(TOKENS[:70]) as context:
        fresh = context.logits
    llm.generate([TOKENS[:50]], greedy(1))
    with llm.context(TOKENS[:70]) as context:
        np.testing.assert_array_equal(context.logits, fresh)
    assert llm.stats().prefill_tokens == 70 + 50 + 20
    llm.clear_cache()
    with llm.context(TOKENS[:37]) as context:
        context.save(tmp_path)
        np.testing.assert_array_equal(context.fork().extend(TOKENS[37:70]), fresh)
    llm.clear_cache()
    before = llm.stats().prefill_tokens
    np.testing.assert_array_equal(llm.restore(tmp_path).extend(TOKENS[37:70]), fresh)
    assert llm.stats().prefill_tokens == before + 33
    assert_no_page_lost(llm)


@pytest.mark.parametrize("rerotate", [False, True])
def test_compressing_moves_bits(rerotate):
    def vectors(kv, *fields):
        """The codes and scale of each token that the first slot holds, as bytes."""
        pages = kv.table.groups["global"].rows.pages[0, : kv.pages["global"][0]]
        codes, scales = (np.asarray(getattr(kv.pools[0], x))[np.asarray(pages)] for x in fields)
        pairs = zip(codes.reshape(scales.size, -1), scales.ravel(), strict=True)
        return {x.tobytes() + scale.tobytes() for x, scale in pairs if scale}

    run = paged(MODEL, kv_dtype={"keys": "int4", "values": "int8"}, num_pages=8, max_len=80)
    run.feed(0, TOKENS[:48])
    keys, values = vectors(run.kv, "keys", "key_scales"), vectors(run.kv, "values", "value_scales")
    kv, status = run.kv.compress(0, jp.TopTokens(16, KeyDiff(), rerotate=rerotate))
    assert status == jp.Status.OK
    assert len(vectors(kv, "values", "value_scales") & values) == 2 * 16
    assert (len(vectors(kv, "keys", "key_scales") & keys) == 2 * 16) != rerotate


@pytest.mark.parametrize("kv_dtype", ["float8_e4m3fn", long("int8"), long("int4")])
def test_nothing_saturates(kv_dtype):
    context = engine(MODEL, kv_dtype=kv_dtype, **SIZES).context(TOKENS[:5])
    for size in 3833, 1e9:
        context.transform(lambda _, keys, values, x=size: (keys, (0 * values).at[..., 7].set(x)))
        np.testing.assert_allclose(np.float32(context.read(0).values[..., 7]), size, rtol=0.04)


@pytest.mark.slow
def test_the_dense_oracle_rounds_as_the_pages_do():
    dense = jp.DenseKV.create(MODEL.kv_spec, max_seqs=1, max_len=80, kv_dtype=PAIR)
    run = paged(MODEL, kv_dtype=PAIR, num_pages=8, max_len=80)
    assert_logits(run.feed(0, TOKENS[:40]), Driver(MODEL, dense).feed(0, TOKENS[:40]))
    keys, values = np.float64(MODEL.table[...][0, 1:, TOKENS[0], :2])  # RoPE does not turn these.
    first = jax.device_get(run.kv.read(0, 0))
    np.testing.assert_allclose(first.keys[0], rounded(keys, "int8"), atol=1e-5)
    np.testing.assert_allclose(first.values[0], rounded(values, "int4"), atol=1e-5)


def test_turning_coarse_keys_at_every_interval_is_warned_of():
    policy = jp.TopTokens(16, KeyDiff(), interval=16, rerotate=True)
    with pytest.warns(UserWarning, match="in int4 those errors soon add up"):
        paged(MODEL, kv_dtype="int4", retention=policy, num_pages=8)
    with warnings.catch_warnings(action="error"):
        paged(MODEL, kv_dtype=PAIR, retention=policy, num_pages=8)


def test_a_pair_has_one_name_however_it_is_spelled():
    assert resolve_format(PAIR) == resolve_format("int8/int4")
    assert resolve_format({"values": "int4", "keys": np.int8}).name == "int8/int4"
    assert resolve_format({"keys": "int4", "values": "int4"}) == resolve_format("int4")
    assert resolve_format({"keys": "float16", "values": "float16"}).name == "float16"


@pytest.mark.parametrize(
    ("kv_dtype", "message"),
    [
        ("int2", "cannot be 'int2': use one of .* int8, int4"),
        ({"keys": "int8"}, "write a pair as"),
        (("int8", "int4"), "write a pair as"),
        ({"keys": "int8", "values": "q4_0"}, "the KV dtype of values cannot be 'q4_0'"),
        ({"keys": "int8", "values": None}, "the KV dtype of values cannot be None"),
        ({"keys": PAIR, "values": "int4"}, "the KV dtype of keys cannot be {"),
        ({"keys": "float16", "values": "int4"}, "keys in float16 cannot be paired with .* int4"),
    ],
)
def test_another_format_is_refused_by_name(kv_dtype, message):
    with pytest.raises(ValueError, match=message):
        jp.EngineConfig(kv_dtype=kv_dtype)


def test_a_head_dim_that_the_kernels_cannot_take_is_refused_by_name():
    with pytest.raises(ValueError, match="cannot read int4 pools at head dim 32"):
        paged(tiny("llama"), kv_dtype=PAIR, backend="interpret", num_pages=4)
