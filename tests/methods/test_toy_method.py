"""A new method is one file. This one is made here, and the package has never heard of it."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxpaged as jp
from jaxpaged.cache import registry
from jaxpaged.cache.protocols import Compression, KeptLimits
from jaxpaged.cache.registry import register
from tests.methods.lookup import TOKENS, Lookup, layer
from tests.support import assert_logits, assert_no_page_lost, engine, greedy, paged


@register
@dataclasses.dataclass(frozen=True)
class EveryNth(Compression):
    """Keeps the newest ``count`` of the tokens whose positions are multiples of ``stride``."""

    stride: int
    count: int
    interval: int | str = "prompt"

    def score(self, tokens):
        return tokens.positions % self.stride == 0

    def select(self, scores, positions, length, spec):
        wanted = (positions >= 0) & (scores > 0)
        return wanted & (jax.lax.cumsum(jnp.int32(wanted), axis=2, reverse=True) <= self.count)

    def kept_limits(self, spec, length):
        return KeptLimits(leaves_whole=0, most_kept=self.count)


MODEL, METHOD = Lookup(layer(2)), EveryNth(stride=3, count=10)
KEPT = list(range(21, 50, 3))  # Of 50 tokens.


def logits_after(kept, position):
    """Attention over just those tokens, in NumPy. The layer looks its inputs up by token."""
    q, k, v = np.float64(MODEL.table[...][0][:, np.array(TOKENS)])
    turns = np.exp(1j * np.arange(256)[:, None, None] * MODEL.kv_spec.layers[0].rope.frequencies)
    q, k = ((x[..., :32] + 1j * x[..., 32:]) * turns for x in (q, k))
    seen = np.ix_([*kept, position], [0, 0, 1, 1])
    weights = np.exp((q[position] * k[seen].conj()).real.sum(axis=2) / 8)
    out = (weights[..., None] * v[seen]).sum(axis=0) / weights.sum(axis=0)[:, None]
    return out.ravel() @ np.float64(MODEL.head[...])


def test_it_compresses_a_context_which_is_then_saved_and_replayed(tmp_path):
    llm = engine(MODEL)
    with llm.context(TOKENS[:50]) as context:
        context.compress(METHOD)
        assert context.pages == {"global": 2}
        assert context.read(0).positions.T.tolist() == [KEPT, KEPT]
        context.save(tmp_path)
    with llm.restore(tmp_path) as restored:
        llm.sleep()  # So the pages are lost, and the method is run again from its name.
        assert_logits(restored.extend(TOKENS[50:51]), logits_after(KEPT, 50))
    assert_no_page_lost(llm)


def test_it_is_a_retention_after_the_prompt_or_at_an_interval():
    llm = engine(MODEL, retention=METHOD)
    assert_logits(llm.context(TOKENS[:50]).extend(TOKENS[50:51]), logits_after(KEPT, 50))

    llm = engine(
        MODEL, retention=dataclasses.replace(METHOD, interval=16), num_pages=4, max_len=256
    )
    [result] = llm.generate(TOKENS[:195], greedy(1))
    wanted = logits_after([*range(162, 192, 3), 192, 193], 194)
    np.testing.assert_allclose(
        result.outputs[0].logprobs, jax.nn.log_softmax(wanted).max(), atol=1e-3
    )


def test_it_has_a_pure_form():
    driver = paged(MODEL, dtype="float32")
    driver.feed(0, TOKENS[:50])
    driver.kv, status = driver.kv.compress(0, METHOD)
    assert status == jp.Status.OK
    assert_logits(driver.feed(0, TOKENS[50:51])[0], logits_after(KEPT, 50))


def test_a_method_that_keeps_more_than_it_declares_is_refused():
    class Greedy(EveryNth):
        def kept_limits(self, spec, length):
            return KeptLimits(leaves_whole=0, most_kept=4)

    context = engine(MODEL).context(TOKENS[:50])
    with pytest.raises(ValueError, match="more tokens in a head than its kept_limits"):
        context.compress(Greedy(3, 10))
    assert context.pages == {"global": 4}
    driver = paged(MODEL, dtype="float32", retention=Greedy(3, 10, interval=48))
    assert driver.step({0: TOKENS[:48]})[1] == [jp.Status.BAD_BATCH]


def test_it_may_keep_nothing_even_at_the_end_of_a_page():
    context = engine(MODEL).context(TOKENS[:48])
    context.compress(EveryNth(3, count=0))
    assert_logits(context.extend(TOKENS[48:49]), logits_after([], 48))


def test_a_save_names_a_method_that_is_not_registered_here(tmp_path, monkeypatch):
    context = (llm := engine(MODEL)).context(TOKENS[:50])
    context.compress(METHOD)
    context.save(tmp_path)
    monkeypatch.delitem(registry._CLASSES, "EveryNth")
    with pytest.raises(jp.CheckpointError, match="needs EveryNth"):
        llm.restore(tmp_path)
