"""Guesses change no reply, whatever the drafter, the sampling and the cache."""

import dataclasses

import numpy as np
import pytest
from flax import nnx

import jaxpaged as jp
from jaxpaged.scores import H2O, KeyDiff, SnapKV
from jaxpaged.text.tokenizer import Tokenizer
from tests.kernels.backends import long, slow
from tests.methods.scenarios import halve
from tests.sampling.helpers import TOKENIZER
from tests.speculation.scenarios import (
    GREEDY,
    PROMPTS,
    SEEDED,
    Twins,
    assert_same_replies,
    never_discouraged,
)
from tests.support import (
    assert_follows_oracle,
    assert_logits,
    assert_no_page_lost,
    engine,
    fresh,
    greedy,
    ids,
    spy_on,
    tiny,
    with_letters,
)


@pytest.fixture
def twins(tmp_path):
    yield (twins := Twins(with_letters(tmp_path)))
    assert_no_page_lost(twins.guessing)


@pytest.mark.xla_too
@pytest.mark.parametrize("chance", [1, 0, 0.6])
def test_a_drafter_that_is_always_right_always_wrong_or_random(chance):
    twins = Twins(chance=chance)
    for params in (GREEDY, SEEDED):
        for prompts in (PROMPTS[:1], PROMPTS):
            twins.seer.known.clear()
            [first, *_] = twins.generate(prompts, params)
            assert_follows_oracle(prompts[0], first.outputs[0], greedy=params is GREEDY)
    stats = twins.guessing.stats()
    share = stats.accepted_tokens / stats.drafted_tokens
    assert share == chance if chance in (0, 1) else 0.1 < share < chance
    assert stats.prefill_tokens <= twins.plain.stats().prefill_tokens
    assert_no_page_lost(twins.guessing)


def test_right_guesses_save_passes_of_the_model(monkeypatch):
    twins = Twins(chance=1)
    twins.seer.learn(twins.plain.generate(PROMPTS[1], greedy(46)))
    passes = spy_on(monkeypatch, "forward"), spy_on(monkeypatch, "decode")
    with never_discouraged():
        twins.guessing.generate(PROMPTS[1], greedy(46))
    # The prompt gives one token, and each later pass eight guesses and one more.
    assert [x.calls for x in passes] == [1 + 5, 0]
    assert twins.guessing.stats().accepted_tokens == 5 * 8


def count_down(generated, count, logits):
    return logits.at[(generated[count - 1] + count) % 256].add(3.0)


@pytest.mark.parametrize(
    "changes",
    [
        {"repetition_penalty": 1.6, "presence_penalty": 1, "frequency_penalty": 0.7},
        {"logit_bias": {9: 6}, "stop_token_ids": [9], "min_tokens": 13},
        {"logits_processor": count_down},
        {"regex": "([a-m][0-9]){9,12}"},
        {"json_schema": {"type": "array", "items": {"type": "boolean"}, "minItems": 4}},
        {"n": 3, "prompt_logprobs": 1, "logprobs": 3},
    ],
    ids=lambda changes: next(iter(changes)),
)
def test_each_draw_sees_the_tokens_before_it(changes):
    twins = Twins(tokenizer=Tokenizer(TOKENIZER))
    twins.generate(PROMPTS[:2], dataclasses.replace(SEEDED, **changes))
    twins.assert_some_were_right_and_no_page_lost()


def test_a_reply_ends_at_any_place_among_right_guesses(twins):
    twins.seer.chance = 1
    [whole] = twins.generate(PROMPTS[0], SEEDED)[0].outputs
    for end in range(3, 14):
        stop = twins.plain.tokenizer.decode(whole.token_ids[end - 2 : end])
        endings = {"stop": stop}, {"stop_token_ids": whole.token_ids[end - 1 : end]}
        for changes in (*endings, {"max_tokens": end}):
            params = dataclasses.replace(SEEDED, **changes)
            with never_discouraged():
                [got] = twins.guessing.generate(PROMPTS[0], params, keep=True)
            assert_same_replies([got], twins.plain.generate(PROMPTS[0], params))
            with got.outputs[0].context as context:
                assert context.token_ids == PROMPTS[0] + got.outputs[0].token_ids
                assert_logits(context.logits, fresh(context.token_ids)[-1])


def test_streams_and_futures_get_each_token_once(twins):
    [want] = twins.generate(PROMPTS[0], SEEDED)
    llm, gains = twins.guessing, []
    with never_discouraged():
        stream = llm.stream(PROMPTS[0], SEEDED)
        first = next(stream)
        future = llm.submit(PROMPTS[0], SEEDED, on_update=gains.append)
        assert first + "".join(stream) == want.outputs[0].text
        assert_same_replies([future.result()], [want])
    assert [x for gain in gains for x in gain.outputs[0].token_ids] == want.outputs[0].token_ids


@pytest.mark.parametrize("model", ["gemma4-dense", slow("qwen3.5")])
def test_other_calls_may_come_between_the_draws_of_one_step(tmp_path, model):
    twins = Twins(with_letters(tmp_path, model=model), chance=1, num_pages=24)
    [want], llm = twins.generate(PROMPTS[0], SEEDED), twins.guessing

    def compress_another():
        with llm.context(PROMPTS[2]) as other:
            other.compress(jp.TopTokens(16, KeyDiff()))

    with never_discouraged():
        for act in (llm.sleep, llm.clear_cache, llm._repr_html_, compress_another):
            stream = llm.stream(PROMPTS[0], SEEDED)
            start = next(stream) + next(stream) + next(stream)
            act()
            assert start + "".join(stream) == want.outputs[0].text
        dropped = llm.stream(PROMPTS[0], SEEDED)
        assert next(dropped) + next(dropped) + next(dropped)
        del dropped
    assert_no_page_lost(llm)


def test_a_context_is_left_as_without_guesses(twins, tmp_path):
    held = []

    def work(llm):
        with llm.context(PROMPTS[2]) as context:
            reply = context.generate(SEEDED)
            held.append((context.pages, np.array(context.kept), context.logits))
            context.save(tmp_path / f"saved-{len(held)}")
        return [jp.RequestOutput(PROMPTS[2], 0, [reply])]

    twins.run(work)
    (pages, kept, logits), ours = held
    assert ours[0] == pages and (ours[1] == kept).all()
    assert_logits(ours[2], logits)
    for llm, name in ((twins.plain, "saved-2"), (twins.guessing, "saved-1")):
        before = llm.stats().prefill_tokens
        with llm.restore(tmp_path / name) as restored:
            assert_logits(restored.logits, logits)
        assert llm.stats().prefill_tokens == before


def test_a_reply_is_cached_with_only_its_own_tokens_and_its_window(twins):
    [first] = twins.generate(PROMPTS[2], SEEDED)
    assert twins.guessing.stats().free_pages == twins.plain.stats().free_pages
    prompt = PROMPTS[2] + first.outputs[0].token_ids + ids(5, 4)
    [second] = twins.generate(prompt, GREEDY)
    assert second.num_cached_tokens == len(prompt) - 5
    assert_follows_oracle(prompt, second.outputs[0], greedy=True)


@pytest.mark.parametrize(
    ("model", "pages"),
    [
        ("gemma4-dense", {"sliding": 12, "global": 9}),
        slow("qwen3.5", {"global": 9, "recurrent": 4}),
    ],
)
def test_replies_that_preempt_one_another(model, pages):
    twins = Twins(tiny(model), num_pages=pages)
    twins.generate(PROMPTS, dataclasses.replace(SEEDED, n=2))
    assert twins.guessing.stats().preemptions > 0
    twins.assert_some_were_right_and_no_page_lost()


@pytest.mark.slow
def test_a_state_with_no_page_to_spare_decodes_plainly():
    twins = Twins(tiny("qwen3.5"), num_pages={"global": 9, "recurrent": 1})
    got, want = (x.generate(PROMPTS[0], SEEDED) for x in (twins.guessing, twins.plain))
    assert_same_replies(got, want)
    assert not twins.seer.asked


@pytest.mark.parametrize("name", [slow("mistral"), long("qwen3.5-moe")])
def test_a_guess_that_overflows_fails_nothing_unless_it_is_drawn(name):
    model, cursed = nnx.clone(tiny(name)), 2
    model.embed_tokens.weight[...] = model.embed_tokens.weight[...].at[cursed].set(np.inf)
    plain = engine(model, num_pages=24)
    llm = engine(model, num_pages=24, speculate=lambda _, most: [cursed] * most)
    params = greedy(20, suppress_tokens=[cursed])
    with never_discouraged():
        assert_same_replies(llm.generate(PROMPTS, params), plain.generate(PROMPTS, params))
        with pytest.raises(RuntimeError, match="the logits after 6 tokens are not finite"):
            llm.generate(PROMPTS[1], greedy(20, logit_bias={cursed: 99}))
    assert llm.stats().drafted_tokens > 20
    assert_no_page_lost(llm)


@dataclasses.dataclass(frozen=True)
class FirstPage(jp.Retention):
    """An exact policy of a user's own, which keeps nothing for a rewind."""

    interval = None

    def update(self, state, pages):
        return pages.visible() | (pages.starts == 0), state


CACHES = {
    "recurrent": ("qwen3.5", {}),
    "h2o": ("llama", {"retention": jp.TopTokens(24, H2O(4), interval=16)}),
    "sink-window": ("gemma4-dense", {"retention": jp.SinkWindow(16, 32, interval=16)}),
    "quest": ("llama", {"sparse": jp.Quest(2, dense_layers=0)}),
    "after-prompt": ("gemma4-dense", {"retention": jp.TopTokens(24, SnapKV(8, 1))}),
    "uneven": ("llama", {"retention": jp.TopTokens(24, SnapKV(8, 1), head_share=0, interval=16)}),
    "transform": ("gemma4-dense", {"retention": jp.Transform(halve, interval=16)}),
    "own-policy": ("gemma4-dense", {"retention": {"sliding": FirstPage()}}),
    "no-rewind": ("gemma4-dense", {"retention": jp.KeepWindow(0), "page_size": 4, "num_pages": 96}),
    "uncached": ("llama", {"prefix_cache": False}),
    "recurrent-h2o": ("lfm2", {"retention": jp.TopTokens(24, H2O(4), interval=16)}),
    "sinks": ("gpt-oss", {}),
    "latent": ("deepseek-v3", {}),
}


@pytest.mark.parametrize("name", [slow(x) if nth < 4 else long(x) for nth, x in enumerate(CACHES)])
def test_each_kind_of_cache(name):
    model, options = CACHES[name]
    twins = Twins(tiny(model), **{"num_pages": 24} | options)
    twins.generate(PROMPTS[2], GREEDY)
    twins.generate(PROMPTS, dataclasses.replace(SEEDED, n=2))
    twins.assert_some_were_right_and_no_page_lost()


@pytest.mark.parametrize("kv_dtype", [slow("int4"), long("int8"), long("float32")])
def test_deterministic_replies_have_the_same_bits(kv_dtype):
    """In few bits only this is a sharp test: any rounding may turn a code, as in any batch."""
    twins = Twins(deterministic=True, kv_dtype=kv_dtype)
    twins.generate(PROMPTS, SEEDED, atol=0)
    twins.assert_some_were_right_and_no_page_lost()


@pytest.mark.long
def test_a_drafter_gets_only_the_tokens_after_a_past():
    twins = Twins(tiny("llama"), num_pages=24)
    with twins.plain.context(PROMPTS[2]) as document:
        past = document.past()

    def work(llm):
        with llm.context(PROMPTS[1], past=past) as context:
            return llm.generate(context, SEEDED)

    twins.run(work)
    assert np.min(twins.seer.asked, axis=0)[0] == len(PROMPTS[1]) + 1
    twins.assert_some_were_right_and_no_page_lost()
