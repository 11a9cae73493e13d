"""Whatever would return the numbers of an overflowed model raises, and harms nothing else."""

import functools

import jax
import numpy as np
import pytest

import jaxpaged as jp
from tests.support import Driver, assert_logits, engine, golden, greedy, paged, tiny

TOKENS, LOGITS = golden("mistral")["tokens"][:12].tolist(), golden("mistral")["logits"]
BAD = next(token for token in range(3, 256) if token not in TOKENS)
SPOILT = [*TOKENS[:4], BAD, 7]


@functools.cache
def poisoned():
    """Only one token overflows, since this model's head is its own."""
    model = jax.tree.map(lambda x: x, tiny("mistral"))
    model.embed_tokens.weight[...] = model.embed_tokens.weight[...].at[BAD].set(np.inf)
    return model


@pytest.mark.parametrize(
    "call",
    [
        lambda llm, ctx: llm.context(SPOILT).logits,
        lambda llm, ctx: llm.context(SPOILT).read(0),
        lambda llm, ctx: ctx.extend([BAD]),
        lambda llm, ctx: ctx.extend([7, BAD], all_logits=True),
        lambda llm, ctx: llm.score([SPOILT]),
        lambda llm, ctx: llm.generate(SPOILT, greedy(0, prompt_logprobs=0)),
        lambda llm, ctx: llm.generate(SPOILT, greedy(2)),
    ],
    ids=["logits", "read", "extend", "all_logits", "score", "prompt_logprobs", "draw"],
)
def test_it_raises_and_names_the_dtype(call):
    llm = engine(poisoned(), num_pages=16)
    ctx, other = llm.context(TOKENS[:8]), llm.submit(TOKENS, greedy(1))
    with pytest.raises(RuntimeError, match=r"not finite.*overflowed in float32"):
        call(llm, ctx)
    assert other.result().outputs[0].token_ids == [LOGITS[11].argmax()]
    assert_logits(ctx.extend(TOKENS[8:], all_logits=True), LOGITS[8:12])


@pytest.mark.slow
def test_float16_overflows_where_float32_does_not():
    model = jax.tree.map(lambda x: x, tiny("mistral"))
    model.norm.weight[...] = model.norm.weight[...] * 0 + 6e4
    assert np.isfinite(engine(model, num_pages=16).context(TOKENS).logits).all()
    with pytest.raises(
        RuntimeError, match=r"after 12 tokens.* in float16, with a cache in float32"
    ):
        engine(model, num_pages=16, dtype="float16", kv_dtype="float32").context(TOKENS[:1]).extend(
            TOKENS[1:]
        )


@pytest.mark.slow
def test_logprobs_raises_unless_it_is_traced():
    tokens, lengths = np.array([SPOILT]), np.array([6])
    with pytest.raises(RuntimeError, match="overflowed in float32"):
        jp.logprobs(poisoned(), tokens, lengths)
    assert np.isnan(jax.jit(jp.logprobs)(poisoned(), tokens, lengths)).any()


@pytest.mark.parametrize("cache", ["paged", pytest.param("dense", marks=pytest.mark.slow)])
def test_a_step_refuses_the_row_and_leaves_it_as_it_was(cache):
    model = poisoned()
    dense = jp.DenseKV.create(model.kv_spec, max_seqs=2, max_len=384, dtype="float32")
    driver = paged(model, num_pages=16) if cache == "paged" else Driver(model, dense)
    driver.feed(0, TOKENS[:4])
    (spoilt, other), status = driver.step({0: [7, BAD, 7, 7], 1: TOKENS})
    assert status == [jp.Status.NOT_FINITE, jp.Status.OK]
    assert np.isnan(spoilt).all() and driver.kv.lengths[0] == 4
    assert_logits(other, LOGITS[:12])
    assert_logits(driver.feed(0, TOKENS[4:], chunk=1), LOGITS[4:12])


@pytest.mark.parametrize("temperature", [0, 1])
def test_no_token_is_drawn_from_nan(temperature):
    logits = np.array([[0, np.nan, 1], [-np.inf, 9, -np.inf], [0, np.inf, 0]], np.float32)
    params = jp.SamplingParams(temperature=temperature, seed=0)
    assert jax.jit(lambda x: jp.sample(x, params, 0))(logits).tolist() == [-1, 1, -1]
    with pytest.raises(RuntimeError, match=r"row 0 .* not finite"):
        jp.sample(logits, params, 0)
