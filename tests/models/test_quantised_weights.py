"""Matrices in blocks: from a GGUF file, or quantised at load."""

import json

import gguf
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxpaged as jp
from experiments.tools.write_gguf import convert, save
from jaxpaged.device import machine
from jaxpaged.models.weights import encoding
from jaxpaged.models.weights.sources import named_weights
from pallas_kernels.formats.blocks import IQ4_LEVELS, BlockType, Quantised
from tests import toy
from tests.io.gguf_helpers import written
from tests.kernels.backends import GENERAL, slow
from tests.models.helpers import assert_same_model
from tests.support import (
    DATA,
    assert_follows_oracle,
    assert_logits,
    assert_rounded_logits,
    engine,
    fresh,
    golden,
    greedy,
    paged,
    tiny,
)

TOKENS = golden("llama")["tokens"].tolist()
UP = "layers.1.mlp.up_proj.weight"
# The native product rounds activations, for a relative error under 5e-4, and logits here reach 10.
ROUNDED_ATOL = 5e-4 * 10


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return written(tmp_path_factory.mktemp("gguf"), quant="Q5_1")


def load(path, **options):
    """In float32, as ``engine`` serves it, where a GPU's default is bfloat16."""
    return jp.load_model(path, dtype="float32", **options)


def llama(model, **options):
    return engine(model, num_pages=24, **options)


def kinds(model):
    return {x.kind.name for x in named_weights(model).values() if isinstance(x, Quantised)}


def dequantised(matrix):
    """By the gguf package."""
    rows = np.asarray(matrix.words).view(np.uint8).reshape(*matrix.shape[:-1], -1)
    size = matrix.shape[-1] // matrix.kind.weights * matrix.kind.nbytes  # Less any spare byte.
    return gguf.dequantize(rows[..., :size], gguf.GGMLQuantizationType[matrix.kind.name])


def assert_serves(llm, model):
    [output] = llm.generate(TOKENS[:40], greedy(4))[0].outputs
    rounds = llm.backend == "native" and kinds(llm._engine.model.build())
    atol = ROUNDED_ATOL if rounds else 1e-3
    assert_follows_oracle(TOKENS[:40], output, model, greedy=True, atol=atol)


@pytest.mark.parametrize("backend", [*map(slow, GENERAL[:-1]), GENERAL[-1]])
@pytest.mark.parametrize(
    ("name", "quant"), [("gemma4-moe", "Q4_0"), slow("gemma4-edge", "Q8_0"), slow("qwen3", "Q5_0")]
)
def test_stored_blocks_give_the_widened_model_s_logits(backend, name, quant, tmp_path):
    path, tokens = written(tmp_path, name, quant=quant), golden(name)["tokens"][:50]
    stored = load(path, weights="stored")
    assert (kinds(stored), stored.dtype) == ({quant}, jnp.float32)
    assert sum(x.nbytes for x in jax.tree.leaves(stored)) < path.stat().st_size
    got = paged(stored, backend=backend, num_pages=12).feed(0, tokens)
    want = fresh(tokens, load(path))
    if backend == "native":
        assert_rounded_logits(got, want)
    else:
        assert_logits(got, want, atol=2e-4)


def test_blocks_stay_in_a_16_bit_model(file):
    stored, wide = (jp.load_model(file, dtype="bfloat16", weights=x) for x in ("stored", "float"))
    assert (kinds(stored), stored.dtype) == ({"Q5_1"}, jnp.bfloat16)
    assert_same_model(llama(stored, dtype="bfloat16", weights="stored").model, wide)


def test_a_rare_type_is_widened_with_a_note(tmp_path):
    kind, rng = gguf.GGMLQuantizationType.NVFP4, np.random.default_rng(0)

    def blocks(x):  # The package cannot make them, and these bytes give finite scales.
        return rng.integers(0, 60, gguf.quant_shape_to_byte_shape(x.shape, kind), np.uint8)

    metadata, floats = convert(DATA / "llama")
    tensors = {key: blocks(x) if x.ndim > 1 else x for key, x in floats}
    save(path := tmp_path / "model.gguf", metadata, tensors.items(), kind.name)
    with pytest.warns(UserWarning, match="NVFP4 blocks, which load as floats"):
        stored = load(path, weights="stored")
    assert not kinds(stored)
    want = gguf.dequantize(tensors["blk.1.ffn_up.weight"], kind)
    np.testing.assert_array_equal(named_weights(stored)[UP], want)


def test_a_context_restores_across_stored_and_float(file, tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "_SLAB", 64 * 100)
    stored, wide = llama(file), llama(file, weights="float")
    assert stored.stats().weight_bytes < wide.stats().weight_bytes / 4
    assert_same_model(stored.model, load(file))
    stored.context(TOKENS[:20]).save(tmp_path)
    assert (len(wide.restore(tmp_path)), wide.stats().prefill_tokens) == (20, 0)
    with pytest.raises(jp.CheckpointError, match="weights"):
        llama(file, weights="int4").restore(tmp_path)


def test_stored_blocks_turn_to_float_only_for_other_values(file):
    llm, model = llama(file), load(file)
    assert_serves(llm, model)
    before = llm.stats()
    model.norm.weight[...] *= 2
    llm.update_weights(model)
    assert_serves(llm, model)
    after = llm.stats()
    assert (after.weight_bytes, after.compiles) == (before.weight_bytes, before.compiles)
    model.layers[1].mlp.up_proj.weight[...] *= 1.5
    llm.update_weights(nnx.state(model, nnx.PathContains("up_proj")))
    assert_serves(llm, model)
    assert_same_model(llm.model, model)


def test_int8_rounds_each_weight_to_the_nearest_step_of_its_block():
    values = np.asarray(named_weights(tiny("llama"))[UP]).reshape(-1, 32)
    held = named_weights(load(DATA / "llama", weights="int8"))[UP]
    step = abs(values).max(axis=1, keepdims=True) / 127
    assert (abs(dequantised(held).reshape(-1, 32) - values) <= 0.501 * step).all()


def test_int4_errs_less_than_q4_0_and_keeps_what_it_can_hold():
    values = np.random.default_rng(0).standard_normal((64, 256), np.float32)
    values[0], values[1] = 0, np.resize(IQ4_LEVELS, 256) / -64
    held = dequantised(encoding.encode(values.__getitem__, values.shape, BlockType.IQ4_NL))
    np.testing.assert_array_equal(held[:2], values[:2])
    q4_0 = gguf.GGMLQuantizationType.Q4_0
    theirs = gguf.dequantize(gguf.quantize(values[2:], q4_0), q4_0)
    assert np.mean((held - values)[2:] ** 2) < 0.85 * np.mean((theirs - values[2:]) ** 2)


@pytest.mark.parametrize("kind", [BlockType.Q8_0, BlockType.IQ4_NL])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_quantising_does_not_hide_a_weight_that_is_not_finite(kind, bad):
    values = np.ones((2, 32), np.float32)
    values[1, 7] = bad
    held = encoding.to_floats(encoding.encode(values.__getitem__, values.shape, kind))
    assert np.isfinite(held).all(axis=1).tolist() == [True, False]


@pytest.mark.parametrize(("form", "held"), [("int8", {"Q8_0"}), ("int4", {"Q8_0", "IQ4_NL"})])
def test_a_path_and_a_module_are_quantised_alike_and_saved_as_held(form, held, tmp_path):
    model = load(DATA / "gemma4-moe", weights=form)
    assert kinds(model) == held
    assert model.layers[0].router.proj.weight.dtype == jnp.float32
    served = engine(tiny("gemma4-moe"), weights=form)._engine.model.build()
    assert_same_model(served, model)
    jp.save_model(model, tmp_path)
    assert json.loads((tmp_path / "jaxpaged.json").read_text())["version"] == 3
    assert_same_model(load(tmp_path, weights=form), model)
    assert kinds(load(tmp_path, weights="stored")) == held
    wide, name = named_weights(load(tmp_path)), "layers.0.experts.down_proj"
    np.testing.assert_array_equal(wide[name], dequantised(named_weights(model)[name]))


def test_an_update_is_quantised_again_with_no_recompile():
    llm = llama(DATA / "llama", weights="int4")
    assert_serves(llm, llm.model)
    before, trained = llm.stats(), jax.tree.map(lambda w: w * 1.3, tiny("llama"))
    llm.update_weights(trained)
    assert_serves(llm, llama(llama(trained, weights="int4")._engine.model.build()).model)
    after = llm.stats()
    assert (after.weight_bytes, after.compiles) == (before.weight_bytes, before.compiles)


@pytest.mark.slow
def test_a_model_of_your_own_is_held_quantised():
    model = toy.Toy()
    served = llama(model, weights="int8")
    assert served.stats().weight_bytes < llama(model).stats().weight_bytes / 2
    held = served._engine.model.build()
    is_blocks = lambda x: isinstance(x, Quantised)  # noqa: E731
    wide = jax.tree.map(lambda x: dequantised(x) if is_blocks(x) else x, held, is_leaf=is_blocks)
    assert_serves(served, jax.tree.map(jnp.asarray, wide))


def loss(model):
    return jp.logprobs(model, np.array([TOKENS[:8]]), np.array([8])).sum()


@pytest.mark.parametrize("grad", [jax.grad, nnx.grad])
def test_training_a_quantised_matrix_says_what_to_do(file, grad):
    with pytest.raises(TypeError, match=r'cannot be trained: load .* weights="float"'):
        grad(loss)(load(file, weights="stored"))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_cast_of_the_blocks_is_refused(file, dtype, tmp_path):
    stored, llm = load(file, weights="stored"), llama(file)
    cast = jax.tree.map(lambda x: x.astype(dtype), stored)
    uses = loss, llama, llm.update_weights, lambda x: jp.save_model(x, tmp_path)
    for use in (*uses, lambda x: llm.update_weights(nnx.state(x))):
        with pytest.raises(TypeError, match="holds blocks and not numbers"):
            use(cast)
    assert_same_model(llm._engine.model.build(), stored)


def with_lora(model):
    attention = model.layers[0].self_attn
    outputs, inputs = attention.v_proj.weight.shape
    options = {"b_initializer": nnx.initializers.normal(0.3), "rngs": nnx.Rngs(0)}
    attention.v_proj = nnx.LoRA(inputs, 4, outputs, base_module=attention.v_proj, **options)
    return model


@pytest.mark.slow
def test_a_lora_trains_on_a_quantised_base(file):
    gradient = nnx.grad(loss, argnums=nnx.DiffState(0, nnx.LoRAParam))
    got, want = (gradient(with_lora(load(file, weights=x))) for x in ("stored", "float"))
    assert all(abs(x).max() > 0.01 for x in jax.tree.leaves(want))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-3), got, want)


@pytest.mark.parametrize(
    ("free", "advice"), [(5, "weights='int8' takes"), (0, "even weights='int4' takes")]
)
def test_a_model_that_will_not_fit_says_so_before_it_loads(free, advice, tmp_path, monkeypatch):
    config = json.loads((DATA / "llama/config.json").read_text()) | {"vocab_size": 2**15}
    jp.save_model(jp.init_model(config, dtype="float32"), tmp_path)
    monkeypatch.setattr("jaxpaged.io.tensors.encode", None)
    small = machine.card(free * 2**20, share=1)
    with machine.assume(small), pytest.raises(ValueError, match=f"only .* is free: {advice}"):
        load(tmp_path)
