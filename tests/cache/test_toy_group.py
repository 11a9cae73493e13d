"""A new kind of layer is one file. This one is made here, and the package has never heard of it."""

import dataclasses

import numpy as np
import pytest

import jaxpaged as jp
from jaxpaged.cache.protocols import GroupSpec
from tests.methods.lookup import DIM, TOKENS, Lookup
from tests.support import assert_logits, assert_no_page_lost, engine


@dataclasses.dataclass(frozen=True)
class Chunked(GroupSpec):
    """A query sees only the tokens of its own chunk, as in Llama 4."""

    window: int
    name = "chunked"

    def first_visible(self, position):
        return position // self.window * self.window

    def floor(self, end):
        return -(-end // self.window) * self.window


class ChunkedLayer(jp.LayerSpec):
    @property
    def group_spec(self):
        return Chunked(self.window)


CHUNK = 40
MODEL = Lookup(ChunkedLayer(4, 4, DIM, window=CHUNK))


def logits_of(length):
    q, k, v = np.float64(MODEL.table[...][0][:, np.array(TOKENS[:length])])
    chunk = np.arange(length) // CHUNK
    weights = np.exp(np.einsum("thd,shd->hts", q, k) / 8) * np.tril(chunk[:, None] == chunk)
    out = np.einsum("hts,shd->thd", weights / weights.sum(axis=2, keepdims=True), v)
    return out.reshape(length, -1) @ np.float64(MODEL.head[...])


def test_layers_of_one_name_must_agree():
    layers = [ChunkedLayer(4, 4, DIM, window=size) for size in (16, 64)]
    with pytest.raises(ValueError, match="chunked layers share pages"):
        jp.KVSpec(layers, vocab_size=256, max_positions=256)


def test_it_masks_releases_rewinds_and_saves_by_chunks(tmp_path):
    llm, wanted = engine(MODEL, num_pages={"chunked": 12}), logits_of(110)
    with llm.context(TOKENS[:1]) as context:
        assert_logits(context.extend(TOKENS[1:100], all_logits=True), wanted[1:100])
        assert context.pages == {"chunked": 2}  # Of positions 80 to 99.
        context.save(tmp_path)
        for length, recomputed in ((80, 0), (79, 79)):
            before = llm.stats().prefill_tokens
            context.rewind(length)
            assert llm.stats().prefill_tokens - before == recomputed
        assert_logits(context.extend(TOKENS[79:90], all_logits=True), wanted[79:90])
    with llm.restore(tmp_path) as restored:
        assert_logits(restored.extend(TOKENS[100:110], all_logits=True), wanted[100:])
    assert_no_page_lost(llm)
