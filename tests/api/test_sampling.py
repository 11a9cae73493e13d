"""Log-probabilities, penalties and constraints through ``LLM``, against the oracle and NumPy."""

import dataclasses
import json
import math
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jsonschema
import numpy as np
import pytest

import jaxpaged as jp
from jaxpaged import SamplingParams as P
from jaxpaged.sampling import grammar
from jaxpaged.text.tokenizer import Tokenizer
from tests.sampling.helpers import TOKENIZER
from tests.support import (
    LETTERS,
    assert_follows_oracle,
    assert_no_page_lost,
    engine,
    fresh,
    golden,
    greedy,
    ids,
)
from tests.text.test_text import EOS, definition

PROMPT = golden()["tokens"][: golden()["greedy_prompt_len"]].tolist()
REPLY = golden()["greedy"].tolist()
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "pattern": "^[a-z]{8,12}$"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
    },
    "required": ["name", "age"],
    "additionalProperties": False,
}
CONSTRAINTS = [
    {"json_schema": SCHEMA},
    {"regex": "[a-f]{20}-(é|😀)[0-9]{10,14}"},
    {"choices": ["yes", "yes sir", "é😀"]},
]
PENALTIES = [
    {"repetition_penalty": 3.0},
    {"repetition_penalty": 0.4},
    {"presence_penalty": -2.0},
    {"frequency_penalty": -1.5},
    {"logit_bias": {REPLY[0]: -math.inf, 7: 15.0}},
    {
        "logit_bias": {7: 30.0, 8: 30.0},
        "repetition_penalty": 1.3,
        "presence_penalty": 1.0,
        "frequency_penalty": 2.0,
    },
]


def with_bytes(**options):
    return engine(tokenizer=Tokenizer(TOKENIZER), **options)


def log_softmax(logits):
    logits = np.asarray(logits, np.float64)
    return logits - np.logaddexp.reduce(logits, axis=-1, keepdims=True)


def assert_likeliest(found, logits, count, own=None):
    """Each dict has the ``count`` best ids in order, and then the position's ``own`` id."""
    for row, (got, want) in enumerate(zip(found, log_softmax(logits), strict=True)):
        best = np.argsort(-want)[:count].tolist()
        assert list(got) == list(dict.fromkeys(best if own is None else [*best, own[row]]))
        np.testing.assert_allclose(list(got.values()), want[list(got)], rtol=0, atol=1e-3)


def assert_scored(result, count, logits=None):
    prompt, (first, *rest) = result.prompt_token_ids, result.prompt_logprobs
    assert first is None
    assert_likeliest(rest, (fresh(prompt) if logits is None else logits)[:-1], count, prompt[1:])


def edited_logits(prompt, reply, params):
    """What each token of the reply should be drawn from, one position and one rule at a time."""
    rows = fresh(prompt + reply)[len(prompt) - 1 : -1].copy()
    for count, row in enumerate(rows):
        for token, bias in (params.logit_bias or {}).items():
            row[token] += bias
        for token in {*prompt, *reply[:count]}:
            row[token] *= params.repetition_penalty ** (1 if row[token] < 0 else -1)
        for token in set(reply[:count]):
            row[token] -= params.presence_penalty
        for token in reply[:count]:
            row[token] -= params.frequency_penalty
        if count < params.min_tokens:
            row[[*params.stop_token_ids, *([] if params.ignore_eos else [EOS])]] = -np.inf
    return rows


def assert_drawn_by_the_rules(result, params):
    prompt = result.prompt_token_ids
    for index, output in enumerate(result.outputs):
        logits = edited_logits(prompt, output.token_ids, params)
        want = logits.argmax(axis=1)
        if params.temperature:
            plain = P(temperature=params.temperature, seed=params.seed, first_sample=index)
            want = jp.sample(logits, plain, len(prompt) + np.arange(len(logits)))
        assert output.token_ids == want.tolist()
        assert_follows_oracle(prompt, output)


def assert_conforms(output, params):
    assert output.finish_reason == "stop"
    if params.json_schema:
        jsonschema.validate(json.loads(output.text), SCHEMA)
    elif params.regex:
        assert re.fullmatch(params.regex, output.text)
    else:
        assert output.text in params.choices


def tokens_of(results):
    return [[output.token_ids for output in result.outputs] for result in results]


def test_prompt_logprobs_match_transformers_across_chunks_and_with_the_prompt_cached(llm):
    tokens = golden()["tokens"].tolist()
    assert len(tokens) > 2 * 32
    for max_tokens in (0, 2):
        [result] = llm.generate(tokens, greedy(max_tokens, prompt_logprobs=3, n=2))
        assert_scored(result, 3, golden()["logits"])
        assert [(len(x.token_ids), x.finish_reason) for x in result.outputs] == [
            (max_tokens, "length")
        ] * 2
    [unscored] = llm.generate(tokens, greedy(1))
    assert unscored.num_cached_tokens > 0
    assert (unscored.prompt_logprobs, unscored.outputs[0].top_logprobs) == (None, None)


def test_each_row_of_a_batch_gets_the_counts_that_it_asked_for(llm):
    counts = [(0, 2), (2, 0), (5, 2), (1, 1)]
    prompts = [ids(seed, length) for seed, length in enumerate([9, 20, 1, 40])]
    params = [
        greedy(6, logprobs=reply, prompt_logprobs=prompt, repetition_penalty=0.4)
        for reply, prompt in counts
    ]
    for (in_reply, in_prompt), result in zip(counts, llm.generate(prompts, params), strict=True):
        prompt, [output] = result.prompt_token_ids, result.outputs
        logits = fresh(prompt + output.token_ids)
        assert_scored(result, in_prompt, logits[: len(prompt)])
        assert_likeliest(output.top_logprobs, logits[len(prompt) - 1 : -1], in_reply)


def test_a_context_is_scored_in_full_and_a_scored_prompt_can_be_kept(llm):
    params = greedy(0, prompt_logprobs=1)
    with llm.context(ids(0, 50)) as context:
        assert_scored(llm.generate(context, params)[0], 1)
    [result] = llm.generate(PROMPT, params, keep=True)
    with result.outputs[0].context as kept:
        assert kept.generate(greedy(5)).token_ids == REPLY[:5]


@pytest.mark.parametrize(("length", "max_tokens"), [(1, 0), (40, 0), (40, 4)])
def test_updates_add_up_to_the_logprobs_of_the_result(llm, length, max_tokens):
    updates, params = [], greedy(max_tokens, logprobs=2, prompt_logprobs=2)
    result = llm.submit(ids(0, length), params, on_update=updates.append).result(60)
    assert_scored(result, 2)
    first, *rest = [update.prompt_logprobs for update in updates]
    assert (first, any(rest)) == (result.prompt_logprobs, False)
    gains = [top for update in updates for top in update.outputs[0].top_logprobs]
    assert (gains, len(gains)) == (result.outputs[0].top_logprobs, max_tokens)


def test_a_prompt_that_is_preempted_half_scored_reports_each_position_once(llm):
    # It joins a reply under way, which takes the page that it needs last, and then one more.
    tokens, scored = [], []

    def join(update):
        tokens.extend(update.outputs[0].token_ids)
        if len(tokens) == 3:
            scored.append(llm.submit(ids(1, 22 * 16), greedy(0, prompt_logprobs=1)))

    llm.submit(ids(0, 24), greedy(50), on_update=join).result(60)
    assert_scored(scored[0].result(60), 1)
    assert llm.stats().preemptions == 1


def test_penalties_and_biases_follow_a_numpy_loop_beside_a_plain_row(llm):
    params = [greedy(24), *(greedy(24, **options) for options in PENALTIES)]
    results = llm.generate([PROMPT] * len(params), params)
    for result, options in zip(results, params, strict=True):
        assert_drawn_by_the_rules(result, options)
    plain, *others = tokens_of(results)
    assert plain == [REPLY]
    assert plain not in others


@pytest.mark.slow
def test_each_sample_keeps_its_own_counts_across_a_preemption(llm):
    params = P(n=4, seed=1, temperature=2, max_tokens=90, ignore_eos=True, **PENALTIES[-1])
    [result] = llm.generate(ids(0, 30), dataclasses.replace(params, logprobs=1))
    assert llm.stats().preemptions
    assert_drawn_by_the_rules(result, params)
    for output in result.outputs:
        assert_likeliest(output.top_logprobs, fresh(ids(0, 30) + output.token_ids)[29:-1], 1)


def test_a_contexts_tokens_count_as_its_prompt(llm):
    params = greedy(8, repetition_penalty=0.4, frequency_penalty=2.0)
    with llm.context(PROMPT) as context:
        for _ in range(2):
            prompt, reply = context.token_ids, context.generate(params).token_ids
            assert reply == edited_logits(prompt, reply, params).argmax(axis=1).tolist()


def test_min_tokens_holds_back_end_tokens_for_just_that_long(llm):
    params = [
        P(temperature=0, min_tokens=least, logit_bias={end: 100}, stop_token_ids=[9])
        for least, end in [(0, EOS), (1, EOS), (7, EOS), (4, 9)]
    ]
    for result, options in zip(llm.generate([PROMPT] * 4, params), params, strict=True):
        [output] = result.outputs
        assert output.token_ids == [*REPLY[: options.min_tokens], *options.logit_bias]
        assert output.finish_reason == "stop"


def test_a_stop_string_within_min_tokens_is_plain_text():
    llm = engine(tokenizer=Tokenizer(definition(LETTERS, decoder={"type": "Fuse"})))
    letter = LETTERS[7 - 2]
    params = [greedy(9, min_tokens=x, logit_bias={7: 100}, stop=letter * 2) for x in (0, 1, 5, 9)]
    outputs = [result.outputs[0] for result in llm.generate([PROMPT] * 4, params)]
    assert [(len(x.token_ids), x.text, x.finish_reason) for x in outputs] == [
        (2, "", "stop"),
        (2, "", "stop"),
        (6, letter * 4, "stop"),
        (9, letter * 9, "length"),
    ]
    assert "".join(llm.stream(PROMPT, params[2])) == letter * 4


def test_constrained_samples_conform_beside_a_free_row():
    llm = with_bytes()
    params = [P(n=3, seed=0, temperature=8, **constraint) for constraint in CONSTRAINTS]
    free, *results = llm.generate([PROMPT] * 4, [greedy(24), *params])
    assert free.outputs[0].token_ids == REPLY
    for result, options in zip(results, params, strict=True):
        assert len({output.text for output in result.outputs}) > 1
        for output in result.outputs:
            assert_conforms(output, options)
            assert_follows_oracle(PROMPT, output)
    assert_no_page_lost(llm)


def test_a_greedy_constrained_reply_is_the_best_allowed_token_at_each_step():
    [output] = with_bytes().generate(PROMPT, greedy(20, regex="[c-m]{12}"))[0].outputs
    allowed = 2 + np.arange(ord("c"), ord("m") + 1)
    logits = fresh(PROMPT + output.token_ids)[len(PROMPT) - 1 : -1]
    assert output.token_ids == allowed[logits[:, allowed].argmax(axis=1)].tolist()
    assert (len(output.text), output.finish_reason) == (12, "stop")


def test_a_preemption_changes_no_constrained_reply():
    llm, prompts = with_bytes(), [ids(seed, 90) for seed in range(4)]
    params = [P(n=2, seed=0, temperature=8, **CONSTRAINTS[i % 2]) for i in range(4)]
    alone = [llm.generate(*each)[0] for each in zip(prompts, params, strict=True)]
    assert not llm.stats().preemptions
    together = llm.generate(prompts, params)
    assert llm.stats().preemptions
    assert tokens_of(together) == tokens_of(alone)
    for result, options in zip(together, params, strict=True):
        for output in result.outputs:
            assert_conforms(output, options)
    assert_no_page_lost(llm)


def test_threads_that_bring_the_first_constraints_together_share_one_vocabulary(monkeypatch):
    made, second = [], threading.Event()
    params = [P(seed=0, **constraint) for constraint in CONSTRAINTS]

    class SlowVocabulary(grammar.Vocabulary):
        def __init__(self, *arguments):
            made.append(self)
            if len(made) > 1:
                second.set()
            second.wait(0.2)  # A real tokenizer takes longer still.
            super().__init__(*arguments)

    monkeypatch.setattr(grammar, "Vocabulary", SlowVocabulary)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(with_bytes().generate, [PROMPT] * 3, params))
    for [result], options in zip(results, params, strict=True):
        assert_conforms(result.outputs[0], options)
    assert len(made) == 1


def test_a_reply_with_no_token_left_fails_only_its_own_call():
    llm, no_c = with_bytes(), {2 + ord("c"): -math.inf}
    other = llm.submit(PROMPT, greedy(24))
    with pytest.raises(ValueError, match="no token is left to draw"):
        llm.generate(PROMPT, P(regex="abc", logit_bias=no_c))
    assert other.result(60).outputs[0].token_ids == REPLY
    assert_no_page_lost(llm)


def test_what_cannot_work_is_refused_before_any_page_is_taken(llm):
    with pytest.raises(ValueError, match="need a model with a tokenizer"):
        llm.generate(PROMPT, P(regex="a"))
    llm = with_bytes()
    for options, cause in [
        ({"logit_bias": {256: 1}}, "logit_bias has the token id 256"),
        ({"logprobs": 257}, "logprobs is 257, but the vocabulary"),
        ({"prompt_logprobs": 257}, "prompt_logprobs is 257, but the vocabulary"),
        ({"regex": "(a"}, "regex cannot be used"),
        ({"choices": [""]}, "only an empty reply"),
        ({"json_schema": {"type": "nothing"}}, "json_schema cannot be used"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "[Uu]nsatisfiable"),
    ]:
        with pytest.raises(ValueError, match=cause):
            llm.generate([PROMPT] * 2, [greedy(2), P(**options)])
        for call in (llm.check, llm.submit, llm.stream):
            with pytest.raises(ValueError, match=cause):
                call(PROMPT, P(**options))
    stats = llm.stats()
    assert (stats.prefill_tokens, stats.free_pages) == (0, stats.total_pages)


@pytest.mark.slow
@pytest.mark.parametrize("deterministic", [False, pytest.param(True, marks=pytest.mark.long)])
def test_nothing_compiles_after_warmup(caplog, deterministic):
    jax.clear_caches()
    llm = with_bytes(deterministic=deterministic, max_seqs=8, chunk_size=48, num_pages=64)
    llm.warmup()
    compiles = llm.stats().compiles
    settings = [
        *PENALTIES,
        *CONSTRAINTS,
        {"logit_bias": dict.fromkeys(range(256), 0.5), "min_tokens": 3, "top_k": 5, "top_p": 0.5},
        {"logprobs": 3, "temperature": 0},
        *({"temperature": i / 4, "top_k": 3 * i, "max_tokens": 3 + 4 * i} for i in range(8)),
        {"logprobs": 200, "prompt_logprobs": 30, "n": 9},
        {"prompt_logprobs": 0, "max_tokens": 0},
    ]
    params = [P(**{"max_tokens": 8, "seed": 0} | options) for options in settings]
    prompts = [ids(seed, 1 + 5 * seed) for seed in range(len(params))]
    with jax.log_compiles():
        llm.generate(prompts, params)
        for future in list(map(llm.submit, prompts, params)):
            future.result(60)
        with llm.context(PROMPT) as context:
            for options in params:
                llm.generate([context, PROMPT[:3]], options)
                llm.generate(context, options)
            context.read(1)
        llm.clear_cache()
    assert "Compiling" not in caplog.text
    assert llm.stats().compiles == compiles > 0
