"""SmolLM2, against the results of NVIDIA's kvpress 0.5.5."""

import json

import jax
import numpy as np
import pytest

import jaxpaged as jp
from jaxpaged import scores
from tests.support import DATA, SMOLLM

pytestmark = [pytest.mark.slow, pytest.mark.hub]
GOLDEN = json.loads((DATA / "kvpress.json").read_text())
BUDGET, CASES = GOLDEN["budget"], GOLDEN["cases"]
POLICIES = {
    "none": jp.TopTokens(len(GOLDEN["prompt_ids"]), scores.KeyNorm()),
    "key_norm": jp.TopTokens(BUDGET, scores.KeyNorm()),
    "key_diff": jp.TopTokens(BUDGET, scores.KeyDiff()),
    "streaming": jp.TopTokens(BUDGET, scores.Streaming()),
    "streaming, rerotate": jp.TopTokens(BUDGET, scores.Streaming(), rerotate=True),
    "tova": jp.TopTokens(BUDGET, scores.TOVA()),
    "snapkv": jp.TopTokens(BUDGET, scores.SnapKV()),
    "observed": jp.TopTokens(BUDGET, scores.Observed()),
    "pyramid": jp.TopTokens(CASES["pyramid"]["kept"], scores.SnapKV()),
    "adakv": jp.TopTokens(BUDGET, scores.SnapKV(), head_share=0.2),
}


@pytest.fixture(scope="module")
def document():
    return jp.LLM(SMOLLM, max_seqs=4, chunk_size=64, num_pages=128).context(GOLDEN["prompt_ids"])


@pytest.mark.parametrize("name", CASES)
def test_a_method_matches_kvpress(document, name):
    forced = GOLDEN["forced_ids"]
    with document.fork() as small:
        small.compress(POLICIES[name])
        logits = small.extend(forced[:-1], all_logits=True)
    assert logits.argmax(axis=1).tolist() == CASES[name]["top1"]
    logprobs = np.asarray(jax.nn.log_softmax(logits))[np.arange(len(logits)), forced[1:]]
    # In the first layer, repeats of a token have one key norm, and rounding breaks the tie.
    atol = 5e-2 if name == "key_norm" else 2e-3
    np.testing.assert_allclose(logprobs, CASES[name]["logprobs"], rtol=0, atol=atol)
