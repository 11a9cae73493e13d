"""``grad``, ``jvp`` and ``vmap`` of a step on the native kernels give what they give on XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxpaged as jp
from pallas_kernels import api
from tests.kernels.backends import ON_GPU
from tests.support import ids, paged, tiny

pytestmark = pytest.mark.skipif(ON_GPU, reason="the native kernels are for a CPU")
MODEL = tiny("qwen3", num_hidden_layers=1)


def assert_as_on_xla(transformed):
    """``transformed(step)``, where ``step(model, tokens)`` decodes two forks of a prompt."""
    results = []
    for backend in ("native", "xla"):
        run = paged(MODEL, backend=backend, num_pages=8)
        run.feed(0, ids(0, 20))
        kv = run.kv.fork(0, 1)[0]

        def step(model, tokens, kv=kv):
            return jp.step(model, kv, jp.Batch.decode([0, 1], tokens))[0]

        results.append(jax.tree.leaves(transformed(step)))
    for got, want in zip(*results, strict=True):
        assert np.abs(want).max() > 0
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-4 * np.abs(want).max())


@pytest.mark.slow
def test_jvp():
    assert_as_on_xla(lambda step: jax.jvp(lambda m: step(m, [5, 6]), [MODEL], [MODEL]))


@pytest.mark.slow
def test_grad_of_what_follows_attention():
    def loss(mlp, step):
        model = nnx.clone(MODEL)
        model.layers[0].mlp = mlp
        return jax.nn.logsumexp(step(model, [5, 6]))

    assert_as_on_xla(lambda step: jax.grad(loss)(MODEL.layers[0].mlp, step))


@pytest.mark.slow
def test_vmap_over_tokens_and_over_weights():
    tokens = jnp.array([[5, 6], [7, 8], [9, 5]])
    assert_as_on_xla(lambda step: jax.vmap(step, (None, 0))(MODEL, tokens))
    models = jax.tree.map(lambda w: jnp.stack([w, 1.1 * w]), MODEL)
    assert_as_on_xla(lambda step: jax.vmap(step, (0, None))(models, tokens[0]))


def test_the_product_s_rules_compose():
    x, w = np.random.default_rng(0).standard_normal((2, 3, 4, 4), np.float32)

    def loss(w, x):
        return (api.project(x, [w.astype(jnp.bfloat16)], backend="native")[0] ** 2).sum() / 2

    wide = w[0].astype(jnp.bfloat16).astype(np.float32)
    each = jax.vmap(jax.grad(loss, 1), (None, 0))(w[0], x)
    np.testing.assert_allclose(each, x @ wide.T @ wide, atol=1e-5)
    summed = jax.grad(lambda x: jax.vmap(loss, (None, 0))(w[0], x).sum())(x)
    np.testing.assert_allclose(summed, each, atol=1e-5)
    np.testing.assert_allclose(jax.hessian(loss, 1)(w[0], x[0])[0, :, 0], wide.T @ wide, atol=1e-5)
