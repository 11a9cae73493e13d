"""Sampling and training on one module."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxpaged as jp
from tests.models.helpers import CHECKPOINTS, assert_same_model, config_of
from tests.support import (
    LETTERS,
    assert_follows_oracle,
    assert_logits,
    assert_no_page_lost,
    engine,
    fresh,
    golden,
    greedy,
    ids,
    tiny,
    with_letters,
)

TOKENS = golden()["tokens"].tolist()


@pytest.mark.parametrize(
    "name", ["gemma4-dense", pytest.param("gemma4-edge", marks=pytest.mark.slow)]
)
def test_logprobs_match_transformers(name):
    tokens, logits = golden(name)["tokens"], golden(name)["logits"]
    padded = np.stack([tokens, np.where(np.arange(100) < 40, tokens, -1)])
    got = jp.logprobs(tiny(name), padded, [100, 40], temperature=2.0)
    want = jax.nn.log_softmax(logits / 2)[np.arange(99), tokens[1:]]
    np.testing.assert_allclose(got, [want, want * (np.arange(99) < 39)], rtol=0, atol=1e-3)


def test_logprobs_match_those_reported_at_sampling():
    params = jp.SamplingParams(n=2, seed=0, max_tokens=70, ignore_eos=True)
    outputs = engine().generate(TOKENS[:30], params)[0].outputs
    got = jp.logprobs(tiny(), [TOKENS[:30] + x.token_ids for x in outputs], [100, 100])
    np.testing.assert_allclose(got[:, 29:], [x.logprobs for x in outputs], rtol=0, atol=1e-3)


@pytest.mark.parametrize("name", ["llama", pytest.param("gemma4-moe", marks=pytest.mark.slow)])
def test_the_gradient_matches_finite_differences(name):
    model, tokens = tiny(name), np.array([ids(0, 30), ids(1, 30)])
    loss = jax.jit(jax.value_and_grad(lambda m: jp.logprobs(m, tokens, [30, 12]).sum()))
    gradient = loss(model)[1]
    norm = float(np.sqrt(sum(np.vdot(x, x) for x in jax.tree.leaves(gradient))))
    # Along the gradient the slope is its norm. Short steps cross no change of experts.
    step = 0.1 / norm
    up, down = (
        loss(jax.tree.map(lambda w, g, by=by: np.asarray(w) + by * np.asarray(g), model, gradient))[
            0
        ]
        for by in (step / norm, -step / norm)
    )
    assert (up - down) / (2 * step) == pytest.approx(norm, rel=1e-2)


@pytest.mark.slow
def test_memory_does_not_grow_as_tokens_times_vocabulary():
    model = jp.init_model(config_of("llama", vocab_size=2**16, num_hidden_layers=1))
    gradient = jax.jit(jax.grad(lambda m, *batch: jp.logprobs(m, *batch).sum()))
    scratch = [
        gradient.lower(model, np.zeros((rows, 128), np.int32), np.full(rows, 128))
        .compile()
        .memory_analysis()
        .temp_size_in_bytes
        for rows in (4, 32)
    ]
    assert scratch[1] - scratch[0] < 0.1 * (28 * 128 * 2**16 * 4)


def test_logprobs_refuse_bad_input():
    for tokens, lengths, temperature, message in [
        ([[1, 256]], [2], 1, "outside the vocabulary"),
        ([[1, 2]], [3], 1, "at most 2"),
        ([1, 2], [2], 1, "batch, length"),
        ([[1, 2]], [2], 0, "temperature"),
    ]:
        with pytest.raises(ValueError, match=message):
            jp.logprobs(tiny(), tokens, lengths, temperature)


def test_update_weights_serves_nothing_stale_and_compiles_nothing(tmp_path):
    model = jp.load_model(with_letters(tmp_path))
    llm = engine(model)
    ctx = llm.context(TOKENS[:50])
    before = llm.generate(TOKENS[:60], greedy(9))[0].outputs[0]
    stream = llm.stream(TOKENS[:9], greedy(99))
    next(stream)
    # Training donates the module's buffers, which the engine must not be using.
    train = jax.jit(lambda m: jax.tree.map(lambda w: w * 1.05, m), donate_argnums=0)
    trained = train(model)
    assert_logits(ctx.logits, golden()["logits"][49])
    compiles = llm.stats().compiles
    llm.update_weights(trained)
    train(trained)
    oracle = jax.tree.map(lambda w: w * 1.05, tiny())
    with pytest.raises(RuntimeError, match="weights changed"):
        list(stream)
    [result] = llm.generate(TOKENS[:60], greedy(9))
    assert (result.num_cached_tokens, result.outputs[0] != before) == (0, True)
    assert_follows_oracle(TOKENS[:60], result.outputs[0], oracle, greedy=True)
    assert_logits(ctx.logits, fresh(TOKENS[:50], oracle)[-1])
    assert llm.stats().compiles == compiles
    ctx.close()
    assert_no_page_lost(llm)


def test_weights_of_another_shape_or_config_are_refused():
    llm, wider = engine(), nnx.clone(tiny())
    wider.norm.weight = nnx.Param(jnp.ones(49))
    with pytest.raises(ValueError, match=r"norm\.weight has shape \(49,\).*\(48,\)"):
        llm.update_weights(wider)
    with pytest.raises(ValueError, match="config differs"):
        llm.update_weights(tiny(sliding_window=9))


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_saved_model_loads_as_it_was(name, tmp_path):
    model = tiny(name, "bfloat16", max_position_embeddings=99)
    jp.save_model(model, tmp_path)
    assert_same_model(jp.load_model(tmp_path, dtype="bfloat16"), model)


def test_a_saved_model_keeps_its_tokenizer_and_takes_overrides(tmp_path):
    model = jp.load_model(with_letters(tmp_path))
    jp.save_model(model, tmp_path / "saved")
    loaded = jp.load_model(tmp_path / "saved", overrides={"sliding_window": 9})
    assert (loaded.text, loaded.kv_spec.windows["sliding"]) == (model.text, 9)
    assert engine(loaded).encode([{"role": "user", "content": LETTERS[1]}]) == [0, 3, 11]
    with pytest.raises(jp.CheckpointError, match="not a saved model"):
        jp.save_model(model, tmp_path)
    with pytest.raises(jp.CheckpointError, match="not a context"):
        engine().restore(tmp_path / "saved")
    with pytest.raises(ValueError, match="edited by hand"):
        jp.save_model(jp.init_model(dataclasses.replace(model.config, eps=0.5)), tmp_path / "other")
