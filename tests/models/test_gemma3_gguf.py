"""A real quantised model, against transformers on the same weights dequantised."""

import json

import jax
import numpy as np
import pytest

import jaxpaged as jp
from tests.api.test_reuse import assert_forks_equal_the_reset_loop
from tests.io.gguf_helpers import TEXTS, real_gemma3
from tests.support import DATA, Driver, cases, greedy

pytestmark = [pytest.mark.slow, pytest.mark.hub]
CASES = cases("gemma3-270m-gguf")


@pytest.fixture(scope="module")
def llm():
    return jp.LLM(real_gemma3(), deterministic=True, prefix_cache=False, num_pages=128)


def test_the_tokenizer_agrees_with_llama_cpp(llm):
    expected = json.loads((DATA / "gemma3-270m-ids.json").read_text())
    assert [llm.tokenizer.encode(text) for text in TEXTS] == expected
    assert [llm.tokenizer.decode(ids) for ids in expected] == TEXTS
    assert llm.model.text.end_tokens == {1, 106}


def test_forks_equal_the_reset_loop(llm):
    assert_forks_equal_the_reset_loop(llm, CASES[0]["prompt_ids"])


def test_the_engine_matches_transformers(llm):
    prompts = [llm.encode(case["prompt"]) for case in CASES]
    assert prompts == [case["prompt_ids"] for case in CASES]
    for case, result in zip(CASES, llm.generate(prompts, greedy(32)), strict=True):
        [output] = result.outputs
        assert output.token_ids == case["greedy_ids"]
        assert output.text == case["greedy_text"]
        np.testing.assert_allclose(output.logprobs, case["logprobs"], rtol=0, atol=1e-3)


def test_paged_equals_contiguous_past_the_window(llm):
    prompt = CASES[-1]["prompt_ids"]
    [paged] = llm.generate(prompt, greedy(32))[0].outputs
    tokens = prompt + paged.token_ids  # 1,300, in chunks of one shape
    kv = jp.DenseKV.create(llm.model.kv_spec, max_seqs=1, max_len=len(tokens))
    dense = Driver(llm.model, kv, tokens=100)
    for start in range(0, len(tokens), 100):
        last = dense.feed(0, tokens[start : start + 100])
    logprobs = np.asarray(jax.nn.log_softmax(last[-33:-1]))
    assert paged.token_ids == logprobs.argmax(axis=1).tolist()
    np.testing.assert_allclose(paged.logprobs, logprobs.max(axis=1), rtol=0, atol=1e-3)


def test_its_blocks_stay_and_give_the_text_of_the_widened_model(llm):
    assert llm.stats().weight_bytes < real_gemma3().stat().st_size
    wide = jp.LLM(real_gemma3(), weights="float", num_pages=128)
    prompts = [case["prompt_ids"] for case in CASES[:-1]]
    stored, widened = (
        [x.outputs[0].text for x in y.generate(prompts, greedy(32))] for y in (llm, wide)
    )
    assert stored == widened
