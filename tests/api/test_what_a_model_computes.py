"""Saves and `update_weights` go by what a model computes, and not by a list of its settings."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jaxpaged as jp
from jaxpaged.models.computation import is_as_built
from tests.models.test_edited_modules import load
from tests.support import DATA, assert_logits, engine, fresh, ids, tiny
from tests.toy import Toy

TOKENS = ids(0, 20)
GLOBALS = {"alpha": 1.0}


class Scaled(nnx.Module):
    def __init__(self, inner, alpha):
        self.inner, self.alpha = inner, alpha

    def __call__(self, x):
        return self.alpha * self.inner(x)


class Shaped(Toy):
    def __init__(self, shape):
        super().__init__()
        self.shape = shape

    def __call__(self, tokens, kv):
        hidden, kv = super().__call__(tokens, kv)
        return self.shape(hidden, kv.positions), kv


def scaled(alpha):
    model = load()
    model.layers[0].mlp = Scaled(model.layers[0].mlp, alpha)
    return model


def with_attention_scale(scale):
    model = load()
    model.layers[0].self_attn.scale = scale
    return model


def small(model):
    return engine(model, num_pages=24, max_seqs=1)


@pytest.mark.parametrize("name", ["llama", "gemma4-moe", "gemma4-edge"])
def test_a_loaded_model_needs_no_trace_until_it_is_edited(name):
    model = jax.tree.map(lambda x: x, tiny(name))
    assert is_as_built(model)
    model.layers[0].note = (1, 2)
    assert not is_as_built(model)


def test_a_quantised_model_needs_none_either_until_a_class_is_patched(monkeypatch):
    model = jp.load_model(DATA / "llama", weights="int8")
    assert is_as_built(model)
    monkeypatch.setattr(type(model.layers[0].mlp), "__call__", lambda self, x: x)
    assert not is_as_built(model)


@pytest.mark.slow
def test_a_save_and_update_weights_heed_an_attribute(tmp_path):
    llm = small(scaled(1.0))
    llm.context(TOKENS).save(tmp_path)
    same = small(scaled(1.0))
    assert_logits(same.restore(tmp_path).logits, fresh(TOKENS, tiny("llama"))[-1])
    assert same.stats().prefill_tokens == 0 and same.fingerprint == llm.fingerprint

    compiles = llm.stats().compiles
    llm.update_weights(scaled(1.0))
    llm.context(TOKENS)
    assert llm.stats().compiles == compiles

    llm.update_weights(off := scaled(0.0))
    assert_logits(llm.context(TOKENS).logits, fresh(TOKENS, off)[-1])
    assert llm.fingerprint != same.fingerprint
    with pytest.raises(jp.CheckpointError, match="computes something else"):
        llm.restore(tmp_path)


@pytest.mark.slow
def test_an_edit_that_renames_no_weight_is_told_from_the_model_as_built(tmp_path):
    plain, edited = small(tiny("llama")), small(with_attention_scale(2.0))
    for saver, other in ((plain, edited), (edited, plain)):
        saver.context(TOKENS).save(tmp_path)
        with pytest.raises(jp.CheckpointError, match="computes something else"):
            other.restore(tmp_path)


@pytest.mark.slow
def test_a_program_that_differs_where_the_sample_does_not_reach_recomputes(tmp_path):
    (context := small(Shaped(lambda x, positions: x)).context(ids(0, 40))).save(tmp_path)
    late = small(Shaped(lambda x, positions: jnp.where(positions[:, None] > 35, -x, x)))
    assert_logits(late.restore(tmp_path).logits, -context.logits)
    with pytest.raises(jp.CheckpointError, match="computes something else"):
        small(Shaped(lambda x, positions: jnp.tanh(x))).restore(tmp_path)
    context.transform(lambda layer, keys, values: (keys, values))  # Which a save cannot replay.
    context.save(tmp_path)
    with pytest.raises(jp.CheckpointError, match="computes something else"):
        late.restore(tmp_path)


@pytest.mark.slow
def test_a_global_that_the_model_reads_is_part_of_it(monkeypatch):
    model = Shaped(lambda x, positions: x * GLOBALS["alpha"])
    first, unused = small(model).context(TOKENS).logits, small(model)
    monkeypatch.setitem(GLOBALS, "alpha", -1.0)
    with pytest.raises(RuntimeError, match="call update_weights"):
        unused.context(TOKENS)
    unused.update_weights(model)
    assert_logits(unused.context(TOKENS).logits, -first)
