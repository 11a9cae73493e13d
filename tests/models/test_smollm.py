"""A real model, against transformers."""

import jax
import numpy as np
import pytest

import jaxpaged as jp
from tests.support import SMOLLM, assert_no_page_lost, cases, greedy

pytestmark = [pytest.mark.slow, pytest.mark.hub]
CASES = cases("smollm2-135m-instruct")


def test_the_engine_matches_transformers():
    llm = jp.LLM(SMOLLM, max_seqs=4, chunk_size=32, num_pages=256)
    prompts = [llm.encode(case.get("messages") or case["prompt"]) for case in CASES]
    assert prompts == [case["prompt_ids"] for case in CASES]
    for case, result in zip(CASES, llm.generate(prompts, greedy(32)), strict=True):
        [output] = result.outputs
        assert output.token_ids == case["greedy_ids"]
        assert output.text == case["greedy_text"]
        np.testing.assert_allclose(output.logprobs, case["logprobs"], rtol=0, atol=2e-3)
    assert_no_page_lost(llm)


@pytest.mark.parametrize("cache", [jp.PagedKV, pytest.param(jp.DenseKV, marks=pytest.mark.long)])
def test_paged_and_contiguous_give_the_same_greedy_tokens(cache):
    model, short = jp.load_model(SMOLLM, dtype="float32"), CASES[:3]
    pages = {"num_pages": 32} if cache is jp.PagedKV else {}
    kv = cache.create(model.kv_spec, max_seqs=3, max_len=128, **pages)
    batch = jp.Batch.pack({slot: case["prompt_ids"] for slot, case in enumerate(short)})
    for index in range(32):
        logits, kv, status = jp.step(model, kv, batch)
        tokens = logits.argmax(axis=1)
        assert not status.any()
        assert tokens.tolist() == [case["greedy_ids"][index] for case in short]
        want = [case["logprobs"][index] for case in short]
        np.testing.assert_allclose(jax.nn.log_softmax(logits).max(axis=1), want, rtol=0, atol=2e-3)
        batch = jp.Batch.decode(np.arange(3), tokens)
