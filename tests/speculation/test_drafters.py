"""``NGram``, ``Draft`` and a user's function: what they guess, and what is refused."""

import dataclasses
import json

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jaxpaged as jp
from jaxpaged.device.memory import format_bytes
from jaxpaged.method_text import parse_drafter
from tests.kernels.backends import long, slow
from tests.speculation.scenarios import (
    GREEDY,
    PROMPTS,
    SEEDED,
    assert_same_replies,
    never_discouraged,
)
from tests.support import (
    DATA,
    LETTERS,
    assert_follows_oracle,
    assert_no_page_lost,
    engine,
    greedy,
    ids,
    noisy,
    runner_of,
    tiny,
    with_letters,
)
from tests.text.test_text import definition


@pytest.mark.parametrize(
    ("token_ids", "guesses"),
    [
        ([1, 2, 3, 4, 5, 6, 9, 1, 2], [3, 4, 5]),
        ([1, 2, 3, 0, 1, 2, 4, 0, 7, 1, 2], [4, 0, 7]),  # The latest,
        ([5, 1, 2, 3, 1, 2, 4, 5, 1, 2], [3, 1, 2]),  # unless another matches further back.
        ([8, 1, 2, 1, 2], [1, 2, 1]),
        ([7, 7, 7], [7, 7, 7]),
        ([1, 2, 3, 9, 2], []),  # One token is no match.
        ([4], []),
        ([], []),
    ],
)
def test_an_ngram_copies_what_followed(token_ids, guesses):
    assert jp.NGram()(token_ids, 3) == jp.NGram(3)(token_ids, 8) == guesses


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.integers(0, 2), max_size=30))
def test_an_ngram_finds_what_a_plain_search_does(tokens):
    matches = [
        (size, end)
        for end in range(len(tokens))
        for size in range(2, end + 1)
        if tokens[end - size : end] == tokens[-size:]
    ]
    assert jp.NGram()(tokens, 1) == ([tokens[max(matches)[1]]] if matches else [])


def test_an_ngram_guesses_a_reply_that_repeats():
    llm, params = engine(speculate=jp.NGram()), greedy(60, logit_bias={5: 99})
    [result] = llm.generate(PROMPTS[1], params)
    assert result.outputs[0].token_ids == [5] * 60
    assert_follows_oracle(PROMPTS[1], result.outputs[0])
    assert llm.stats().accepted_tokens == llm.stats().drafted_tokens > 40


def draft_engine(llm):
    return llm._engine._drafter._engine


@pytest.mark.parametrize("model", ["gemma4-dense", long("qwen3.5")])
def test_a_draft_draws_with_the_replys_own_noise_and_penalties(model):
    """So the model is never wrong as its own draft, at a temperature where chance would be."""
    options = {"num_pages": 24}
    llm = engine(tiny(model), speculate=jp.Draft(tiny(model)), **options)
    params = dataclasses.replace(SEEDED, n=2, frequency_penalty=1, repetition_penalty=1.3)
    want = engine(tiny(model), **options).generate(PROMPTS[:2], params)
    assert_same_replies(llm.generate(PROMPTS[:2], params), want)
    assert llm.stats().accepted_tokens == llm.stats().drafted_tokens > 60
    assert_no_page_lost(llm)
    counts = draft_engine(llm).counters()
    assert counts["free_pages"] == draft_engine(llm).sizes.num_pages
    assert counts["prefill_tokens"] < 42 + 2 * 4 * 45  # No round starts from the beginning.


@pytest.mark.slow
def test_a_draft_of_another_family_sleeps_and_wakes_with_the_model():
    llm, want = engine(speculate=jp.Draft(DATA / "llama")), engine().generate(PROMPTS, SEEDED)
    assert llm.stats().weight_bytes > engine().stats().weight_bytes
    for _ in range(2):
        with never_discouraged():
            assert_same_replies(llm.generate(PROMPTS, SEEDED), want)
        llm.sleep()
        assert draft_engine(llm)._runner.cache._kv is None
    assert llm.stats().drafted_tokens > 200


@pytest.mark.slow
def test_a_draft_reads_a_long_prompt_a_chunk_at_a_time():
    llm, read = engine(speculate=jp.Draft(tiny())), [0]

    def note(_):
        read.append(draft_engine(llm).counters()["prefill_tokens"])

    result = llm.submit(prompt := ids(3, 200), GREEDY, on_update=note).result()
    assert_follows_oracle(prompt, result.outputs[0], greedy=True)
    assert np.diff(read).max() == 32 and 200 < read[-1] < 250
    assert llm.stats().accepted_tokens > 25


@pytest.mark.long
def test_a_draft_follows_only_the_replies_that_its_pools_hold_together():
    options = {"num_pages": 24, "retention": jp.SinkWindow(16, 32, interval=16), "max_len": 256}
    llm = engine(tiny("llama"), speculate=jp.Draft(tiny("llama")), **options)
    with never_discouraged():
        llm.generate([ids(seed, 200) for seed in range(3)], greedy(40))
    assert llm.stats().drafted_tokens > 0
    assert draft_engine(llm).counters()["prefill_tokens"] < 3 * 300


@pytest.mark.long
def test_a_draft_has_the_replys_noise_after_a_past():
    """At this temperature the noise alone decides."""
    llm = engine(tiny("llama"), speculate=jp.Draft(tiny("llama")), num_pages=24)
    context = llm.context(PROMPTS[1], past=llm.context(PROMPTS[2]).past())
    context.generate(jp.SamplingParams(temperature=1e6, seed=0, max_tokens=30, ignore_eos=True))
    assert llm.stats().accepted_tokens == llm.stats().drafted_tokens > 15


@pytest.mark.slow
def test_a_reply_goes_on_plainly_where_the_draft_knows_no_more_positions():
    llm = engine(speculate=jp.Draft(tiny(max_position_embeddings=50)))
    [result] = llm.generate(PROMPTS[0], GREEDY)
    assert_follows_oracle(PROMPTS[0], result.outputs[0], greedy=True)
    assert 0 < llm.stats().drafted_tokens <= 50 - len(PROMPTS[0])


@pytest.mark.parametrize(
    ("model", "options"),
    [
        slow("gemma4-dense", {}),
        long("qwen3.5", {}),
        long("llama", {"retention": jp.TopTokens(24, jp.scores.H2O(4), interval=16)}),
    ],
)
def test_nothing_compiles_after_warmup(model, options):
    jax.clear_caches()
    llm = engine(tiny(model), speculate=jp.Draft(noisy(model), 8), num_pages=24, **options)
    llm.warmup()
    compiles = llm.stats().compiles
    with never_discouraged():
        for prompts in (PROMPTS[:1], PROMPTS):
            llm.generate(prompts, dataclasses.replace(SEEDED, presence_penalty=1, logprobs=2))
    llm.generate(PROMPTS, GREEDY, keep=True)
    stats = llm.stats()
    assert 0 < stats.accepted_tokens < stats.drafted_tokens
    assert stats.compiles == compiles


def test_a_draft_with_another_vocabulary_is_refused(tmp_path):
    config = json.loads((DATA / "llama/config.json").read_text()) | {"vocab_size": 258}
    with pytest.raises(ValueError, match=r"vocabulary.*it has 258 tokens, and the model 256"):
        engine(speculate=jp.Draft(jp.init_model(config)))

    (ours := tmp_path / "model").mkdir(), (theirs := tmp_path / "draft").mkdir()
    swapped = definition([*LETTERS[:5], *LETTERS[:4:-1]], decoder={"type": "Fuse"})
    with pytest.raises(ValueError, match=f"its token 7 is '{LETTERS[-1]}', and the model's"):
        engine(with_letters(ours), speculate=jp.Draft(with_letters(theirs, swapped, "llama")))


@pytest.mark.slow
def test_a_draft_may_pad_the_same_tokenizer_to_another_size(tmp_path):
    config = json.loads((DATA / "llama/config.json").read_text()) | {"vocab_size": 258}
    model, padded = jp.load_model(with_letters(tmp_path)), jp.init_model(config)
    padded.text = model.text
    params = dataclasses.replace(SEEDED, max_tokens=200, top_k=0)
    for served, draft in ((model, padded), (padded, model)):
        llm = engine(served, speculate=jp.Draft(draft), num_pages=24)
        with never_discouraged():
            got = llm.generate(PROMPTS[1], params)
        assert_same_replies(got, engine(served, num_pages=24).generate(PROMPTS[1], params))
        assert llm.stats().drafted_tokens


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: jp.EngineConfig(speculate="ngram"), TypeError, r"takes jp.NGram\(\)"),
        (lambda: jp.EngineConfig(speculate=jp.NGram), TypeError, r"takes jp.NGram\(\)"),
        (lambda: jp.EngineConfig(speculate=tiny()), TypeError, r"jp.Draft\(model\)"),
        (lambda: jp.NGram(0), ValueError, "tokens must be at least 1"),
        (lambda: jp.Draft("a/b", tokens=2.5), TypeError, "tokens must be an integer"),
        (lambda: jp.Draft(4), TypeError, "Draft takes a model's name"),
    ],
)
def test_a_bad_setting_is_refused(make, error, words):
    with pytest.raises(error, match=words):
        make()


@pytest.mark.parametrize(
    ("answer", "error", "words"),
    [
        (lambda llm: 1 / 0, ZeroDivisionError, "division"),
        (lambda llm: [5, 256], ValueError, "speculate function .* id 256, which is outside"),
        (lambda llm: [-1], ValueError, "id -1, which is outside"),
        (lambda llm: [2**40], ValueError, "out of range"),
        (lambda llm: None, TypeError, "speculate function returned must be integers"),
        (lambda llm: [1.5], TypeError, "must be integers"),
        (lambda llm: 5, TypeError, "flat list"),
        (lambda llm: llm.stats(), RuntimeError, "inside its own step"),
    ],
)
def test_a_drafter_that_fails_fails_only_its_request(answer, error, words):
    def drafter(token_ids, most):
        is_cursed = token_ids[:5] == PROMPTS[1] and len(token_ids) > 12
        token_ids.clear()  # It is the function's own copy.
        return answer(llm) if is_cursed else np.full(most + 3, 9)

    llm = engine(speculate=drafter)
    with never_discouraged():
        good, bad = (llm.submit(prompt, GREEDY) for prompt in PROMPTS[:2])
        with pytest.raises(error, match=words):
            bad.result()
        assert_follows_oracle(PROMPTS[0], good.result().outputs[0], greedy=True)
    assert llm.stats().prefill_tokens == len(PROMPTS[0]) + len(PROMPTS[1])
    assert_no_page_lost(llm)


def test_a_draft_that_overflows_says_so_and_leaves_a_context_as_it_was():
    llm = engine(speculate=jp.Draft(jax.tree.map(lambda x: x * np.nan, tiny())))
    with llm.context(PROMPTS[0]) as context:
        with pytest.raises(RuntimeError, match=r"(?s)not finite.*error of the draft model"):
            context.generate(GREEDY)
        assert context.token_ids == PROMPTS[0]
    assert_no_page_lost(llm)
    assert not runner_of(llm).cache.is_lost


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("ngram", jp.NGram()),
        ("NGram(tokens=3)", jp.NGram(3)),
        ("ngram(3)", jp.NGram(3)),
        ('Draft("owner/small:Q8_0")', jp.Draft("owner/small:Q8_0")),
        ("jp.Draft('owner/small', 6)", jp.Draft("owner/small", 6)),
        ("owner/small:Q4_K_M", jp.Draft("owner/small:Q4_K_M")),
        ("./Draft (old)", jp.Draft("./Draft (old)")),
        ("json:dumps", json.dumps),
    ],
)
def test_the_commands_spell_each_drafter(text, value):
    assert parse_drafter(text) == value


@pytest.mark.parametrize("text", ["NGram(4", "Draft(owner/small)", ""])
def test_a_misspelled_drafter_gets_examples(text):
    with pytest.raises(ValueError, match="not a source of guesses, such as ngram"):
        parse_drafter(text)


def test_a_plan_counts_the_draft():
    options = {"num_pages": 24, "dtype": "float32", "speculate": jp.Draft(DATA / "llama")}
    rows = {
        x[:14].strip(): x[14:26].strip() for x in jp.plan(DATA / "qwen3", **options).split("\n")
    }
    draft = draft_engine(jp.LLM(DATA / "qwen3", **options))
    assert rows["draft weights"] == format_bytes(draft.model.nbytes)
    assert rows["draft pools"] == format_bytes(draft.sizes.memory.pool_bytes(draft.sizes.num_pages))
