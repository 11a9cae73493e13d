import dataclasses
from unittest import mock

import jax
import numpy as np
import pytest

import jaxpaged as jp
from tests.support import (
    DATA,
    assert_follows_oracle,
    assert_no_page_lost,
    engine,
    fresh,
    golden,
    greedy,
    ids,
    runner_of,
    tiny,
)

PROMPT = golden()["tokens"][: golden()["greedy_prompt_len"]].tolist()
REPLY = golden()["greedy"].tolist()


@pytest.mark.xla_too
def test_greedy_matches_transformers(llm):
    [result] = llm.generate(PROMPT, greedy(24))
    [output] = result.outputs
    assert (result.prompt_token_ids, output.token_ids) == (PROMPT, REPLY)
    assert (output.text, output.finish_reason) == (None, "length")
    assert llm.stats().prefill_tokens == len(PROMPT)


@pytest.mark.xla_too
def test_more_requests_than_rows_each_match_a_fresh_run(llm):
    prompts = [ids(seed, length) for seed, length in enumerate([70, 1, 33, 16, 5, 90, 32])]
    lengths = [3, 30, 1, 17, 40, 9, 12]
    results = llm.generate(prompts, [greedy(length) for length in lengths])
    for prompt, length, result in zip(prompts, lengths, results, strict=True):
        assert len(result.outputs[0].token_ids) == length
        assert_follows_oracle(prompt, result.outputs[0], greedy=True)


@pytest.mark.xla_too
def test_the_engine_draws_as_sample_does(llm):
    params = jp.SamplingParams(temperature=3, top_k=20, seed=3, max_tokens=20, ignore_eos=True)
    [output] = llm.generate([ids(0, 9), PROMPT], params)[1].outputs
    logits = fresh(PROMPT + output.token_ids)[len(PROMPT) - 1 : -1]
    assert jp.sample(logits, params, len(PROMPT) + np.arange(20)).tolist() == output.token_ids
    assert output.token_ids != REPLY[:20]
    assert_follows_oracle(PROMPT, output)
    first, second = llm.generate([PROMPT] * 2, dataclasses.replace(params, seed=None))
    assert first.outputs[0].token_ids != second.outputs[0].token_ids


@pytest.mark.parametrize("end", [1, 106, 50])
def test_any_of_the_checkpoints_end_tokens_stops(tmp_path, end):
    for name in ("config.json", "model.safetensors"):
        (tmp_path / name).symlink_to(DATA / "gemma4-dense" / name)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [106, 50]}')
    llm = engine(tmp_path)
    # At this temperature each token is about as likely as any other.
    params = jp.SamplingParams(temperature=1e4, max_tokens=300, seed=0, n=24)
    outputs = [x for x in llm.generate([9], params)[0].outputs if end in x.token_ids]
    assert outputs
    for output in outputs:
        assert (output.token_ids.index(end) + 1, output.finish_reason) == (
            len(output.token_ids),
            "stop",
        )
    assert_no_page_lost(llm)


def test_a_stop_token_ends_only_its_own_request(llm):
    stopped, other = llm.generate([PROMPT] * 2, [greedy(24, stop_token_ids=[REPLY[5]]), greedy(24)])
    assert stopped.outputs[0].token_ids == REPLY[: REPLY.index(REPLY[5]) + 1]
    assert stopped.outputs[0].finish_reason == "stop"
    assert other.outputs[0].token_ids == REPLY


@pytest.mark.parametrize(
    ("prompt", "error", "message"),
    [
        ([], ValueError, "prompt 1 is empty"),
        ("", ValueError, "prompt 1 is empty"),
        ([3, -1], ValueError, "id -1, which is outside the vocabulary"),
        ([256], ValueError, "id 256, which is outside the vocabulary: use ids from 0 to 255"),
        ([1.5], TypeError, "integers"),
        ("text", ValueError, "no tokenizer"),
        ([3] * 385, jp.OutOfPages, "needs 25 global pages, and the pool has 24.*kv_memory"),
    ],
)
def test_one_bad_prompt_rejects_the_call_before_any_work(llm, prompt, error, message):
    with pytest.raises(error, match=message):
        llm.generate([PROMPT, prompt], greedy(2))
    assert llm.stats().prefill_tokens == 0
    assert_follows_oracle([0, 255], llm.generate([0, 255], greedy(2))[0].outputs[0])


def test_a_prompt_over_max_len_is_refused():
    with pytest.raises(ValueError, match="41 tokens, but max_len is 40: shorten it"):
        engine(max_len=40).generate([3] * 41)


@pytest.mark.parametrize(("window", "least"), [(8, 2), (24, 3)])
def test_a_sliding_pool_too_small_to_decode_is_refused_up_front(window, least):
    options = {"model": tiny(sliding_window=window), "retention": jp.KeepWindow(rewind=0)}
    engine(num_pages={"sliding": least, "global": 16}, **options)
    with pytest.raises(ValueError, match=f"needs up to {least} sliding pages"):
        engine(num_pages={"sliding": least - 1, "global": 16}, **options)


@pytest.mark.slow
def test_sliding_layers_are_not_charged_for_the_whole_prompt():
    llm = engine(num_pages={"sliding": 4, "global": 16}, chunk_size=16)
    prompt = ids(0, 200)
    assert_follows_oracle(prompt, llm.generate(prompt, greedy(20))[0].outputs[0], greedy=True)
    assert_no_page_lost(llm)


@pytest.mark.slow
def test_steps_shrink_to_the_smallest_sliding_pool():
    llm = engine(num_pages={"sliding": 3, "global": 16}, retention=jp.KeepWindow(rewind=0))
    prompts = [ids(0, 100), ids(1, 50)]
    for prompt, result in zip(prompts, llm.generate(prompts, greedy(40, n=2)), strict=True):
        for output in result.outputs:
            assert_follows_oracle(prompt, output, greedy=True)
    assert_no_page_lost(llm)


@pytest.mark.slow
def test_a_window_of_half_a_page_decodes_in_two_pages():
    model, pages = tiny(sliding_window=8), {"sliding": 2, "global": 16}
    llm = engine(model, num_pages=pages, retention=jp.KeepWindow(rewind=0))
    [output] = llm.generate(PROMPT, greedy(40))[0].outputs
    assert len(output.token_ids) == 40
    assert_follows_oracle(PROMPT, output, model, greedy=True)


@pytest.mark.parametrize("temperature", [0, 1])
def test_nan_logits_raise_and_lose_no_page(llm, temperature):
    llm.update_weights(jax.tree.map(lambda weight: np.asarray(weight) * np.nan, tiny()))
    with pytest.raises(RuntimeError, match="after 9 tokens are not finite"):
        llm.generate(ids(0, 9), jp.SamplingParams(temperature=temperature, n=2))
    llm.update_weights(tiny())
    assert llm.generate(PROMPT, greedy(4))[0].outputs[0].token_ids == REPLY[:4]


def test_a_lack_of_memory_after_a_reset_fails_only_that_call(llm):
    context = llm.context(PROMPT)
    with mock.patch("jaxpaged.cache.creation.free_memory", return_value=0):
        llm.update_weights(tiny())
        with pytest.raises(ValueError, match="the device has 0 bytes free"):
            context.generate(greedy(4))
    assert context.generate(greedy(4)).token_ids == REPLY[:4]


def test_64_bit_mode_is_refused():
    model = tiny()
    with jax.enable_x64(True), pytest.raises(ValueError, match="jax_enable_x64 is on"):
        engine(model)


@pytest.mark.slow
def test_a_kernels_refusal_raises_and_loses_no_page(llm):
    cache = runner_of(llm).cache
    sound = jax.device_get(cache.kv.ropes)
    # Prep refuses a position outside the RoPE table, which is cut short here.
    cache.replace(cache.kv.replace(ropes=jax.tree.map(lambda x: x[:20], sound)))
    with pytest.raises(RuntimeError, match=r"refused positions 0\.\.29 .* BAD_BATCH"):
        llm.generate(ids(0, 30), greedy(2))
    cache.replace(cache.kv.replace(ropes=sound))
    assert llm.generate(PROMPT, greedy(4))[0].outputs[0].token_ids == REPLY[:4]


def test_memory_is_split_by_what_each_group_needs():
    llm = engine(num_pages=None, kv_memory="16MiB", max_seqs=2)
    pages = llm.stats().total_pages
    assert pages["sliding"] == 2 * 3 + 2  # Two windows and a chunk.
    assert (pages["sliding"] + pages["global"]) * 2**17 in range(15 * 2**20, 16 * 2**20 + 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_pages": None, "kv_memory": "lots"}, "such as '2GiB'"),
        ({"num_pages": None, "kv_memory": 1000}, "less than one page"),
        ({"kv_memory": "1GiB"}, "only one"),
        ({"max_len": 5000}, "knows 4,096 positions"),
        ({"overrides": {"sliding_window": 8}}, "load_model"),
        ({"backend": "cuda"}, "unknown backend"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        engine(**options)


def test_overrides_reach_the_model():
    llm = engine(DATA / "gemma4-dense", overrides={"sliding_window": 8})
    assert llm.model.kv_spec.windows == {"sliding": 8, "global": None}
    with pytest.raises(ValueError, match="sliding_widow"):
        engine(DATA / "gemma4-dense", overrides={"sliding_widow": 8})
