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


UNEVEN = json.loads((DATA / "kvpress-uneven.json").read_text())
ALL_COMPETE = {"head_share": 0, "layer_share": 0}
UNEVEN_POLICIES = {
    "expected": jp.TopTokens(UNEVEN["budget"], scores.ExpectedAttention()),
    "expected, by head": jp.TopTokens(0.25, scores.ExpectedAttention(epsilon=1e-2), head_share=0.2),
    "critical": jp.TopTokens(0.25, scores.CriticalKV(scores.SnapKV())),
    "kvzip": jp.TopTokens(0.25, scores.KVzip(UNEVEN["chunk"]), **ALL_COMPETE),
    "kvzip+": jp.TopTokens(0.25, scores.KVzip(UNEVEN["chunk"], plus=True), **ALL_COMPETE),
}


@pytest.fixture(scope="module")
def llm():
    return jp.LLM(SMOLLM, max_seqs=4, chunk_size=64, num_pages=128)


@pytest.fixture(scope="module")
def document(llm):
    return llm.context(GOLDEN["prompt_ids"])


@pytest.fixture(scope="module")
def shorter(llm):
    return llm.context(UNEVEN["prompt_ids"])


def forced_through(document, policy, forced):
    """How many tokens each head keeps, and then the logits and the forced tokens' logprobs."""
    with document.fork() as small:
        small.compress(policy)
        counts, logits = small.kept.sum(axis=2), small.extend(forced[:-1], all_logits=True)
    return counts, logits, np.asarray(jax.nn.log_softmax(logits))[range(len(logits)), forced[1:]]


@pytest.mark.parametrize("name", UNEVEN["cases"])
def test_a_method_of_uneven_heads_matches_kvpress(shorter, name):
    counts, _, logprobs = forced_through(shorter, UNEVEN_POLICIES[name], UNEVEN["forced_ids"])
    np.testing.assert_allclose(counts, UNEVEN["cases"][name]["kept"], rtol=0, atol=1)
    np.testing.assert_allclose(logprobs, UNEVEN["cases"][name]["logprobs"], rtol=0, atol=5e-3)


def test_kvzip_asks_as_kvpress_does_and_spares_the_templates_opening(llm):
    tokens, kvzip = UNEVEN["prompt_ids"], scores.KVzip(UNEVEN["chunk"])
    for probe, ask in zip(kvzip.probes(tokens, llm.tokenizer), UNEVEN["asks"], strict=True):
        assert probe.token_ids == ask + tokens[probe.start : probe.end]
    chat = llm.tokenizer.encode_chat([{"role": "user", "content": "Hello there"}])
    [probe] = kvzip.probes(chat, llm.tokenizer)
    assert llm.tokenizer.decode(chat[probe.start :]).startswith("Hello there")


@pytest.mark.parametrize("name", CASES)
def test_a_method_matches_kvpress(document, name):
    _, logits, logprobs = forced_through(document, POLICIES[name], GOLDEN["forced_ids"])
    assert logits.argmax(axis=1).tolist() == CASES[name]["top1"]
    # In the first layer, repeats of a token have one key norm, and rounding breaks the tie.
    atol = 5e-2 if name == "key_norm" else 2e-3
    np.testing.assert_allclose(logprobs, CASES[name]["logprobs"], rtol=0, atol=atol)
