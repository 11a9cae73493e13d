"""The model with no pages: its values, its derivatives and what it captures."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpaged as jp
from tests.kernels.backends import GENERAL, long, slow
from tests.models.helpers import CHECKPOINTS
from tests.pasts.helpers import LENGTH, fitted, whole, with_slots
from tests.support import assert_logits, engine, fresh, golden, ids, paged, tiny

FAMILIES = [slow(x) if x == "gemma4-edge" else long(x) for x in CHECKPOINTS]
LLAMA, PROMPT = tiny("llama"), ids(1, 20)


@pytest.mark.parametrize("name", FAMILIES)
def test_it_gives_what_transformers_and_the_engine_give_whole_and_in_parts(name):
    model, tokens, want = tiny(name), golden(name)["tokens"], golden(name)["logits"]
    half = len(tokens) // 2
    first = jp.forward(model, tokens[:half])
    assert_logits(first.logits, want[:half])
    assert_logits(jp.forward(model, tokens[half:], first.past).logits, want[half:])
    llm = engine(model, num_pages=24)
    past = llm.context(tokens[:half].tolist()).past()
    assert_logits(jp.forward(model, tokens[half:], past).logits, want[half:])
    served = llm.context(PROMPT[:1], past=fitted(model)).extend(PROMPT[1:], all_logits=True)
    assert_logits(served, jp.forward(model, PROMPT, fitted(model)).logits[1:])


@pytest.mark.parametrize("name", FAMILIES)
def test_gradients_agree_with_finite_differences(name):
    model, tokens = tiny(name), np.array([PROMPT[:8], PROMPT[8:16]])
    past, rng = fitted(model), np.random.default_rng(0)

    @jax.jit
    def loss(parts):
        changed = past.replace(**{k: parts[k] for k in ("keys", "values", "bias")})
        return -jp.logprobs(parts["model"], tokens, [8, 5], past=changed).sum()

    parts = {"model": model, "keys": past.keys, "values": past.values, "bias": past.bias}
    for part, gradient in jax.jit(jax.grad(loss))(parts).items():
        if part == "values" and not past.values:  # A latent is both the key and the value.
            continue
        # Half of the direction is the gradient's own, so that the slope is well above rounding.
        way = jax.tree.map(lambda x: x * rng.uniform(0, 2, x.shape).astype("f"), gradient)
        slope = sum(map(np.vdot, jax.tree.leaves(gradient), jax.tree.leaves(way)))

        def moved(step, part=part, way=way):
            return loss(parts | {part: jax.tree.map(lambda x, y: x + step * y, parts[part], way)})

        assert slope > 0
        step = max(0.005 / slope, 4e-9)  # Part of a smaller one is lost in the weights' rounding.
        assert moved(step) - moved(-step) == pytest.approx(2 * step * slope, rel=0.02), part


@pytest.mark.slow
def test_logprobs_after_a_past_are_those_of_the_joined_tokens():
    rows = np.array([PROMPT[:10], PROMPT[10:]])
    got = jp.logprobs(LLAMA, rows, [10, 4], past=whole(LLAMA))
    for row, size, own in zip(rows, [10, 4], got, strict=True):
        logprobs = jax.nn.log_softmax(fresh([*ids(0, LENGTH), *row], LLAMA))[LENGTH:]
        want = np.where(np.arange(1, 10) < size, logprobs[np.arange(9), row[1:]], 0)
        np.testing.assert_allclose(own, want, atol=1e-3)


@pytest.mark.slow
def test_vmap_takes_rows_and_pasts_and_an_unknown_id_spoils_only_its_own():
    pasts, rows = [whole(LLAMA), fitted(LLAMA)], jnp.array([PROMPT, PROMPT[::-1]])
    stacked = jax.tree.map(lambda *x: jnp.stack(x), *pasts)
    run = jax.jit(jax.vmap(jp.forward, (None, 0, 0)))
    got = run(LLAMA, rows, stacked)
    for logits, row, past in zip(got.logits, rows, pasts, strict=True):
        assert_logits(logits, jp.forward(LLAMA, row, past).logits)
    assert got.past.length.tolist() == [LENGTH + 20] * 2
    spoiled = run(LLAMA, rows.at[1, 3].set(-1), stacked).logits
    assert np.isfinite(spoiled[0]).all() and np.isnan(spoiled[1]).all()


@pytest.mark.slow
def test_what_it_captures_fits_together():
    model = tiny("gemma4-edge")
    result = jp.forward(model, PROMPT, fitted(model), ("hidden", "queries", "attention"))
    (hidden, queries, weights), past = (
        map(result.captured.get, ("hidden", "queries", "attention")),
        result.past,
    )
    first = model.layers[0].input_layernorm(model.embed_tokens(jnp.array(PROMPT)))
    np.testing.assert_allclose(hidden[0], first, atol=1e-5)
    assert any(x.donor is not None for x in model.kv_spec.layers)
    for index, layer in enumerate(model.kv_spec.layers):
        owner, group = model.kv_spec.owner(index), layer.q_heads // layer.kv_heads
        keys, bias = (np.repeat(x[owner], group, axis=1) for x in (past.keys, past.bias))
        logits = np.einsum("qhd,khd->hqk", queries[index], keys) * result.scales[index]
        age = LENGTH + np.arange(20)[:, None] - past.positions[owner]
        logits = np.where(
            (age >= 0) & (age < (layer.window or 999)), logits + bias.T[:, None], -np.inf
        )
        np.testing.assert_allclose(weights[index], jax.nn.softmax(logits), atol=1e-4)


@pytest.mark.slow
def test_a_gradient_s_memory_is_linear_in_the_past_and_rows_do_not_copy_it():
    def scratch(tokens, rows):
        past = with_slots(
            whole(LLAMA), lambda _, x: jax.ShapeDtypeStruct((tokens, *x.shape[1:]), x.dtype)
        )

        def loss(keys, past):
            return jp.logprobs(
                LLAMA, np.ones((rows, 2), int), [2] * rows, past=past.replace(keys=keys)
            ).sum()

        return (
            jax.jit(jax.grad(loss))
            .lower(past.keys, past)
            .compile()
            .memory_analysis()
            .temp_size_in_bytes
        )

    assert scratch(8192, 1) < 2.2 * (short := scratch(4096, 1))
    keys = sum(x[:1].nbytes * 4096 for x in whole(LLAMA).keys.values())
    assert scratch(4096, 4) - short < 3 * 2 * keys


@pytest.mark.parametrize("backend", [*GENERAL[-1:], long("xla"), long("interpret")])
def test_grad_through_a_paged_step_names_forward(backend):
    model = tiny("qwen3", "bfloat16" if backend == "interpret" else "float32", num_hidden_layers=1)
    kv = paged(model, backend=backend, num_pages=8).kv
    with pytest.raises(ValueError, match=r"use jp\.forward"):
        jax.eval_shape(
            jax.grad(lambda x: jp.step(x, kv, jp.Batch.pack({0: [5, 6]}))[0].sum()), model
        )


@pytest.mark.slow
@pytest.mark.parametrize("lag", [long(0), 9])
def test_joined_pasts_equal_documents_that_could_not_see_each_other(lag):
    """The second document's own run, from its new position on, gives its keys."""
    model, second = tiny("gemma4-edge"), ids(2, 20)
    first = whole(model)
    nothing = with_slots(first, lambda _, x: x[:0])
    first, nothing = (  # As after `rerotate`.
        x.replace(
            rope_offset=lag, rotations={i: x.positions[i] for i in model.kv_spec.owners("global")}
        )
        for x in (first, nothing)
    )
    want = jp.forward(model, second, nothing).past
    got = jp.Past.concat([first, jp.forward(model, second).past])
    assert got.length == want.length == LENGTH + 20
    for layer, keys in got.keys.items():
        np.testing.assert_array_equal(keys[:LENGTH], first.keys[layer])
        np.testing.assert_allclose(keys[LENGTH:], want.keys[layer], atol=1e-3)
        np.testing.assert_allclose(got.values[layer][LENGTH:], want.values[layer], atol=1e-3)
        assert got.positions[layer].tolist() == list(range(LENGTH + 20))
    for layer, rotations in got.rotations.items():
        np.testing.assert_array_equal(rotations[LENGTH:], want.rotations[layer])
    traced = jax.jit(jp.Past.concat)([first, jp.forward(model, second).past])
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, atol=1e-5), traced, got)
