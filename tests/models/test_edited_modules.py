"""A module that a user has edited is served whole, or refused before anything is lost."""

import jax
import numpy as np
import pytest
from flax import nnx

import jaxpaged as jp
from tests.models.helpers import assert_same_model
from tests.models.test_quantised_weights import assert_serves, llama, with_lora
from tests.support import DATA, LETTERS, tiny, with_letters


def load():
    return jp.load_model(DATA / "llama", dtype="float32")


@pytest.mark.slow
def test_a_lora_is_served_on_a_mesh():
    model = with_lora(load())
    model.layers[1].dropout = nnx.Dropout(0.1, rngs=nnx.Rngs(0))
    assert_serves(llama(model, mesh=jax.sharding.Mesh(jax.devices()[:1], ("model",))), model)


def test_a_lora_stays_float_on_a_base_that_is_quantised():
    llm = llama(with_lora(load()), weights="int8")
    assert_serves(llm, with_lora(jp.load_model(DATA / "llama", dtype="float32", weights="int8")))


@jax.default_matmul_precision("highest")  # Or a GPU rounds the LoRA's products to TF32.
def test_a_wrapped_head_is_called():
    wrapped, merged = (jp.load_model(DATA / "mistral", dtype="float32") for _ in range(2))
    options = {"b_initializer": nnx.initializers.normal(0.3), "rngs": nnx.Rngs(0)}
    lora = wrapped.lm_head = nnx.LoRA(64, 4, 256, base_module=wrapped.lm_head, **options)
    merged.lm_head.weight[...] += (lora.lora_a[...] @ lora.lora_b[...]).T
    hidden = np.random.default_rng(0).standard_normal((3, 64), np.float32)
    np.testing.assert_allclose(wrapped.logits(hidden), merged.logits(hidden), atol=1e-4)


def without_a_layer(model):
    del model.layers[2]


def with_another_scale(model):
    model.layers[0].self_attn.scale = 0.5


def with_a_parameter(model):
    model.temperature = nnx.Param(np.ones(1, np.float32))


def with_a_longer_table(model):
    model.embed_tokens.weight = nnx.Param(np.zeros((300, 64), np.float32))


def with_a_function(model):
    model.layers[0].mlp = nnx.static(lambda x: x)


def with_another_head(model):
    model.logits = lambda hidden: hidden


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (with_lora, "layers.0.self_attn.v_proj is a LoRA"),
        (without_a_layer, "layers.2 is missing"),
        (with_another_scale, "layers.0.self_attn.scale is 0.5"),
        (with_a_parameter, "temperature"),
        (with_a_longer_table, r"embed_tokens.weight is \(300, 64\)"),
        (with_a_function, "layers.0.mlp is missing"),
        (with_another_head, "computes something else"),
    ],
)
def test_a_save_that_would_lose_an_edit_is_refused_and_the_last_one_stands(edit, named, tmp_path):
    jp.save_model(model := load(), tmp_path)
    edit(model)
    with pytest.raises(ValueError, match=named):
        jp.save_model(model, tmp_path)
    assert_same_model(jp.load_model(tmp_path, dtype="float32"), tiny("llama"))


class Wrapper(nnx.Module):
    def __init__(self, inner):
        self.inner, self.kv_spec = inner, nnx.static(inner.kv_spec)

    def __call__(self, tokens, kv):
        return self.inner(tokens, kv)

    def logits(self, hidden):
        return self.inner.logits(hidden)


def test_a_wrapper_keeps_the_tokenizer_and_end_tokens_of_its_model(tmp_path):
    model = jp.load_model(with_letters(tmp_path, model="llama"), dtype="float32")
    params = jp.SamplingParams(max_tokens=5, logit_bias={min(model.text.end_tokens): 100})
    [output] = llama(Wrapper(model)).generate(LETTERS[3], params)[0].outputs
    assert (output.finish_reason, len(output.token_ids)) == ("stop", 1)
