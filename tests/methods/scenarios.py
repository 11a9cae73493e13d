"""Every kind of edit in a few steps, for each backend, dtype and mesh to face."""

import numpy as np

import jaxpaged as jp
from jaxpaged.scores import H2O, KeyDiff, SnapKV
from tests.methods import oracle
from tests.methods.lookup import TOKENS
from tests.support import assert_logits, assert_no_page_lost

QUEST = jp.Quest(2, dense_layers=0)


def halve(layer, keys, values):
    return keys * (0.5 + layer / 8), -values


def edit(context, change):
    if isinstance(change, np.ndarray):
        context.keep(change & context.kept)
    else:
        (context.transform if callable(change) else context.compress)(change)


def uneven_mask(spec, length, seed=0):
    """Of every five heads, one keeps all, one nothing, one a single token, and two a few."""
    random, (layers, heads) = np.random.default_rng(seed), spec.model_shape
    kinds = (seed + np.arange(layers)[:, None] * 2 + np.arange(heads)) % 5
    ranks = random.permuted(np.tile(np.arange(length), (layers, heads, 1)), axis=2)
    return ranks < np.array([length, 0, 1, length // 3, length // 8])[kinds][..., None]


def assert_keeps(context, layers):
    """Each head of each global pool holds the tokens that the oracle's does."""
    for index, layer in layers.items():
        if layer.spec.window is None:
            kept = [x[x >= 0].tolist() for x in context.read(index).positions.T]
            assert kept == [np.flatnonzero(x).tolist() for x in layer.held], index


def _go_on(context, count, want, atol):
    """By a chunk, and then by a decode step."""
    start, end = len(context), len(context) + count
    assert_logits(context.extend(TOKENS[start : end - 1], True), want[start : end - 1], atol)
    assert_logits(context.extend(TOKENS[end - 1 : end]), want[end - 1], atol)


def check_compression(llm, model, atol=1e-3, folder=None, **how):
    """A mask, a transform, AdaKV on H2O's totals, and moved keys. ``how`` is the oracle's."""
    edits = [
        (35, uneven_mask(model.kv_spec, 35, seed=5)),
        (41, halve),
        (47, jp.TopTokens(20, H2O(4), head_share=0.25)),
        (53, jp.TopTokens(18, SnapKV(4, 1), rerotate=True)),
        (59, jp.TopTokens(12, KeyDiff(), rerotate=True)),
    ]
    want = oracle.logits(TOKENS[:65], edits, model, **how)
    with llm.context(TOKENS[:35]) as context:
        for done, (length, change) in enumerate(edits, 1):
            edit(context, change)
            assert_keeps(context, oracle.run(TOKENS[:length], edits[:done], model, **how)[1])
            if length == 35:  # Which one head keeps whole.
                assert context.pages["global"] < 35 / llm.settings["page_size"]
            if folder and length == 35:
                context.save(folder)
                with llm.restore(folder) as restored:
                    _go_on(restored, 6, want, atol)
            _go_on(context, 6, want, atol)
    assert_no_page_lost(llm)


def check_quest(llm, model, atol=1e-3, **how):
    """For an engine with ``QUEST``. The transform turns every page's bounds around."""
    edits = [(52, lambda _, keys, values: (-keys, values))]
    want = oracle.logits(TOKENS[:68], edits, model, quest=(QUEST, 41), **how)
    assert np.abs(want - oracle.logits(TOKENS[:68], edits, model, **how)).max() > 10 * atol
    with llm.context(TOKENS[:41]) as context:
        _go_on(context, 11, want, atol)
        edit(context, edits[0][1])
        _go_on(context, 16, want, atol)
    assert_no_page_lost(llm)
