"""``loglikelihood`` and ``perplexity``, against transformers' logits and the dense oracles."""

import json

import jax
import numpy as np
import pytest

import jaxpaged as jp
from jaxpaged.engine.runner.runner import Runner
from jaxpaged.scores import KeyDiff
from tests.methods import oracle
from tests.support import (
    LETTERS,
    assert_no_page_lost,
    engine,
    fresh,
    golden,
    ids,
    tiny,
    with_letters,
)

TOKENS = golden("llama")["tokens"].tolist()
SMALL = jp.TopTokens(24, KeyDiff())


def llama(**options):
    return engine(tiny("llama"), **{"num_pages": 24} | options)


def logprobs_of(logits, tokens):
    """Of each token but the first."""
    logprobs = np.asarray(jax.nn.log_softmax(logits))
    return logprobs[np.arange(len(tokens) - 1), tokens[1:]]


def assert_scores(result, prompt, continuation, logits):
    tokens = prompt + continuation
    want = logprobs_of(logits, tokens)[len(prompt) - 1 :]
    np.testing.assert_allclose(result.logprobs, want, rtol=0, atol=1e-3)
    assert result.total == pytest.approx(sum(result.logprobs))
    greedy = logits[len(prompt) - 1 : len(tokens) - 1].argmax(axis=1).tolist()
    assert result.is_greedy == (greedy == continuation)


@pytest.mark.parametrize("name", ["llama", "gemma4-dense"])
def test_pairs_in_any_order_match_transformers(name):
    llm, tokens = engine(tiny(name), num_pages=24), golden(name)["tokens"].tolist()
    spans = [(60, 70), (1, 3), (60, 61), (33, 100), (60, 99), (1, 2), (60, 70)]
    pairs = [(tokens[:a], tokens[a:b]) for a, b in spans]
    for pair, result in zip(pairs, llm.loglikelihood(*zip(*pairs, strict=True)), strict=True):
        assert_scores(result, *pair, golden(name)["logits"])
    prompt, greedy = tokens[: int(golden(name)["greedy_prompt_len"])], golden(name)["greedy"]
    wrong = [*greedy[:4], greedy[4] ^ 1]
    assert [x.is_greedy for x in llm.loglikelihood(prompt, [greedy[:5], wrong])] == [True, False]
    assert_no_page_lost(llm)


def test_a_shared_prompt_is_computed_once_and_only_scored_positions_reach_the_head(monkeypatch):
    llm, logits_at, places = llama(prefix_cache=False), Runner.logits_at, []

    def counting(self, outputs, wanted):
        places.extend(wanted)
        return logits_at(self, outputs, wanted)

    monkeypatch.setattr(Runner, "logits_at", counting)
    llm.loglikelihood(TOKENS[:80], [ids(seed, 3) for seed in range(4)])
    assert (llm.stats().prefill_tokens, len(places)) == (79 + 4 * 3, 4 * 3)


def test_it_needs_no_context_and_no_place_for_the_last_token():
    for llm in (llama(max_contexts=0, max_len=96), llama(num_pages=6)):
        pair = TOKENS[:90], TOKENS[90:97]
        for result in llm.loglikelihood(pair[0], [pair[1]] * 2):
            assert_scores(result, *pair, golden("llama")["logits"])


def test_a_context_is_scored_with_its_edits_and_left_as_it_was():
    llm, prompt, following = llama(), TOKENS[:70], TOKENS[70:80]
    with llm.context(prompt) as context:
        [plain] = llm.loglikelihood(context, [following[:1]])
        assert_scores(plain, prompt, following[:1], golden("llama")["logits"])
        context.compress(SMALL)
        logits = oracle.logits(prompt + following, [(70, SMALL)], tiny("llama"))
        assert_scores(llm.loglikelihood([context], [following])[0], prompt, following, logits)
        with pytest.raises(ValueError, match="would be the baseline's"):
            llm.loglikelihood(context, [following[:1]])
        with pytest.raises(ValueError, match="would be the baseline's"):
            llm.perplexity(context)
        context.extend(following)
        want = np.exp(-logprobs_of(logits, prompt + following).mean())
        assert llm.perplexity(context) == pytest.approx(want, rel=1e-3)
        context.compress(SMALL)  # An earlier edit, which the logits feel, does not excuse this one.
        with pytest.raises(ValueError, match="would be the baseline's"):
            llm.loglikelihood(context, [following[:1]])
        with pytest.raises(ValueError, match="would be the baseline's"):
            llm.perplexity(context)
    assert_no_page_lost(llm)


@pytest.mark.parametrize(
    ("options", "how"),
    [
        ({"retention": SMALL}, {"edits": [(69, SMALL)]}),
        pytest.param(
            {"sparse": jp.Quest(2, 1)}, {"quest": (jp.Quest(2, 1), 69)}, marks=pytest.mark.slow
        ),
    ],
)
def test_one_token_feels_a_policy_that_acts_after_the_prompt(options, how):
    llm, prompt = llama(**options), TOKENS[:70]
    logits = oracle.logits(TOKENS[:75], model=tiny("llama"), **how)
    assert abs(logits[69] - golden("llama")["logits"][69]).max() > 0.1
    for continuations in ([TOKENS[70:71]], [TOKENS[70:71], TOKENS[70:75]]):
        results = llm.loglikelihood(prompt, continuations)
        for following, result in zip(continuations, results, strict=True):
            assert_scores(result, prompt, following, logits)
    with pytest.raises(ValueError, match="would be the baseline's"):
        llm.perplexity(prompt)
    assert json.loads(json.dumps(llm.settings))["acts_after_prompt"]
    assert_no_page_lost(llm)


@pytest.mark.slow
def test_a_perplexity_feels_a_policy_with_an_interval():
    policy = jp.TopTokens(24, KeyDiff(), 16)
    logits = oracle.logits(TOKENS, [], tiny("llama"), policy)
    want = np.exp(-logprobs_of(logits, TOKENS).mean())
    assert llama(retention=policy).perplexity(TOKENS) == pytest.approx(want, rel=1e-3)


@pytest.mark.parametrize(
    ("window", "stride"), [(None, None), (40, None), (40, 40), (40, 39), (9, 2)]
)
def test_a_perplexity_scores_each_token_once(window, stride):
    tokens, size = TOKENS[:81], window or 81
    step = stride or size // 2
    # The earliest window that has the token, or else the one just before it.
    starts = [min(-(-max(t + 1 - size, 0) // step), (t - 1) // step) * step for t in range(1, 81)]
    logits = {x: fresh(tokens[x : x + size], tiny("llama")) for x in set(starts)}
    rows = np.stack([logits[start][t - start] for t, start in enumerate(starts)])
    want = np.exp(-logprobs_of(rows, tokens).mean())
    assert llama().perplexity(tokens, window, stride) == pytest.approx(want, rel=1e-3)


def test_text_is_tokenised_apart_and_each_window_opens_with_its_bos(tmp_path):
    llm = engine(with_letters(tmp_path, model="llama"), num_pages=24)
    text = "".join(LETTERS[10:16])
    bos, *tokens = llm.encode(text)
    assert llm.loglikelihood(text[:2], text[2:]) == llm.loglikelihood(
        [bos, *tokens[:2]], tokens[2:]
    )
    parts = llm.loglikelihood([[bos], [bos, tokens[2]]], [tokens[:3], tokens[3:5]])
    [last] = llm.loglikelihood([bos, tokens[4]], tokens[5:])
    want = np.exp(-sum(x.total for x in (*parts, last)) / 6)
    assert llm.perplexity(text, 4, 2) == pytest.approx(want, rel=1e-4)


@pytest.mark.parametrize(
    ("act", "cause"),
    [
        (lambda x: x.loglikelihood([[5], [6]], [[5]] * 3), "2 prompts for 3 continuations"),
        (lambda x: x.loglikelihood([[5], [6]], [[5], []]), "continuation of prompt 1 is empty"),
        (lambda x: x.loglikelihood([[5], [6]], [[5], [999]]), "continuation of prompt 1"),
        (lambda x: x.loglikelihood([[5], [6] * 90], [[5], [6] * 8]), "97 tokens.*max_len is 96"),
        (lambda x: x.perplexity([5]), "two tokens"),
        (lambda x: x.perplexity(TOKENS, 97), "window must be"),
        (lambda x: x.perplexity(TOKENS, 8, 9), "stride must be"),
    ],
)
def test_bad_input_is_refused_before_any_work(act, cause):
    llm = llama(max_len=96)
    with pytest.raises(ValueError, match=cause):
        act(llm)
    assert llm.stats().prefill_tokens == 0
