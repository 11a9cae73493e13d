"""The decoder as a Flax module, and its parts."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from safetensors.numpy import load_file

from jaxpaged.io.checkpoint import load_model
from jaxpaged.models.decoder import init_model
from tests.models.helpers import CHECKPOINTS, DATA, assert_same_model, config_of


@pytest.mark.parametrize("name", ["gemma4-moe", "llama", "mistral", "qwen2"])
def test_the_leaves_are_the_checkpoints_tensors_under_their_names(name):
    flat = nnx.to_flat_state(nnx.state(load_model(DATA / name), nnx.Param))
    stored = load_file(DATA / name / "model.safetensors")
    assert {".".join(map(str, path)) for path, _ in flat} == {
        key.removeprefix("model.") for key in stored
    }


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_random_weights_have_the_checkpoints_shapes(name):
    def shapes(model):
        return [(x.shape, x.dtype) for x in jax.tree.leaves(model)]

    random = init_model(config_of(name), 0, dtype="bfloat16")
    assert shapes(random) == shapes(load_model(DATA / name, dtype="bfloat16"))


def test_a_seed_fixes_the_random_weights_and_norms_start_at_one():
    model = init_model(config_of("gemma3"), 1)
    assert_same_model(model, init_model(model.config, 1))
    other = init_model(model.config, 2)
    assert np.any(model.embed_tokens.weight[...] != other.embed_tokens.weight[...])
    assert np.all(model.norm.multiplier() == 1)


def test_the_embedding_scale_is_rounded_to_the_models_dtype():
    config = config_of("gemma3", hidden_size=3840, num_hidden_layers=1, layer_types=None)
    embedding = init_model(config, dtype="bfloat16").embed_tokens
    np.testing.assert_array_equal(embedding(jnp.arange(4)), embedding.weight[:4] * 62.0)


@pytest.fixture(scope="module")
def experts():
    return load_model(DATA / "gemma4-moe", dtype="float32").layers[0].experts


def routed(tokens, seed):
    rng = np.random.default_rng(seed)
    chosen = np.argsort(rng.random((tokens, 8)))[:, :2].astype(np.int32)
    return rng.standard_normal((tokens, 64), np.float32), chosen, rng.random((tokens, 2), "f")


def test_experts_and_their_gradients_equal_the_plain_formula(experts):
    def plain(experts, x, chosen, shares):
        both = jnp.einsum("th,tkih->tki", x, experts.gate_up_proj[chosen], precision="highest")
        inner = jax.nn.gelu(both[..., :32]) * both[..., 32:] * shares[..., None]
        return jnp.einsum("tki,tkhi->th", inner, experts.down_proj[chosen], precision="highest")

    def value_and_gradients(function):
        def loss(*args):
            output = function(*args)
            return jnp.sin(output).sum(), output

        gradient = jax.grad(loss, (0, 1, 3), has_aux=True)
        return jax.tree.leaves(jax.jit(gradient)(experts, *routed(21, 0)))

    found = value_and_gradients(lambda experts, *args: experts(*args))
    for one, other in zip(found, value_and_gradients(plain), strict=True):
        np.testing.assert_allclose(one, other, atol=1e-4)


def test_a_tokens_experts_give_the_same_bits_whatever_its_neighbours_choose(experts):
    call = jax.jit(lambda experts, *args: experts(*args))
    first = routed(21, 0)
    expected = call(experts, *first)[5]
    for place in (0, 7, 20):
        second = routed(21, place + 1)
        second[1][:] = first[1][5] if place == 20 else second[1]  # all on the same two experts
        for new, old in zip(second, first, strict=True):
            new[place] = old[5]
        np.testing.assert_array_equal(call(experts, *second)[place], expected)
