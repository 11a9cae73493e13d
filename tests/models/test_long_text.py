"""SmolLM2's loss on a long text, under lossy policies and narrow pools."""

import functools
from pydoc_data.topics import topics

import pytest

import jaxpaged as jp
from tests.support import SMOLLM

pytestmark = [pytest.mark.slow, pytest.mark.hub]
LENGTH = 1536


@functools.cache
def loss(num_pages=96, **options):
    llm = jp.LLM(SMOLLM, num_pages=num_pages, max_len=LENGTH, chunk_size=64, max_seqs=1, **options)
    tokens = llm.encode(" ".join(topics["types"].split()))[:LENGTH]  # From Python's manual.
    return -llm.score(tokens)[0].mean()


@pytest.mark.long
def test_sinks_keep_the_loss_on_a_text_four_times_the_pool():
    with_sinks, without = (loss(24, retention=jp.SinkWindow(sinks, 256)) for sinks in (4, 0))
    print(f"full {loss():.3f}, with sinks {with_sinks:.3f}, without {without:.3f}")
    assert with_sinks < min(loss() + 0.5, without)


@pytest.mark.long
def test_fp8_pools_cost_little():
    print(f"float32 {loss():.3f}, fp8 {loss(kv_dtype='float8_e4m3fn'):.3f}")
    assert 0 < abs(loss(kv_dtype="float8_e4m3fn") - loss()) < 0.05
