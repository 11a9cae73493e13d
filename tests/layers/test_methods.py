"""Methods, few-bit pools and pasts on recurrent hybrids, sinks and latent attention."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpaged as jp
from jaxpaged.scores import H2O, TOVA, CriticalKV, KeyDiff, KVzip, SnapKV
from tests.kernels.backends import long, slow
from tests.methods import oracle
from tests.methods.scenarios import halve
from tests.support import (
    Driver,
    assert_logits,
    assert_no_page_lost,
    engine,
    golden,
    greedy,
    paged,
    tiny,
    with_letters,
)

HYBRID, SINKS, LATENT = KINDS = "qwen3.5", "gpt-oss", "deepseek-v3"
METHODS = {
    "snapkv": jp.TopTokens(20, SnapKV(8, 1), head_share=0.5),
    "h2o": jp.TopTokens(0.3, H2O(4), layer_share=0.5, head_share=0),
    "rerotate": jp.TopTokens(20, KeyDiff(), rerotate=True),
}


def served(name, **options):
    return engine(tiny(name), **{"num_pages": 24} | options), golden(name)["tokens"].tolist()


def cases(names, others, in_ci):
    """Each pair. Those ``in_ci`` are slow, and the rest long."""
    return [(slow if (x, y) in in_ci else long)(x, y) for x in names for y in others]


@pytest.mark.parametrize("name", [HYBRID, *map(slow, KINDS[1:]), long("lfm2"), long("qwen3.5-moe")])
def test_a_batch_gives_the_greedy_tokens_of_transformers(name):
    (llm, tokens), length = served(name), int(golden(name)["greedy_prompt_len"])
    results = llm.generate([tokens[:9], tokens[:length], tokens[1:50]], greedy(24))
    assert results[1].outputs[0].token_ids == golden(name)["greedy"].tolist()
    assert_no_page_lost(llm)


@pytest.mark.parametrize(
    ("name", "method"), cases(KINDS, METHODS, [(SINKS, "h2o"), (LATENT, "snapkv")])
)
def test_compression_follows_the_oracle_through_a_save(name, method, tmp_path):
    llm, tokens = served(name)
    with llm.context(tokens[:80]) as context:
        before = context.nbytes
        context.compress(METHODS[method])
        assert context.nbytes < before
        context.save(tmp_path)
    want = oracle.logits(tokens[:100], [(80, METHODS[method])], tiny(name))[80:]
    assert np.abs(want - golden(name)["logits"][80:100]).max() > 0.1
    assert_logits(llm.restore(tmp_path).extend(tokens[80:100], all_logits=True), want)


@pytest.mark.slow
def test_scores_count_the_sinks():
    llm, tokens = served(SINKS)
    _, layers = oracle.run(tokens[:40], model=tiny(SINKS))
    with llm.context(tokens[:40]) as context:
        newest = context.scores(lambda x: x.attention(1).reshape(2, 2, -1).mean(axis=1))
        totals = context.scores(lambda x: x.total_attention)
    np.testing.assert_allclose(newest[1], layers[1].weights(1).mean(axis=(1, 2))[:, :40], atol=1e-5)
    np.testing.assert_allclose(totals[3], layers[3].totals[:, :40], atol=1e-4)
    assert totals[3].sum(axis=1).max() < 39  # With no sinks, each query would give 1.


@pytest.mark.long
def test_a_page_policy_counts_the_sinks():
    class Total(jp.Retention):
        interval = 40

        def init(self):
            return jnp.float32(0)

        def update(self, state, pages):
            return pages.resident, pages.attention.sum()

    run, tokens = paged(tiny(SINKS), retention={"global": Total()}), golden(SINKS)["tokens"][:40]
    run.feed(0, tokens)
    _, layers = oracle.run(tokens, model=tiny(SINKS))
    want = np.mean([layers[i].weights(1).sum(axis=3) for i in (1, 3)])
    assert want < 0.99 and run.kv.global_group.rows.state[0] == pytest.approx(want, abs=1e-5)


@pytest.mark.parametrize("name", [long(HYBRID), slow(SINKS), long(LATENT)])
def test_quest_follows_the_oracle(name):
    quest = jp.Quest(2, dense_layers=0)
    llm, tokens = served(name, sparse=quest)
    output = llm.generate(tokens[:80], greedy(8))[0].outputs[0]
    oracle.assert_follows(tokens[:80], output, model=tiny(name), quest=(quest, 80))


@pytest.mark.long
@pytest.mark.parametrize("name", KINDS)
def test_scores_with_probes_and_projections_serve_the_attention_layers(name, tmp_path):
    llm, tokens = engine(with_letters(tmp_path, model=name), num_pages=24), golden(name)["tokens"]
    attending = llm.model.kv_spec.owners("global")
    with llm.context(tokens[:40]) as context:
        for score in (KVzip(plus=True), CriticalKV(TOVA())):
            assert (
                np.flatnonzero(~np.isnan(context.scores(score)).all(axis=(1, 2))).tolist()
                == attending
            )
        assert_logits(context.extend(tokens[40:42]), golden(name)["logits"][41])
    assert_no_page_lost(llm)


@pytest.mark.long
def test_a_transform_acts_on_a_hybrids_attention():
    llm, tokens = served(HYBRID)
    with llm.context(tokens[:21]) as context:
        context.transform(halve)
        assert_logits(
            context.extend(tokens[21:30]),
            oracle.logits(tokens[:30], [(21, halve)], tiny(HYBRID))[-1],
        )


@pytest.mark.parametrize(("name", "kv_dtype"), cases(KINDS, ["int8", "int4"], [(LATENT, "int8")]))
def test_few_bit_pools_round_as_the_dense_cache_does(name, kv_dtype):
    model, tokens, exact = tiny(name), golden(name)["tokens"][:60], golden(name)["logits"][:60]
    dense = jp.DenseKV.create(model.kv_spec, max_seqs=1, max_len=64, kv_dtype=kv_dtype)
    want = Driver(model, dense).feed(0, tokens)
    got = paged(model, num_pages=24, kv_dtype=kv_dtype, dtype="float32").feed(0, tokens, chunk=33)
    # A number on the edge between two codes may round either way.
    assert np.median(np.abs(got - want)) < 0.1 * np.median(np.abs(want - exact))


@pytest.mark.parametrize(("kv_dtype", "token_bytes"), [("float32", 48 * 4), ("int8", 48 + 4)])
def test_latent_pages_hold_only_the_latent_and_its_rotated_part(kv_dtype, token_bytes):
    kv = jp.PagedKV.create(
        tiny(LATENT).kv_spec, num_pages=5, max_seqs=1, max_len=64, kv_dtype=kv_dtype
    )
    assert sum(x.nbytes for x in jax.tree.leaves(kv.pools)) == 3 * 5 * 16 * token_bytes


def test_what_latents_cannot_take_is_refused_by_name():
    with pytest.raises(ValueError, match=r"one vector for keys and values alike.*int8/int4"):
        served(LATENT, kv_dtype="int8/int4")
    with pytest.raises(ValueError, match="latent attention stores one vector for both"):
        served(LATENT, retention=jp.Transform(halve))
    with pytest.raises(ValueError, match="latent attention stores one vector for both"):
        paged(tiny(LATENT), num_pages=4).kv.transform(0, halve)
    with pytest.raises(ValueError, match=r"head dim|head_dim"):
        served(LATENT, backend="interpret", dtype="bfloat16")


@pytest.mark.parametrize("name", [slow(HYBRID), long(SINKS), slow(LATENT)])
def test_a_past_carries_all_that_a_sequence_needs(name, tmp_path):
    (llm, tokens), model, logits = served(name), tiny(name), golden(name)["logits"]
    exported, computed = llm.context(tokens[:70]).past(), jp.forward(model, tokens[:70]).past
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), exported.states, computed.states
    )
    assert_logits(np.asarray(jp.forward(model, tokens[70:], exported).logits), logits[70:])
    context = llm.context(tokens[70:75], past=computed)
    context.extend(tokens[75:80])
    context.save(tmp_path)
    llm.sleep()
    for each in (context, llm.restore(tmp_path)):
        each.rewind(3)
        assert_logits(each.extend(tokens[73:90], all_logits=True), logits[73:90])


@pytest.mark.slow
def test_a_gradient_reaches_the_state_of_a_past():
    model, tokens = tiny(HYBRID), golden(HYBRID)["tokens"]
    past = jp.forward(model, tokens[:70]).past
    direction = jax.tree.map(lambda x: np.random.default_rng(0).normal(size=x.shape), past.states)

    def loss(step):
        states = jax.tree.map(lambda x, d: x + step * d.astype("float32"), past.states, direction)
        return jp.logprobs(
            model, tokens[None, 70:140], [70], past=past.replace(states=states)
        ).sum()

    np.testing.assert_allclose(jax.grad(loss)(0.0), (loss(1e-3) - loss(-1e-3)) / 2e-3, rtol=0.03)


def test_a_past_with_bad_states_is_refused():
    (llm, tokens) = served(HYBRID)
    past = llm.context(tokens[:9]).past()
    zero = past.states[0]
    for states, message in (
        ({}, r"past.states has layers \[\], but the model's recurrent ones are \[0, 1, 3\]"),
        (past.states | {0: {"conv": zero["conv"]}}, r"past.states\[0\] has the shapes"),
        (past.states | {0: zero | {"conv": zero["conv"] * np.nan}}, r"\['conv'\] has NaN"),
    ):
        with pytest.raises(ValueError, match=message):
            llm.context([5], past=past.replace(states=states))
    with pytest.raises(ValueError, match=r"cannot join the states of recurrent layers \[0, 1, 3\]"):
        jp.Past.concat([past, past])
