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


@pytest.fixture(scope="module")
def wide():
    """With float32 arithmetic on the file's values, as transformers and the oracle have."""
    return jp.LLM(real_gemma3(), weights="float", num_pages=128)


def test_the_tokenizer_agrees_with_llama_cpp(llm):
    expected = json.loads((DATA / "gemma3-270m-ids.json").read_text())
    assert [llm.tokenizer.encode(text) for text in TEXTS] == expected
    assert [llm.tokenizer.decode(ids) for ids in expected] == TEXTS
    assert llm.model.text.end_tokens == {1, 106}


@pytest.mark.long
def test_forks_equal_the_reset_loop(llm):
    assert_forks_equal_the_reset_loop(llm, CASES[0]["prompt_ids"])


@pytest.mark.parametrize(
    ("engine", "atol"), [pytest.param("wide", 1e-3, marks=pytest.mark.long), ("llm", 5e-3)]
)
def test_the_engine_matches_transformers(engine, atol, request):
    """Stored blocks round the activations: by under 5e-4, of logits that pass 10."""
    llm = request.getfixturevalue(engine)
    prompts = [llm.encode(case["prompt"]) for case in CASES]
    assert prompts == [case["prompt_ids"] for case in CASES]
    for case, result in zip(CASES, llm.generate(prompts, greedy(32)), strict=True):
        [output] = result.outputs
        assert output.token_ids == case["greedy_ids"]
        assert output.text == case["greedy_text"]
        np.testing.assert_allclose(output.logprobs, case["logprobs"], rtol=0, atol=atol)


@pytest.mark.long
def test_paged_equals_contiguous_past_the_window(wide):
    prompt = CASES[-1]["prompt_ids"]
    [paged] = wide.generate(prompt, greedy(32))[0].outputs
    tokens = prompt + paged.token_ids  # 1,300, in chunks of one shape
    kv = jp.DenseKV.create(wide.model.kv_spec, max_seqs=1, max_len=len(tokens))
    dense = Driver(wide.model, kv, tokens=100)
    for start in range(0, len(tokens), 100):
        last = dense.feed(0, tokens[start : start + 100])
    logprobs = np.asarray(jax.nn.log_softmax(last[-33:-1]))
    assert paged.token_ids == logprobs.argmax(axis=1).tolist()
    np.testing.assert_allclose(paged.logprobs, logprobs.max(axis=1), rtol=0, atol=1e-3)


def test_its_blocks_stay(llm):
    assert llm.stats().weight_bytes < real_gemma3().stat().st_size
