"""Gemma 4 at its real window, against transformers."""

import numpy as np
import pytest

import jaxpaged as jp
from tests.kernels.backends import BACKEND
from tests.support import DATA, Driver, assert_logits, tiny

WINDOW = np.load(DATA / "gemma4-dense" / "window.npz")


@pytest.mark.parametrize("case", range(4), ids=WINDOW["lengths"].astype(str).tolist())
@pytest.mark.parametrize("chunk", [300, pytest.param(4096, marks=pytest.mark.slow)])
def test_prompts_around_and_past_the_window(case, chunk):
    model = tiny(sliding_window=1024, max_position_embeddings=8192)
    kv = jp.PagedKV.create(
        model.kv_spec, num_pages=260, max_seqs=1, max_len=8192, dtype="float32", backend=BACKEND
    )
    tokens, length = WINDOW["tokens"], int(WINDOW["lengths"][case])

    def assert_pages(run):
        n = int(run.kv.lengths[0])
        assert run.pages(0) == {
            "sliding": -(-n // 16) - max(n - 1024, 0) // 16,
            "global": -(-n // 16),
        }

    run = Driver(model, kv, tokens=chunk)
    for start in range(0, length, chunk):
        rows = [run.feed(0, tokens[start : min(start + chunk, length)])[-1]]
        assert_pages(run)
    for token in tokens[length : length + 8]:
        logits, run.kv, _ = jp.step(model, run.kv, jp.Batch.pack({0: [token]}))
        rows.append(logits[0])
        assert_pages(run)
    assert_logits(np.stack(rows), WINDOW["logits"][case], atol=1e-2)
    if length == 4096:
        assert run.pages(0) == {"sliding": 65, "global": 257}
    run.kv = run.kv.free(0)
    run.kv.check()
    assert run.free == {"sliding": 260, "global": 260}
