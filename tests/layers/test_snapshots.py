"""What a hybrid reuses: rewinds, prefix hits, chats and saves start from a snapshot."""

import contextlib
import json

import numpy as np
import pytest

import jaxpaged as jp
from jaxpaged.engine import compression_schedule
from jaxpaged.engine.sequence import Sequence
from jaxpaged.engine.snapshots import MOST_SNAPSHOTS, thinned
from jaxpaged.scores import KeyDiff, SnapKV
from tests.kernels.backends import long, slow
from tests.methods import oracle
from tests.methods.scenarios import halve
from tests.support import (
    DATA,
    LETTERS,
    assert_follows_oracle,
    assert_logits,
    assert_no_page_lost,
    engine,
    golden,
    greedy,
    ids,
    tiny,
    with_letters,
)

NAME = "qwen3.5"
TOKENS, LOGITS = golden(NAME)["tokens"].tolist(), golden(NAME)["logits"]
# As Qwen3.5's does, it opens reasoning in the prompt, and leaves that out of the turns before.
USER, MODEL, END, THINK = LETTERS[:4]
TEMPLATE = (
    "{% for m in messages %}"
    f"{{{{ '{USER}' if m.role == 'user' else '{MODEL}' }}}}{{{{ m.content }}}}{END}"
    f"{{% endfor %}}{MODEL}{THINK * 3}"
)


def hybrid(model=None, **options):
    return engine(model or tiny(NAME), **{"num_pages": 24} | options)


@pytest.fixture
def llm():
    yield (llm := hybrid())
    assert_no_page_lost(llm)


@contextlib.contextmanager
def computes(llm, count):
    before = llm.stats().prefill_tokens
    yield
    assert llm.stats().prefill_tokens - before == count


def chatting(folder, model=NAME, **options):
    settings = with_letters(folder, model=model) / "tokenizer_config.json"
    settings.write_text(json.dumps({"chat_template": TEMPLATE}))
    return hybrid(folder, **options)


def turn(role, seed, count):
    return {"role": role, "content": "".join(LETTERS[4 + x % 250] for x in ids(seed, count))}


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_a_rewind_starts_from_the_nearest_snapshot(prefix_cache):
    llm = hybrid(prefix_cache=prefix_cache)
    with llm.context(TOKENS[:40]) as context:
        context.extend(TOKENS[40:70])
        context.extend(TOKENS[70:90])
        for length, count in ((75, 5), (70, 0), (69, 29), (40, 0), (7, 7)):
            with computes(llm, count):
                context.rewind(length)
                assert_logits(context.logits, LOGITS[length - 1])
        assert_logits(context.extend(TOKENS[7:30], all_logits=True), LOGITS[7:30])
    assert llm.stats().free_pages == llm.stats().total_pages


def test_a_reply_can_be_taken_back_for_nothing(llm):
    with llm.context(TOKENS[:71]) as context, computes(llm, 0):
        for _ in range(2):
            assert context.generate(greedy(24)).token_ids == golden(NAME)["greedy"].tolist()
            context.rewind(71)


def test_many_small_extensions_keep_the_snapshot_that_is_worth_most(llm):
    with llm.context(TOKENS[:60]) as context:
        for token in TOKENS[60:90]:
            context.extend([token])
        stats = llm.stats()
        assert stats.total_pages["recurrent"] - stats.free_pages["recurrent"] == MOST_SNAPSHOTS + 1
        with computes(llm, 0):
            context.rewind(60)


def test_snapshots_along_a_long_prompt_thin_out_with_distance():
    kept = []
    for length in range(512, 51_200, 512):
        kept = thinned([*kept, Sequence([], slot=0, num_computed=length)], length)
    lengths = [x.num_computed for x in kept]
    assert len(lengths) == MOST_SNAPSHOTS and lengths[-1] == 50_688
    assert lengths[0] < 45_000 and sorted(gaps := np.diff(lengths).tolist(), reverse=True) == gaps


@pytest.mark.slow
def test_a_rewind_into_a_long_prompt_computes_less_than_an_interval():
    llm, tokens = hybrid(num_pages=80), ids(0, 1100)
    with llm.context(tokens) as context, computes(llm, 6):
        context.rewind(1030)
        got = context.logits
    assert_logits(got, np.asarray(jp.forward(tiny(NAME), tokens[:1030]).logits[-1]))


def test_a_repeated_prompt_computes_nothing(llm):
    with computes(llm, 71):
        results = llm.generate([TOKENS[:71]] * 3, greedy(24, n=2))
        assert_logits(llm.context(TOKENS[:71]).logits, LOGITS[70])
    assert [x.num_cached_tokens for x in results] == [0, 71, 71]
    replies = [output.token_ids for result in results for output in result.outputs]
    assert replies == [golden(NAME)["greedy"].tolist()] * 6


def test_a_prompt_goes_on_from_an_earlier_reply(llm):
    reply = llm.generate(TOKENS[:30], greedy(12))[0].outputs[0].token_ids
    [result] = llm.generate(prompt := TOKENS[:30] + reply + ids(0, 5), greedy(4))
    assert result.num_cached_tokens >= 41
    assert_follows_oracle(prompt, result.outputs[0], tiny(NAME), greedy=True)


@pytest.mark.parametrize("at_once", [False, True])
def test_the_third_request_reuses_a_shared_system_prompt(llm, at_once):
    prompts = [TOKENS[:50] + ids(seed, 9) for seed in range(4)]
    calls = [prompts] if at_once else [[prompt] for prompt in prompts]
    results = [result for call in calls for result in llm.generate(call, greedy(4))]
    assert [x.num_cached_tokens for x in results] == [0, 0, 48, 48]
    assert_follows_oracle(prompts[3], results[3].outputs[0], tiny(NAME), greedy=True)


@pytest.mark.parametrize("model", [NAME, slow("gpt-oss")])
def test_a_chats_next_turn_computes_only_what_is_new(tmp_path, model):
    llm, messages, kept = chatting(tmp_path, model), [turn("user", 0, 58)], 0
    for seed in (1, 2, 3):
        [result] = llm.chat(messages, greedy(30))
        prompt = result.prompt_token_ids
        assert result.num_cached_tokens == kept
        assert_follows_oracle(prompt, result.outputs[0], tiny(model), greedy=True)
        messages += [turn("assistant", seed, 6), turn("user", 10 + seed, 9)]
        kept = len(prompt) - 3
    assert_no_page_lost(llm)


def test_a_restored_chat_computes_nothing_again(tmp_path):
    llm, messages = chatting(tmp_path), [turn("user", 0, 40)]
    [first] = llm.chat(messages, greedy(20), keep=True)
    first.outputs[0].context.save(tmp_path / "save")
    other, length = chatting(tmp_path), len(first.prompt_token_ids)
    with computes(other, 0):
        restored = other.restore(tmp_path / "save")
        np.testing.assert_array_equal(restored.logits, first.outputs[0].context.logits)
        with restored.fork() as again:
            again.rewind(length)
            assert again.generate(greedy(20)).token_ids == first.outputs[0].token_ids
    [second] = other.chat([*messages, turn("assistant", 1, 6), turn("user", 2, 9)], greedy(4))
    assert second.num_cached_tokens == length - 3
    assert_follows_oracle(second.prompt_token_ids, second.outputs[0], tiny(NAME), greedy=True)


@pytest.mark.slow
def test_compression_frees_the_pages_of_snapshots_and_survives_a_save(tmp_path):
    llm, method = hybrid(prefix_cache=False), jp.TopTokens(12, SnapKV(8, 1))
    context = llm.context(TOKENS[:60])
    context.extend(TOKENS[60:100])
    context.compress(method)
    assert llm.stats().free_pages["global"] == 24 - context.pages["global"] >= 22
    context.extend(TOKENS[100:110])
    context.save(tmp_path)
    want, other = oracle.logits(TOKENS[:120], [(100, method)], tiny(NAME)), hybrid()
    with computes(other, 20):
        restored = other.restore(tmp_path)
        restored.rewind(100)
        assert_logits(restored.extend(TOKENS[100:120], all_logits=True), want[100:])


@pytest.mark.parametrize("states", [1, slow(2), long(3)])
def test_few_states_serve_everything_in_turn(states):
    llm = hybrid(num_pages={"global": 24, "recurrent": states})
    prompts = [TOKENS[:20] + ids(seed, 5) for seed in range(3)]
    params = jp.SamplingParams(max_tokens=5, n=2, seed=0)
    for prompt, result in zip(prompts, llm.generate(prompts, params), strict=True):
        for output in result.outputs:
            assert_follows_oracle(prompt, output, tiny(NAME))
    with llm.context(TOKENS[:20]) as context:
        assert_logits(context.extend(TOKENS[20:25]), LOGITS[24])
        if states == 1:
            with pytest.raises(jp.OutOfPages, match="0 of 1 recurrent"):
                llm.context(TOKENS[:9])
        assert_logits(context.logits, LOGITS[24])
    assert_no_page_lost(llm)


@pytest.mark.slow
def test_preempted_requests_and_sleeping_contexts_compute_their_states_again():
    llm = hybrid(num_pages={"global": 8, "recurrent": 8})
    prompts, context = [ids(seed, 20) for seed in range(4)], llm.context(TOKENS[:9])
    for prompt, result in zip(prompts, llm.generate(prompts, greedy(40)), strict=True):
        assert_follows_oracle(prompt, result.outputs[0], tiny(NAME), greedy=True)
    assert llm.stats().preemptions
    llm.sleep()
    assert_logits(context.extend(TOKENS[9:12]), LOGITS[11])


@pytest.mark.parametrize("backend", [slow("auto"), long("xla")])
def test_a_deterministic_hybrid_gives_the_same_bits_however_it_got_there(backend):
    llm = hybrid(deterministic=True, backend=backend)
    whole = llm.context(TOKENS[:80]).logits
    llm.sleep()
    context = llm.context(TOKENS[:3])
    for start, end in ((3, 4), (4, 37), (37, 80)):
        context.extend(TOKENS[start:end])
    np.testing.assert_array_equal(context.logits, whole)


@pytest.mark.long
def test_nothing_compiles_after_warmup(tmp_path):
    llm = chatting(tmp_path, retention=jp.TopTokens(24, KeyDiff(), interval=16))
    llm.warmup()
    before = llm.stats().compiles
    [result] = llm.chat([turn("user", 0, 9)], greedy(30), keep=True)
    context = result.outputs[0].context
    context.extend(TOKENS[:3])
    context.rewind(len(context) - 3)
    llm.generate([TOKENS[:20]] * 2, greedy(4, n=2))
    assert llm.stats().compiles == before


@pytest.mark.slow
def test_a_stored_example_opens_with_its_state_and_its_snapshot():
    llm, tokens, logits = hybrid(tiny("lfm2")), golden("lfm2")["tokens"], golden("lfm2")["logits"]
    with computes(llm, 2):
        context = llm.restore(DATA / "context-v3-hybrid")
        assert_logits(context.fork().extend(tokens[14:15]), logits[14])
        context.rewind(9)
        assert_logits(context.extend(tokens[9:10]), logits[9])


def test_a_reply_runs_past_the_interval_of_snapshots(monkeypatch):
    monkeypatch.setattr(compression_schedule, "SNAPSHOT_INTERVAL", 40)
    llm, want = hybrid(), golden(NAME)["greedy"].tolist()
    with llm.context(TOKENS[:71]) as context:
        assert context.generate(greedy(24)).token_ids == want
        for length in (81, 80):
            context.rewind(length)
            assert context.logits.argmax() == want[length - 71]
    assert llm.generate(TOKENS[:71] + want[:10], greedy(9))[0].outputs[0].token_ids == want[10:19]


@pytest.mark.slow
def test_chats_that_take_turns_need_one_state_each(tmp_path):
    llm = chatting(tmp_path, num_pages={"global": 24, "recurrent": 4})
    chats, kept = [[turn("user", seed, 20)] for seed in range(3)], [0] * 3
    for number in range(9):
        [result] = llm.chat(messages := chats[number % 3], greedy(6))
        assert result.num_cached_tokens == kept[number % 3]
        messages += [turn("assistant", 10 + number, 3), turn("user", 20 + number, 4)]
        kept[number % 3] = len(result.prompt_token_ids) - 3


@pytest.mark.slow
def test_a_snapshot_that_cannot_be_computed_again_outlasts_the_others(tmp_path):
    llm = hybrid(num_pages={"global": 24, "recurrent": 4})
    with llm.context(TOKENS[:21]) as context:
        context.transform(halve)
        context.extend(TOKENS[21:25])
        context.save(tmp_path)
    restored = llm.restore(tmp_path)
    for seed in range(5):
        llm.generate(ids(seed, 9), greedy(2))
    llm.clear_cache()
    restored.rewind(23)
    assert_logits(restored.logits, oracle.logits(TOKENS[:23], [(21, halve)], tiny(NAME))[-1])


@pytest.mark.slow
def test_a_score_that_runs_tokens_again_leaves_the_snapshots(llm):
    with llm.context(TOKENS[:20]) as context:
        context.extend(TOKENS[20:80])
        context.extend(TOKENS[80:100])
        context.scores(SnapKV(4, 1))
        with computes(llm, 0):
            context.rewind(80)
