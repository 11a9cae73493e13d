"""A user's own model with recurrent, sink and latent layers, and how such models are sized."""

import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxpaged as jp
from tests.kernels.backends import slow
from tests.support import DATA, assert_logits, assert_no_page_lost, engine, fresh, greedy, ids, tiny

WIDTH, DECAY = 16, 0.8
MEMORY = jp.RecurrentSpec(state={"average": (WIDTH,)})


class Averaging(nnx.Module):
    """A running average of embeddings. With a window, attention with a sink follows it."""

    def __init__(self, window=None):
        self.embed = nnx.Embed(256, WIDTH, rngs=nnx.Rngs(0))
        attending = [jp.LayerSpec(1, 1, WIDTH, window, has_sinks=True)] if window else []
        self.kv_spec = jp.KVSpec((MEMORY, *attending), 256, 512)

    def __call__(self, tokens, kv):
        x, kv = kv.recur(
            0, "average", lambda old, new: (DECAY * old + new,) * 2, self.embed(tokens)
        )
        if len(self.kv_spec.layers) > 1:
            out, kv = kv.attend(1, x[:, None], x[:, None], sinks=jnp.ones(1))
            x += out[:, 0]
        return x, kv

    def logits(self, hidden):
        return 8 * self.embed.attend(hidden)


def by_closed_form(model, tokens, window):
    table, age = (
        np.asarray(model.embed.embedding[...], float),
        np.subtract.outer(*[range(len(tokens))] * 2),
    )
    x = np.tril(DECAY ** np.abs(age)) @ table[tokens]
    if window:
        weights = np.exp(x @ x.T / WIDTH**0.5) * ((age >= 0) & (age < window))
        x = x + weights @ x / (weights.sum(axis=1, keepdims=True) + np.e)
    return 8 * x @ table.T


@pytest.mark.parametrize("window", [None, slow(6)])
def test_a_rule_of_ones_own_runs_forks_rewinds_and_is_saved(window, tmp_path):
    model, tokens = Averaging(window), ids(0, 70)
    want, llm = by_closed_form(model, tokens, window), engine(model, num_pages=12)
    assert_logits(fresh(tokens, model), want)
    assert_logits(np.asarray(jp.forward(model, tokens).logits), want)
    with llm.context(tokens[:40]) as context, context.fork() as fork:
        assert_logits(fork.extend(tokens[40:], all_logits=True), want[40:])
        fork.save(tmp_path)
        with llm.restore(tmp_path) as restored, llm.context([5], past=context.past()) as later:
            restored.rewind(41)
            assert_logits(restored.logits, want[40])
            assert_logits(later.logits, by_closed_form(model, [*tokens[:40], 5], window)[-1])
        reply = context.generate(greedy(9)).token_ids
    assert (
        reply == by_closed_form(model, tokens[:40] + reply, window)[39:-1].argmax(axis=1).tolist()
    )
    assert_no_page_lost(llm)


X = jnp.zeros((3, WIDTH))


@pytest.mark.parametrize(
    ("layer", "call", "message"),
    [
        (MEMORY, lambda kv: kv, "layer 0 never advanced its state 'average'"),
        (MEMORY, lambda kv: kv.attend(0, X), "has a RecurrentSpec, so it cannot kv.attend"),
        (MEMORY, lambda kv: kv.recur(0, "other", None, X), "no RecurrentSpec with a state named"),
        (MEMORY, lambda kv: kv.recur(0, "average", None, X[:2]), "each with 3 tokens"),
        (MEMORY, lambda kv: kv.recur(0, "average", jnp.add, X), "must return the next state"),
        (MEMORY, lambda kv: kv.convolve(0, "average", X, X), r"not \[width - 1, channels\]"),
        (
            jp.RecurrentSpec(state={"last": (1, WIDTH)}),
            lambda kv: kv.convolve(0, "last", X, X[:2].T)[1].convolve(0, "last", X, X[:2].T),
            "has advanced its state 'last' already",
        ),
        (
            jp.LayerSpec(1, 1, WIDTH, has_sinks=True),
            lambda kv: kv.attend(0, X[:, None], X[:, None]),
            "must pass sinks",
        ),
        (
            jp.LatentSpec(1, latent_dim=WIDTH),
            lambda kv: kv.attend_latent(0, X[:, None], X[:, None], X, X, scale=1),
            r"q_rotated of layer 0 is \(3, 1, 16\), but its spec says \(3, 1, 0\)",
        ),
    ],
)
def test_a_layer_that_misuses_the_cache_is_told_how(layer, call, message):
    class Wrong(nnx.Module):
        kv_spec = jp.KVSpec((layer,), 256, 512)

        def __call__(self, tokens, kv):
            return X, call(kv)

    with pytest.raises(ValueError, match=message):
        jp.forward(Wrong(), [1, 2, 3])


def test_bad_specs_are_refused():
    for make, message in (
        (lambda: jp.RecurrentSpec(state={}), "must name each of its arrays"),
        (lambda: jp.RecurrentSpec(state={"h": (0,)}), "each size of the state h"),
        (lambda: jp.LatentSpec(2, latent_dim=7), "latent_dim must be even"),
        (
            lambda: jp.KVSpec((jp.LatentSpec(2, latent_dim=8), jp.LayerSpec(2, 1, 8)), 9, 9),
            "must all be latent, or none",
        ),
    ):
        with pytest.raises(ValueError, match=message):
            make()


STATE_BYTES, PAGE_BYTES = 3 * 4 * (3 * 128 + 4 * 16 * 16), 2 * 2 * 2 * 32 * 16 * 4


def test_states_take_up_to_half_of_the_memory_and_leave_room_for_max_len():
    def pools(**options):
        return (
            jp.LLM(tiny("qwen3.5"), dtype="float32", kv_memory=2**20, **options).stats().total_pages
        )

    assert pools() == {"global": 32, "recurrent": 2**19 // STATE_BYTES}
    assert pools(max_len=960) == {
        "global": 60,
        "recurrent": (2**20 - 60 * PAGE_BYTES) // STATE_BYTES,
    }
    with pytest.raises(ValueError, match="less than one page of each group"):
        jp.LLM(tiny("qwen3.5"), dtype="float32", kv_memory=STATE_BYTES)


def test_a_context_counts_its_state_and_shows_no_tokens_for_it():
    context = engine(tiny("qwen3.5"), num_pages=24).context(ids(0, 40))
    assert context.pages == {"global": 3, "recurrent": 1}
    assert context.nbytes == 3 * PAGE_BYTES + STATE_BYTES
    assert context.kept.all(axis=(1, 2)).tolist() == [False, False, True, False, True]
    assert "Recurrent layers, which keep a state and no tokens: 3." in context.kept()._repr_html_()


def test_plan_knows_states_and_latents():
    hybrid = jp.plan(DATA / "qwen3.5", max_len=1024, max_seqs=2, dtype="float32")
    assert "33.0 KiB   one state a sequence, in float32, for 3 layers" in hybrid
    assert "\nstates " in hybrid
    assert "for 3 layers of latent attention" in jp.plan(DATA / "deepseek-v3")
