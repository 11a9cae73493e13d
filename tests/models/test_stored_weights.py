"""Matrices that stay in 16 bits give what their float32 values give."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxpaged as jp
from jaxpaged.engine import sizing
from pallas_kernels import api
from tests import toy
from tests.io.gguf_helpers import written
from tests.kernels.backends import GENERAL, slow
from tests.models.helpers import assert_same_model, in_16_bits
from tests.support import DATA, assert_follows_oracle, assert_logits, engine, fresh, golden, greedy
from tests.support import paged as driver

TOKENS = golden("llama")["tokens"].tolist()
assert_identical = functools.partial(np.testing.assert_array_equal, strict=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return in_16_bits("llama", tmp_path_factory.mktemp("llama"))


def load(path, weights="float"):
    return jp.load_model(path, dtype="float32", weights=weights)


def llama(model, **options):
    return engine(model, num_pages=24, **options)


def matrix_dtypes(model):
    return {x.dtype.name for x in jax.tree.leaves(model) if x.ndim > 1}


@pytest.mark.parametrize("backend", [*map(slow, GENERAL[:-1]), GENERAL[-1]])
@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("qwen2", "float16"),
        ("gemma4-edge", "bfloat16"),
        slow("gemma4-moe", "bfloat16"),
        slow("gemma3", "float16"),
    ],
)
def test_stored_matrices_give_the_float_model_s_logits(backend, name, dtype, tmp_path):
    path, tokens = in_16_bits(name, tmp_path, dtype), golden(name)["tokens"][:50]
    stored = load(path, "stored")
    assert (matrix_dtypes(stored), stored.dtype) == ({dtype}, jnp.float32)
    got = driver(stored, backend=backend, num_pages=12).feed(0, tokens)
    assert_logits(got, fresh(tokens, load(path)), atol=2e-4)


@pytest.mark.parametrize(("quant", "held"), [("F16", "float16"), ("BF16", "bfloat16")])
def test_a_gguf_s_16_bit_matrices_stay(quant, held, tmp_path):
    path = written(tmp_path, quant=quant)
    stored = load(path, "stored")
    assert matrix_dtypes(stored) == {held}
    assert_same_model(llama(stored).model, load(path))


def test_a_path_is_served_as_stored_and_a_module_as_float(folder):
    served, wide = llama(folder), llama(folder, weights="float")
    sizes = [(x.size, x.ndim) for x in jax.tree.leaves(load(folder))]
    assert served.stats().weight_bytes == sum(n * (2 if axes > 1 else 4) for n, axes in sizes)
    assert wide.stats().weight_bytes == sum(4 * n for n, _ in sizes)
    stored = load(folder, "stored")
    assert llama(stored).stats().weight_bytes == wide.stats().weight_bytes
    assert llama(stored, weights="stored").stats().weight_bytes == served.stats().weight_bytes
    assert_same_model(served.model, load(folder))
    [output] = served.generate(TOKENS[:40], greedy(9))[0].outputs
    assert_follows_oracle(TOKENS[:40], output, load(folder), greedy=True)


def test_the_default_pools_do_not_shrink(folder, monkeypatch):
    monkeypatch.setattr(sizing, "LEAST_CPU_POOLS", 0)  # Only a large model's weights would count.
    stored, wide = (jp.LLM(folder, weights=x).stats() for x in ("stored", "float"))
    assert stored.total_pages == wide.total_pages


@pytest.mark.parametrize("weights", ["stored", "float"])
def test_a_context_that_the_first_release_saved_from_bfloat16_restores(folder, weights, tmp_path):
    llm = llama(folder, weights=weights)
    ctx = llm.restore(DATA / "context-v1-from-bfloat16")
    assert (ctx.token_ids, llm.stats().prefill_tokens) == (TOKENS[:12], 0)
    assert_logits(ctx.extend(TOKENS[12:30]), fresh(TOKENS[:30], load(folder))[-1])
    ctx.save(tmp_path)
    other = llama(folder, weights="float" if weights == "stored" else "stored")
    assert (len(other.restore(tmp_path)), other.stats().prefill_tokens) == (30, 0)


def test_an_update_stays_stored_until_its_values_need_more_bits(folder):
    llm = llama(folder)
    llm.generate(TOKENS[:40], greedy(3))
    before = llm.stats()

    def update(factor):
        model = jax.tree.map(lambda w: w * factor, load(folder))
        llm.update_weights(model)
        [output] = llm.generate(TOKENS[:40], greedy(3))[0].outputs
        assert_follows_oracle(TOKENS[:40], output, model, greedy=True)
        assert_same_model(llm.model, model)
        return llm.stats()

    exact = update(2)
    assert (exact.weight_bytes, exact.compiles) == (before.weight_bytes, before.compiles)
    widened = update(1.001)
    assert widened.weight_bytes == sum(x.nbytes for x in jax.tree.leaves(load(folder)))
    assert update(1.002).compiles == widened.compiles


def test_a_stored_model_is_saved_as_it_is_held(folder, tmp_path):
    jp.save_model(load(folder, "stored"), tmp_path)
    assert_same_model(load(tmp_path, "stored"), load(folder, "stored"))
    assert_same_model(load(tmp_path), load(folder))


def test_a_16_bit_dtype_has_nothing_to_widen(folder):
    stored, plain = (jp.load_model(folder, dtype="float16", weights=x) for x in ("stored", "float"))
    jax.tree.map(assert_identical, jax.tree.leaves(stored), jax.tree.leaves(plain))


def test_a_wrapped_projection_is_still_called(folder):
    """Q, K and V share one product, but not where a user has replaced one of their layers."""

    class Doubled(nnx.Module):
        def __init__(self, inner):
            self.inner = inner

        def __call__(self, x):
            return 2 * self.inner(x)

    wrapped, scaled = load(folder), load(folder)
    wrapped.layers[0].self_attn.v_proj = Doubled(wrapped.layers[0].self_attn.v_proj)
    scaled.layers[0].self_attn.v_proj.weight[...] *= 2
    assert_logits(driver(wrapped, num_pages=8).feed(0, TOKENS[:9]), fresh(TOKENS[:9], scaled))


def test_a_form_that_cannot_be_had_is_refused_by_name(folder):
    for model in (folder, load(folder)):
        with pytest.raises(
            ValueError, match="weights must be one of float, stored, int8, int4, not 'half'"
        ):
            llama(model, weights="half")
    with pytest.raises(ValueError, match="a model of your own takes 'float'"):
        llama(toy.Toy(), weights="stored")


def test_an_update_may_come_from_a_model_that_has_gained_random_state(folder):
    llm, trained = llama(folder, weights="float"), jax.tree.map(lambda w: w * 2, load(folder))
    trained.layers[0].dropout = nnx.Dropout(0.1, rngs=nnx.Rngs(0))
    llm.update_weights(trained)
    [output] = llm.generate(TOKENS[:40], greedy(3))[0].outputs
    assert_follows_oracle(TOKENS[:40], output, trained, greedy=True)


@pytest.mark.parametrize("rows", [1, 8])
def test_xla_widens_a_part_of_one_matrix_at_a_time(rows):
    def chain(x, matrices):
        for matrix in matrices:
            [x] = api.project(x, (matrix,), backend="xla")
        return x

    generator = np.random.default_rng(0)
    x = generator.standard_normal((rows, 1024), np.float32)
    shapes = [(1024, 1024)] * 8 + [(16384, 1024)]
    matrices = [(generator.standard_normal(s) / 32).astype(jnp.bfloat16) for s in shapes]
    compiled = jax.jit(chain).lower(x, matrices).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4 * matrices[-1].size / 4
    want = np.linalg.multi_dot([x, *(matrix.astype(float).T for matrix in matrices)])
    assert_logits(compiled(x, matrices), want, atol=1e-4)
