import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxpaged as jp
from jaxpaged.io.saved.fingerprint import fingerprint
from tests.support import (
    LETTERS,
    Driver,
    assert_follows_oracle,
    assert_logits,
    engine,
    fresh,
    greedy,
    ids,
    with_letters,
)
from tests.toy import Toy, masked_run

PROMPT = ids(0, 40)


@pytest.mark.slow
def test_a_model_of_ones_own_runs_through_the_engine(tmp_path):
    toy = Toy()
    llm = engine(toy, tokenizer=with_letters(tmp_path))
    [result] = llm.generate("".join(LETTERS[:90]), greedy(20))
    tokens = result.prompt_token_ids + result.outputs[0].token_ids
    want, _ = masked_run(toy, tokens)
    assert want[90:-1].argmax(axis=1).tolist() == tokens[91:]
    assert result.outputs[0].text == "".join(LETTERS[token - 2] for token in tokens[91:])
    assert_logits(fresh(tokens, toy), want)


def test_a_model_that_drops_its_cache_is_told_so():
    class Forgetful(Toy):
        def __call__(self, tokens, kv):
            return super().__call__(tokens, kv)[0], kv

    with pytest.raises(ValueError, match=r"layers \[0, 1\] never reached the cache"):
        fresh([1], Forgetful())


def test_a_model_with_dropout_masks_and_settings_has_a_fingerprint():
    def build(scale):
        toy = Toy()
        toy.scale, toy.dropout = scale, nnx.Dropout(0.1, rngs=nnx.Rngs(0))
        toy.mask = nnx.Variable(jnp.ones(3, bool))
        return toy

    llm = engine(build(1.0))
    llm.update_weights(build(1.0))
    served, same, other = (
        fingerprint(x, jnp.dtype("float32")) for x in (llm.model, build(1.0), build(2.0))
    )
    assert served == same != other


def no_repeats(generated, count, logits):
    seen = jnp.where(jnp.arange(len(generated)) < count, generated, len(logits))
    return logits.at[seen].set(-jnp.inf, mode="drop")


@pytest.mark.slow
def test_a_logits_processor_changes_only_its_own_request(llm):
    banning, plain = llm.generate(
        [PROMPT] * 2, [greedy(40, logits_processor=no_repeats), greedy(40)]
    )
    reply = banning.outputs[0].token_ids
    assert len(set(plain.outputs[0].token_ids)) < len(set(reply)) == 40
    for index, logits in enumerate(fresh(PROMPT + reply)[39:-1]):
        logits[reply[:index]] = -np.inf
        assert reply[index] == logits.argmax()
    assert_follows_oracle(PROMPT, banning.outputs[0])
    assert_follows_oracle(PROMPT, plain.outputs[0], greedy=True)


def test_minus_infinity_is_never_drawn(llm):
    def only_even(generated, count, logits):
        return logits.at[1::2].set(-jnp.inf)

    params = jp.SamplingParams(temperature=1e30, max_tokens=30, n=2, logits_processor=only_even)
    for output in llm.generate(PROMPT, params)[0].outputs:
        assert all(token % 2 == 0 for token in output.token_ids)


@pytest.mark.parametrize(
    ("processor", "message"),
    [
        (lambda _, count, logits: logits[1:], r"shape \(256,\)"),
        (lambda _, count, logits: logits - jnp.inf, "after 0 tokens"),
        (lambda _, count, logits: jnp.where(count == 3, jnp.nan, logits), "after 3 tokens"),
    ],
)
def test_a_bad_processor_fails_its_call_and_nothing_else(llm, processor, message):
    ctx = llm.context(ids(1, 9))
    with pytest.raises(ValueError, match=message):
        llm.generate([PROMPT, ctx], greedy(9, logits_processor=processor))
    computed = llm.stats().prefill_tokens
    assert_logits(ctx.extend([5]), fresh([*ids(1, 9), 5])[-1])
    assert llm.stats().prefill_tokens == computed + 1


def test_read_gives_what_the_dense_cache_holds(llm):
    ctx, model = llm.context(ids(0, 60)), llm.model
    dense = jp.DenseKV.create(model.kv_spec, max_seqs=1, max_len=384)
    run = Driver(model, dense)
    run.feed(0, ids(0, 60))
    for layer, first in enumerate([32, 0]):
        keys, values, positions = ctx.read(layer)
        assert positions.tolist() == list(range(first, 60))
        np.testing.assert_allclose(keys, run.kv.keys[layer][0, first:60], atol=1e-4)
        np.testing.assert_allclose(values, run.kv.values[layer][0, first:60], atol=1e-4)
    with pytest.raises(ValueError, match="layer must be at most 3"):
        ctx.read(4)
