"""What scores read beside keys and values: notes, tallies, projections, rotations and probes."""

import dataclasses

import jax
import numpy as np
import pytest
from flax import nnx

import jaxpaged as jp
from jaxpaged.methods import critical_kv, kvzip
from jaxpaged.methods.budgets import Share
from jaxpaged.scores import CriticalKV, ExpectedAttention, KeyDiff, KVzip, SnapKV
from tests.methods import oracle
from tests.methods.scenarios import assert_keeps, uneven_mask
from tests.support import (
    assert_logits,
    assert_no_page_lost,
    engine,
    greedy,
    ids,
    paged,
    tiny,
    with_letters,
)

TOKENS, MODEL = ids(1, 200), tiny("llama")
SIZES = {"num_pages": 40, "max_len": 256}


@dataclasses.dataclass
class Everything:
    """Reads each part of a chunk, and the output projection, through one number a token."""

    weight: np.ndarray = dataclasses.field(default_factory=lambda: np.ones(1, np.float32))

    def note(self, chunk):
        return chunk.keys[..., 0] + chunk.values[..., 1] + chunk.hidden[:, 2] * self.weight

    def tally(self, chunk):
        return {"sum": chunk.queries[0].sum(axis=0), "count": chunk.filled.sum()}

    def __call__(self, tokens):
        query = tokens.rotate(tokens.tallies["sum"] / tokens.tallies["count"], tokens.length)
        return (
            tokens.notes + tokens.keys @ query + tokens.values @ tokens.output_projection[1, :, 3]
        )

    def by_definition(self, layer):
        keys = layer.rotate(layer.keys, -layer.rotations)
        notes = keys[..., 0] + layer.values[..., 1] + layer.hidden[:, 2] * self.weight
        mean = layer.plain_queries[0, 0, : layer.length].mean(axis=0)
        query = layer.rotate(mean, layer.length - layer.offset)
        return notes + layer.keys @ query + layer.values @ layer.projection[1, :, 3]


def assert_scores(got, layers, score, length):
    for index, layer in layers.items():
        if layer.spec.window is None:
            want = np.where(layer.held, layer.scores(score), np.nan)[:, :length]
            np.testing.assert_allclose(got[index, : len(want)], want, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize(
    ("name", "score"),
    [
        ("llama", Everything()),
        pytest.param("gemma4-edge", ExpectedAttention(16), marks=pytest.mark.long),
    ],
)
def test_a_score_sees_what_passed_also_after_keys_have_been_packed_and_moved(name, score):
    model = tiny(name)
    llm, mask = engine(model, **SIZES), uneven_mask(model.kv_spec, 150)
    edits = [(150, mask), (160, jp.TopTokens(90, KeyDiff(), rerotate=True))]
    with llm.context(TOKENS[:150], observe=score) as context:
        assert_scores(context.scores(score), oracle.run(TOKENS[:150], [], model)[1], score, 150)
        assert llm.stats().prefill_tokens == 150
        context.keep(mask)
        context.extend(TOKENS[150:160])
        context.compress(edits[1][1])
        context.extend(TOKENS[160:161])
        assert_scores(context.scores(score), oracle.run(TOKENS[:161], edits, model)[1], score, 161)
    assert_no_page_lost(llm)


def test_a_score_with_new_weights_records_again_and_compiles_nothing():
    llm, score = engine(MODEL, **SIZES), Everything()
    context, layers = llm.context(TOKENS[:150]), oracle.run(TOKENS[:150], [], MODEL)[1]
    context.scores(score)
    score.weight[:], compiles = -3, llm.stats().compiles
    assert_scores(context.scores(score), layers, score, 150)
    assert llm.stats().compiles == compiles


@pytest.mark.slow
def test_notes_follow_their_tokens_through_decode_a_save_and_the_pure_form(tmp_path):
    policy = jp.Threshold(0.5, Everything(), interval=16, recent=4)
    want, layers = oracle.run(TOKENS[:70], [], MODEL, policy)
    context = (llm := engine(MODEL, retention=policy, **SIZES)).context(TOKENS[:40])
    context.save(tmp_path)
    context = llm.restore(tmp_path)
    for token in TOKENS[40:50]:
        context.extend([token])
    assert_logits(context.extend(TOKENS[50:70]), want[-1])
    assert_keeps(context, layers)
    assert llm.stats().prefill_tokens == 70 and 0.1 < context.kept.mean() < 0.9

    driver = paged(MODEL, retention=policy)
    assert_logits(driver.feed(0, TOKENS[:70], chunk=16), want)
    with pytest.raises(ValueError, match="compress the model="):
        driver.kv.compress(0, policy)
    with pytest.raises(ValueError, match="which this cache has not kept"):
        driver.kv.compress(0, jp.Threshold(0.5, Everything(np.zeros(1, np.float32))), model=MODEL)


def test_a_probes_queries_and_attention_are_its_own_and_it_leaves_no_trace():
    llm, probe = engine(MODEL, **SIZES), ids(2, 40)
    layers = oracle.run(TOKENS[:90] + probe, [], MODEL)[1]
    with llm.context(TOKENS[:90]) as context:
        free, logits = llm.stats().free_pages, context.logits

        def last_64(tokens):
            return tokens.attention(64).reshape(2, -1, 64, tokens.keys.shape[1]).mean(1).sum(1)

        for score in (lambda tokens: tokens.total_attention, last_64):
            for index, got in enumerate(context.scores(score, probe=probe)):
                want = layers[index].weights(40).mean(axis=1).sum(axis=1)
                np.testing.assert_allclose(got, want[:, :90], atol=1e-4)
        assert llm.stats().free_pages == free and (context.logits == logits).all()


def kvzip_by_definition(tokens, probes, model, edits, plus):
    scores = {}
    for ask, start, end in probes:
        layers = oracle.run(tokens + ask, edits, model)[1]
        for index, layer in ((i, layers[i]) for i in model.kv_spec.owners("global")):
            at = np.arange(layer.held.shape[1])
            seen = (at < 4) | (at >= start) & (at < end) | (at >= len(tokens))
            weights = layer.weights(len(ask)) * seen
            weights /= weights.sum(axis=3, keepdims=True)
            if plus:
                hidden = np.linalg.norm(layer.hidden[len(tokens) : layer.length], axis=1)
                weights = weights / hidden[:, None] * layer.projected_norms(2)[:, :, None]
            own = scores.setdefault(index, np.zeros((len(weights), len(tokens))))
            own[:, start:end] = weights.max(axis=(1, 2))[:, start:end]
            own[:, :4], own[~layer.held[:, : len(tokens)]] = np.inf, np.nan
    return scores


@pytest.mark.slow
def test_kvzip_follows_its_definition_beside_sliding_layers_and_is_replayed(tmp_path):
    folder, model, score = with_letters(tmp_path), tiny(), KVzip(chunk=40, plus=True)
    llm, mask = engine(folder, **SIZES), uneven_mask(model.kv_spec, 70, seed=3)
    context, probes = llm.context(TOKENS[:70]), score.probes(TOKENS[:70], llm.tokenizer)
    context.keep(mask)
    scores = context.scores(score)
    for index, want in kvzip_by_definition(TOKENS[:70], probes, model, [(70, mask)], True).items():
        np.testing.assert_allclose(scores[index, : len(want)], want, rtol=2e-3, atol=1e-6)

    policy = jp.TopTokens(0.2, score, head_share=0, layer_share=0)
    context.compress(policy)
    context.save(tmp_path / "saved")
    want = oracle.logits(TOKENS[:75], [(70, np.array(context.kept))], model)[-1]
    restored = (wordless := engine(model, **SIZES)).restore(tmp_path / "saved")
    wordless.sleep()
    assert_logits(restored.extend(TOKENS[70:75]), want)

    retaining, plain = engine(folder, retention=policy, **SIZES), llm.context(TOKENS[:70])
    plain.compress(policy)
    for result in retaining.generate([TOKENS[:70]] * 2, greedy(4)):
        assert result.outputs[0].token_ids == llm.generate(plain, greedy(4))[0].outputs[0].token_ids
    with pytest.raises(ValueError, match="would pass max_len"):
        retaining.generate(ids(0, 230))
    assert_no_page_lost(retaining)


@pytest.mark.slow
def test_kvzip_takes_memory_in_proportion_to_the_tokens():
    def at(size):
        shapes = (2, 2, size, 64), (size,), (size,), (2, 2 * size, 64), *[(2, 2 * size)] * 2
        dtypes = "float32", "int32", "float32", "float32", "float32", "int32"
        lowered = kvzip._highest_weights.lower(*map(jax.ShapeDtypeStruct, shapes, dtypes), None)
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert at(4096) < min(4.5 * at(1024), 4096**2)


@pytest.mark.parametrize("share", [0, 0.3, 0.5, 0.9, 1])
def test_one_order_gives_criticalkvs_two_stages_at_every_budget(share):
    first, second = np.random.default_rng(0).normal(size=(2, 3, 77)).astype(np.float32)
    scores = np.asarray(critical_kv._in_two_stages(first, second, Share.of([share])))
    for budget in range(1, 78):
        sure = oracle.top(first, int(budget * share + 1e-9))
        assert (
            oracle.top(scores, budget) == oracle.top(np.where(sure, np.inf, second), budget)
        ).all()


@pytest.mark.slow
def test_a_model_of_ones_own_and_a_wrapped_projection_serve_criticalkv():
    class Own(nnx.Module):
        def __init__(self):
            self.inner = nnx.clone(MODEL)
            self.kv_spec = dataclasses.replace(MODEL.kv_spec, hidden_size=None)
            for layer in self.inner.layers:
                layer.self_attn.o_proj = nnx.Sequential(layer.self_attn.o_proj)

        def __call__(self, tokens, kv):
            return self.inner(tokens, kv)

        def logits(self, hidden):
            return self.inner.logits(hidden)

    base = ExpectedAttention(16)
    got = engine(Own(), **SIZES).context(TOKENS[:60]).scores(CriticalKV(base, first_share=0))
    for index, layer in oracle.run(TOKENS[:60], [], MODEL)[1].items():
        want = (layer.scores(base)[:, :60] + 1e-4) * layer.projected_norms(1).mean(axis=1)[:, :60]
        np.testing.assert_allclose(got[index], want, rtol=1e-3)


@pytest.mark.parametrize(
    ("score", "cached"),
    [
        (KeyDiff(), 144),
        (ExpectedAttention(16), 128),
        pytest.param(SnapKV(8, 1), 96, marks=pytest.mark.slow),
    ],
    ids=repr,
)
def test_a_second_question_reuses_the_document_which_gives_way_to_others(score, cached):
    policy = jp.TopTokens(0.2, score, head_share=0, layer_share=0)
    llm = engine(MODEL, retention=policy, num_pages=20)
    for seed, wanted in ((5, 0), (6, cached)):
        [result] = llm.generate(prompt := TOKENS[:150] + ids(seed, 14), greedy(4))
        oracle.assert_follows(prompt, result.outputs[0], [(164, policy)], MODEL)
        assert result.num_cached_tokens == wanted

    running, prompts = [], [ids(seed, 160) for seed in range(5)]
    note = lambda _: running.append(llm.stats().running)  # noqa: E731
    for future in [llm.submit(x, greedy(30), on_update=note) for x in prompts]:
        future.result()
    assert max(running) == 4  # Which is `max_seqs`, though the pool holds two of them whole.
    assert_no_page_lost(llm)


@pytest.mark.slow
def test_a_second_question_reuses_the_document_beside_sliding_layers():
    policy = jp.TopTokens(0.3, SnapKV(8, 1))
    llm = engine(retention=policy, **SIZES)
    for seed, wanted in ((5, 0), (6, 80)):
        [result] = llm.generate(prompt := TOKENS + ids(seed, 14), greedy(2))
        oracle.assert_follows(prompt, result.outputs[0], [(214, policy)])
        assert result.num_cached_tokens == wanted


def test_a_share_never_cuts_what_no_probe_covers():
    class LaterPart:
        def probes(self, token_ids, tokenizer):
            return [jp.Probe([5, 6], 25, len(token_ids))]

        def __call__(self, tokens):
            return tokens.total_attention

    context = engine(MODEL, **SIZES).context(TOKENS[:90])
    context.compress(jp.TopTokens(0.1, LaterPart()))
    assert (context.kept == (np.arange(90) < 25)).all()


def test_a_prefix_that_was_cached_at_an_interval_is_still_compressed_there():
    policy = jp.TopTokens(20, KeyDiff(), 48)
    llm = engine(MODEL, retention=policy, num_pages=20)
    for wanted in (0, 47):
        [result] = llm.generate(TOKENS[:60], greedy(3))
        oracle.assert_follows(TOKENS[:60], result.outputs[0], [], MODEL, policy)
        assert 32 * bool(wanted) <= result.num_cached_tokens <= wanted
