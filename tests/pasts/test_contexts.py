"""A context that starts from a past. ``forward``, which has no pages, says what it should give."""

import jax
import numpy as np
import pytest

import jaxpaged as jp
from tests.kernels.backends import GENERAL, KERNELS, long, slow
from tests.pasts.helpers import LENGTH, fitted, on_host, whole, with_slots
from tests.support import (
    DATA,
    LETTERS,
    assert_logits,
    assert_no_page_lost,
    assert_same_tree,
    engine,
    fresh,
    greedy,
    ids,
    runner_of,
    tiny,
    with_letters,
)

S = jp.scores
MODEL, LLAMA, PROMPT = tiny(), tiny("llama"), ids(1, 20)
ROOMY = {"sliding": 24, "global": 48}


@pytest.fixture
def llm():
    yield (llm := engine())
    assert_no_page_lost(llm)


def expected(past, tokens=PROMPT, model=MODEL):
    return np.asarray(jp.forward(model, tokens, past).logits)


def served(llm, past, tokens=PROMPT):
    with llm.context(tokens[:1], past=past) as context:
        runner_of(llm).cache.kv.check()
        return np.vstack([context.logits, context.extend(tokens[1:], all_logits=True)])


def assert_continues_alike(llm, context, atol=1e-3):
    past = context.past()
    with context.fork() as want, llm.context(PROMPT[:1], past=past) as got:
        assert_logits(got.logits, want.extend(PROMPT[:1]), atol)
        assert got.pages["global"] == want.pages["global"] and got.nbytes <= want.nbytes
        np.testing.assert_array_equal(got.kept, want.kept)
        more = ids(2, 70)
        assert_logits(got.extend(more, all_logits=True), want.extend(more, all_logits=True), atol)
        params = jp.SamplingParams(max_tokens=4, seed=3, ignore_eos=True)
        assert got.generate(params).token_ids == want.generate(params).token_ids
    return past


def test_a_context_from_a_past_continues_as_its_source_does(llm):
    with llm.context(ids(0, LENGTH)) as context:
        past = assert_continues_alike(llm, context)
        assert past.length == LENGTH and not runner_of(llm).cache.has_biases
        for layer, keys in past.keys.items():
            assert_same_tree(
                (keys, past.values[layer], past.positions[layer]), tuple(context.read(layer))
            )
            assert not past.bias[layer].any()
    assert_logits(served(llm, past), fresh(ids(0, LENGTH) + PROMPT)[LENGTH:])


@pytest.mark.parametrize(
    ("name", "options", "method"),
    [
        slow("gemma4-dense", {}, jp.TopTokens(20, S.KeyNorm(), head_share=0, layer_share=0)),
        slow("gemma4-dense", {}, jp.TopTokens(20, S.KeyNorm(), rerotate=True)),
        long("gemma4-edge", {}, jp.TopTokens(20, S.KeyNorm())),
        long("llama", {}, jp.TopTokens(20, S.KeyNorm(), head_share=0, layer_share=0)),
        long("mistral3", {}, jp.TopTokens(20, S.KeyNorm(), rerotate=True)),
        long("gemma4-dense", {"retention": jp.KeepAll()}, None),
        long("gemma4-dense", {"retention": jp.SinkWindow(4, 20, 32)}, None),
        long("llama", {"retention": jp.TopPages(2, "attention", 32)}, None),
        long("gemma4-dense", {"retention": jp.TopTokens(20, S.KeyNorm(), 32, rerotate=True)}, None),
        long(
            "gemma4-dense",
            {"kv_dtype": "int4", "deterministic": True},
            jp.TopTokens(20, S.KeyNorm()),
        ),
        long("gemma4-dense", {"page_size": 5}, jp.Threshold(np.inf, S.KeyNorm())),
    ],
)
def test_it_does_under_any_method_or_format(name, options, method):
    llm = engine(tiny(name), num_pages=64, **options)
    with llm.context(ids(0, LENGTH)) as context:
        if method:
            context.compress(method)
        past = assert_continues_alike(llm, context)
        if not options.keys() & {"kv_dtype", "retention"}:
            assert_logits(served(llm, past), expected(past, model=tiny(name)))
            twice = jp.Past.concat([past, whole(tiny(name)), past])
            assert_logits(served(llm, twice), expected(twice, model=tiny(name)))
    assert_no_page_lost(llm)


@pytest.mark.long
def test_fp8_pages_lose_only_their_last_subnormal_bit_and_a_restored_past_none(tmp_path):
    """A largest code of 256 comes back as 128, under twice the scale."""
    llm = engine(kv_dtype="float8_e4m3fn", deterministic=True)
    past = llm.context(ids(0, LENGTH)).past()
    again = llm.context(PROMPT[:1], past=past).past()
    for layer in MODEL.kv_spec.owners("global"):
        for got, want in ((again.keys, past.keys), (again.values, past.values)):
            largest = abs(want[layer]).max(axis=2, keepdims=True)
            assert (abs(got[layer][:LENGTH] - want[layer]) <= largest * 2**-17).all()
    context = llm.context(PROMPT, past=fitted(MODEL))
    context.save(tmp_path / "saved")
    restored, want = llm.restore(tmp_path / "saved"), context.past()
    llm.sleep()
    assert_same_tree(restored.past(), want)


@pytest.mark.parametrize("backend", [*map(slow, GENERAL[-1:]), long("xla"), long(KERNELS)])
def test_a_key_with_a_bias_of_log_2_equals_that_key_twice(backend):
    """Every key stands twice, so the past has more of them than it has positions."""
    dtype = "float32" if backend in GENERAL else "bfloat16"
    llm, past = engine(LLAMA, num_pages=24, backend=backend, dtype=dtype), whole(LLAMA)
    twice = with_slots(past, lambda _, x: np.concatenate([x, x]))
    biased = past.replace(bias=jax.tree.map(lambda x: x + np.log(2), past.bias))
    got, want, plain = (served(llm, x) for x in (biased, twice, past))
    effect = abs(want - plain).max()
    assert effect > 0.3 and abs(got - want).max() < (1e-3 if backend in GENERAL else effect / 4)
    if backend in GENERAL:
        assert_logits(want, expected(twice, model=LLAMA))
    assert_no_page_lost(llm)


@pytest.mark.slow
def test_it_holds_pages_only_for_filled_slots_in_any_order(llm):
    past = fitted(MODEL)
    order = np.random.default_rng(0).permutation(LENGTH)
    far = with_slots(past, lambda _, x: x[order])
    assert_logits(served(llm, far), expected(past))
    with llm.context(PROMPT[:1], past=past) as context:
        filled = [(past.bias[i] > -np.inf).sum(axis=0) for i in MODEL.kv_spec.owners("global")]
        assert context.pages["global"] <= np.mean(filled) / 16 + 2 < LENGTH / 16
        again = context.past()
        for layer in MODEL.kv_spec.owners("global"):
            held = context.kept[layer, : past.bias[layer].shape[1], :LENGTH]
            np.testing.assert_array_equal(held, np.isfinite(past.bias[layer].T))
        assert not context.kept[0, 0, :LENGTH][past.bias[0][:, 0] == -np.inf].any()
    assert_logits(expected(again, PROMPT[1:]), expected(past)[1:])


@pytest.mark.slow
def test_no_bias_or_page_of_it_reaches_a_later_prompt(llm):
    want = fresh(ids(0, LENGTH) + PROMPT)
    with llm.context(PROMPT, past=fitted(MODEL)) as context:
        llm.generate(context, greedy(3))
        for prompt in (PROMPT, ids(0, LENGTH) + PROMPT):
            assert llm.generate(prompt, greedy(1))[0].num_cached_tokens == 0
        llm.clear_cache()
    assert llm.stats().free_pages == llm.stats().total_pages
    with llm.context(ids(0, 1)) as plain:
        assert_logits(plain.extend(ids(0, LENGTH)[1:] + PROMPT, all_logits=True), want[1:])
        assert_logits(served(llm, fitted(MODEL)), expected(fitted(MODEL)))


@pytest.mark.slow
def test_it_forks_rewinds_sleeps_and_scores_by_its_own_tokens(llm):
    past = fitted(MODEL)
    want, context = expected(past), llm.context(PROMPT[:9], past=past)
    past.keys[0][:] = 0  # The context has a copy.
    assert (context.token_ids, len(context), llm.check(context)) == (PROMPT[:9], 9, PROMPT[:9])
    assert repr(context) == f"Context(9 tokens after a past of {LENGTH})"
    assert "svg" in context._repr_html_() and "•" in context.kept()._repr_html_()
    fork = context.fork()
    assert_logits(fork.extend(PROMPT[9:]), want[-1])
    llm.sleep()
    assert_logits(context.logits, want[8])
    logprobs = np.asarray(jax.nn.log_softmax(want))[np.arange(19), PROMPT[1:]]
    np.testing.assert_allclose(llm.score(fork)[0], logprobs, atol=1e-3)
    assert llm.perplexity(fork) == pytest.approx(np.exp(-logprobs.mean()), rel=1e-3)
    assert llm.loglikelihood(context, PROMPT[9:])[0].total == pytest.approx(
        logprobs[8:].sum(), abs=1e-2
    )
    [result] = llm.generate(fork, greedy(1, prompt_logprobs=0, repetition_penalty=1.0001))
    assert result.prompt_token_ids == PROMPT and len(result.prompt_logprobs) == 20
    assert result.outputs[0].token_ids == [want[-1].argmax()]
    assert llm.generate(fork, greedy(1))[0].num_cached_tokens == 20

    with pytest.raises(ValueError, match="length to rewind to"):
        fork.rewind(-1)
    fork.rewind(0)
    llm.sleep()
    assert len(fork) == 0 and fork.past().length == LENGTH
    for use in (lambda: fork.logits, fork.generate, lambda: fork.transform(lambda _, *x: x)):
        with pytest.raises(ValueError, match="extend it"):
            use()
    assert_logits(fork.extend(PROMPT, all_logits=True), want)
    context.close(), fork.close()


@pytest.mark.slow
def test_replies_are_the_same_when_they_are_preempted():
    outputs = []
    for pages in (ROOMY, {"sliding": 12, "global": 14}):
        llm, params = (
            engine(num_pages=pages),
            jp.SamplingParams(n=4, seed=0, max_tokens=60, ignore_eos=True),
        )
        with llm.context(PROMPT, past=fitted(MODEL)) as context:
            outputs.append([x.token_ids for x in llm.generate(context, params)[0].outputs])
        assert_no_page_lost(llm)
    assert outputs[0] == outputs[1] and llm.stats().preemptions


@pytest.mark.slow
def test_a_bias_stays_with_its_key_through_edits_and_their_replay(llm):
    past, owner = fitted(MODEL), MODEL.kv_spec.owners("global")[0]
    mask = np.arange(LENGTH + 9) % 3 > 0
    want = on_host(jp.forward(MODEL, PROMPT[:9], past).past)
    for values in want.values.values():
        values /= np.linalg.norm(values, axis=2, keepdims=True)
    for layer in MODEL.kv_spec.owners("global"):
        want.bias[layer][~mask] = -np.inf
    with llm.context(PROMPT[:9], past=past) as context:
        context.keep(mask & context.kept)
        context.transform(lambda _, k, v: (k, v / (v**2).sum(axis=2, keepdims=True) ** 0.5))
        for _ in range(2):
            with context.fork() as fork:
                assert_logits(fork.extend(PROMPT[9:], all_logits=True), expected(want, PROMPT[9:]))
            llm.sleep()
        context.rewind(4)
        assert (
            context.kept[owner, 0, :LENGTH].tolist() == (past.bias[owner][:, 0] > -np.inf).tolist()
        )
        assert_logits(context.logits, expected(past)[3])


@pytest.mark.parametrize(
    "score",
    [
        slow(
            lambda x: (
                x.attention(32).sum(axis=1).reshape(len(x.keys), -1, x.keys.shape[1]).mean(axis=1)
            )
        ),
        long(lambda x: x.total_attention),
    ],
    ids=["last queries", "totals"],
)
def test_scores_see_the_bias_and_only_the_queries_that_follow_the_past(llm, score):
    past = fitted(MODEL)
    weights = jp.forward(MODEL, PROMPT, past, "attention").captured["attention"]
    with llm.context(PROMPT, past=past) as context:
        scores = context.scores(score)
    for layer in MODEL.kv_spec.owners("global"):
        heads = MODEL.kv_spec.layers[layer].kv_heads
        want = weights[layer].sum(axis=1).reshape(heads, -1, LENGTH + 20).mean(axis=1)
        np.testing.assert_allclose(np.nan_to_num(scores[layer, :heads]), want, atol=1e-3)


@pytest.mark.long
@pytest.mark.parametrize(
    "score", [S.SnapKV(8), S.TOVA(), S.H2O(2), S.ExpectedAttention(), S.KVzip(16)], ids=repr
)
def test_each_method_compresses_it_and_text_follows_it_with_no_bos(score, tmp_path):
    llm = engine(with_letters(tmp_path), num_pages=ROOMY)
    past = whole(MODEL)
    with llm.context("".join(LETTERS[10:40]), past=past) as context:
        assert context.token_ids == list(range(12, 42))
        context.compress(jp.TopTokens(80, score))
        assert context.kept[MODEL.kv_spec.owners("global")[0], 0].sum() == 80
        want = expected(context.past())
        llm.sleep()
        assert_logits(context.extend(PROMPT, all_logits=True), want)


@pytest.mark.long
def test_probes_that_would_keep_nothing_but_the_past_are_refused(tmp_path):
    context = engine(with_letters(tmp_path), num_pages=ROOMY).context(PROMPT, past=whole(MODEL))
    for budget in (30, 0.3):
        with pytest.raises(ValueError, match="70 tokens would stay unscored"):
            context.compress(jp.TopTokens(budget, S.KVzip(16)))
    context.compress(jp.TopTokens(30, context.scores(S.KVzip(16), probe=ids(0, LENGTH))))
    assert context.kept[MODEL.kv_spec.owners("global")[0], 0].sum() == 30


@pytest.mark.long
def test_a_surplus_of_keys_is_compressed_and_then_takes_no_room():
    thrice = with_slots(whole(LLAMA), lambda _, x: np.concatenate([x] * 3))
    llm = engine(LLAMA, num_pages=16, max_len=400)
    with llm.context(PROMPT[:2], past=thrice) as context:
        context.compress(jp.TopTokens(10, S.KeyNorm()))
        assert len(context.generate(greedy(200)).token_ids) == 200
    llm = engine(LLAMA, num_pages=24, retention=jp.TopTokens(100, S.KeyNorm()))
    assert len(llm.context(PROMPT, past=thrice).read(0).keys) == 100


@pytest.mark.long
def test_a_choice_between_keys_at_one_position_is_never_replayed_as_a_mask(tmp_path):
    llm, past = engine(LLAMA, num_pages=24), whole(LLAMA)
    paired = past.replace(positions={i: x // 2 * 2 for i, x in past.positions.items()})
    context = llm.context(PROMPT, past=paired)
    context.compress(jp.TopTokens(31, context.scores(S.KeyNorm())))
    context.save(tmp_path / "saved")
    restored = llm.restore(tmp_path / "saved")
    assert_logits(restored.extend(PROMPT), context.extend(PROMPT))
    llm.sleep()
    with pytest.raises(jp.CheckpointError, match="restore it again"):
        restored.extend(PROMPT)


@pytest.mark.long
def test_quest_reads_a_biased_past_and_refuses_one_with_gaps():
    llm = engine(LLAMA, num_pages=24, sparse=jp.Quest(1024, dense_layers=0))
    past = whole(LLAMA)
    past = past.replace(bias=jax.tree.map(lambda x: np.nan_to_num(x, neginf=2), fitted(LLAMA).bias))
    assert_logits(served(llm, past), expected(past, model=LLAMA))
    with pytest.raises(ValueError, match="Quest works on whole pages"):
        llm.context(PROMPT, past=fitted(LLAMA))
    few = engine(LLAMA, num_pages=24, sparse=jp.Quest(32, dense_layers=0))
    with few.context(ids(0, LENGTH)) as source:
        past, want = source.past(), few.context(ids(0, LENGTH) + PROMPT[:1])
    got = few.context(PROMPT[:1], past=past)
    assert_logits(got.extend(PROMPT[1:]), want.extend(PROMPT[1:]))


@pytest.mark.parametrize(
    ("saver", "restorer"),
    [
        slow({}, {}),
        long({"retention": jp.KeepAll()}, {}),
        long({}, {"retention": jp.KeepAll()}),
        long(*[{"kv_dtype": "int4", "deterministic": True}] * 2),
        long(*[{"kv_dtype": "float8_e4m3fn", "deterministic": True}] * 2),
    ],
)
def test_a_save_holds_its_pages_and_its_past(saver, restorer, tmp_path):
    source = engine(**saver)
    windows = source.context(ids(0, LENGTH)).past()
    surplus = with_slots(
        windows, lambda i, x: x if MODEL.kv_spec.layers[i].window else np.concatenate([x, x])
    )
    llm = engine(**restorer)
    for past in (fitted(MODEL), windows, surplus):
        want = served(source, past)
        with source.context(PROMPT[:9], past=past) as context:
            context.save(tmp_path / "saved")
        before = llm.stats().prefill_tokens
        with llm.restore(tmp_path / "saved") as context:
            assert context.token_ids == PROMPT[:9]
            assert llm.stats().prefill_tokens == before or "retention" in restorer
            assert_logits(context.extend(PROMPT[9:], all_logits=True), want[9:])
            llm.sleep()
            assert_logits(context.logits, want[-1])
            context.rewind(0)
            context.save(tmp_path / "bare")
        with llm.restore(tmp_path / "bare") as context:
            assert_logits(context.extend(PROMPT), want[-1])
    assert_no_page_lost(llm)


@pytest.mark.slow
def test_a_stored_example_opens_with_its_pages_and_its_past():
    llm, want = engine(LLAMA, num_pages=24), expected(fitted(LLAMA), model=LLAMA)
    context = llm.restore(DATA / "context-v3-past")
    assert llm.stats().prefill_tokens == 0
    assert_logits(context.extend(PROMPT[9:]), want[-1])
    llm.sleep()
    assert_logits(context.logits, want[-1])
