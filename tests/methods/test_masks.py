"""Heads that keep different counts: what they give, and the memory that they hold."""

import jax
import numpy as np
import pytest

import jaxpaged as jp
from jaxpaged.scores import KeyDiff, KeyNorm, SnapKV, Streaming
from tests.methods import oracle
from tests.methods.lookup import TOKENS, Lookup, layer
from tests.methods.scenarios import assert_keeps, halve, uneven_mask
from tests.support import assert_logits, assert_no_page_lost, engine, greedy, paged
from tests.viz.test_viz import words

# Three global layers in one bank, with a sliding layer and a KV-sharing one between them.
MODEL = Lookup(layer(2), layer(4, window=24), layer(2), layer(2, donor=0), layer(2))
SPEC, GLOBAL, CELLS = MODEL.kv_spec, [0, 2, 4], 6
SIZES = {"num_pages": {"sliding": 16, "global": 24}, "max_len": 256}


@pytest.fixture
def llm():
    yield (llm := engine(MODEL, **SIZES))
    assert_no_page_lost(llm)


def counts(context):
    return context.kept[GLOBAL, :2].sum(axis=2).tolist()


@pytest.mark.parametrize(("length", "seed"), [(200, 0), (192, 1), (129, 2), (143, 3)])
def test_a_mask_equals_a_dense_run_and_holds_only_what_it_keeps(llm, length, seed):
    mask = uneven_mask(SPEC, length, seed)
    want, layers = oracle.run(TOKENS[: length + 20], [(length, mask)], MODEL)
    with llm.context(TOKENS[:length]) as full, full.fork() as small:
        small.keep(mask)
        np.testing.assert_array_equal(small.kept[GLOBAL, :2], mask[GLOBAL, :2])
        assert small.pages["global"] < mask[GLOBAL, :2].sum() / (CELLS * 16) + 2
        assert full.kept[GLOBAL, :2].all()
        with small.fork() as other:  # Which copies the last page before it writes.
            other.extend([5, 6])
            assert_logits(small.extend(TOKENS[length : length + 19], True), want[length:-1])
        assert_logits(small.extend([TOKENS[length + 19]]), want[-1])
        assert_keeps(small, layers)
        keys, _, positions = small.read(3)
        np.testing.assert_allclose(
            keys[positions >= 0],
            layers[0].keys[np.nonzero(positions >= 0)[1], positions[positions >= 0]],
            atol=1e-4,
        )
        small.rewind(length + 1)
        assert_logits(small.logits, want[length])


def test_kept_has_every_layer_and_a_mask_of_tokens_cuts_a_span(llm):
    with llm.context(TOKENS[:100]) as context:
        kept, span = context.kept, (np.arange(100) < 10) | (np.arange(100) >= 90)
        assert (kept.shape, kept.dtype, type(kept & kept)) == ((5, 4, 100), bool, np.ndarray)
        assert kept[1].sum(axis=1).tolist() == [36] * 4 and not kept[0, 2:].any()
        context.keep(kept)
        assert context.pages["global"] == 7
        context.keep(span)
        assert (context.kept[[0, 2, 3, 4], :2] == span).all() and context.pages["global"] == 2
        context.keep(np.zeros(100, bool))
        want = oracle.logits(TOKENS[:101], [(100, np.zeros((5, 4, 100), bool))], MODEL)
        assert_logits(context.extend(TOKENS[100:101]), want[100])


@pytest.mark.parametrize(
    ("policy", "wanted"),
    [
        (jp.TopTokens(0.29, KeyNorm()), [[29, 29]] * 3),
        (jp.TopTokens(0.001, KeyNorm()), [[1, 1]] * 3),
        (jp.TopTokens(0.01, Streaming(6)), [[6, 6]] * 3),
        (jp.TopTokens(1.0, KeyNorm()), [[100, 100]] * 3),
        (jp.TopTokens(1, KeyNorm()), [[1, 1]] * 3),
        (jp.TopTokens([[None, 0], 0, 0.5, 0, [0.1, 7]], KeyNorm()), [[100, 0], [50, 50], [10, 7]]),
        (jp.TopTokens([None, None, 4, None, 4], KeyNorm()), [[100, 100], [4, 4], [4, 4]]),
        (jp.Threshold(-10, Streaming(2)), [[12, 12]] * 3),
        (jp.Threshold(float("inf"), KeyNorm(), recent=3), [[3, 3]] * 3),
    ],
)
def test_a_budget_keeps_what_it_says(llm, policy, wanted):
    with llm.context(TOKENS[:100]) as context:
        context.compress(policy)
        assert counts(context) == wanted


@pytest.mark.parametrize(
    "policy",
    [
        jp.TopTokens(20, KeyNorm(), head_share=0, layer_share=0),
        jp.TopTokens([[None, 9], 1, 0.25, 1, 30], KeyNorm(), head_share=0.25, layer_share=0.5),
        jp.Chain(jp.Transform(halve), jp.Threshold(-4.5, KeyNorm()), jp.TopTokens(9, SnapKV(4, 1))),
    ],
    ids=["all compete", "by head", "chain"],
)
def test_a_method_equals_the_oracle_at_once_and_as_a_retention(llm, policy):
    want, layers = oracle.run(TOKENS[:110], [(100, policy)], MODEL)
    with llm.context(TOKENS[:100]) as context:
        context.compress(policy)
        assert len({count for row in counts(context) for count in row}) > 1
        assert_logits(context.extend(TOKENS[100:110]), want[-1])
        assert_keeps(context, layers)
    [result] = engine(MODEL, retention=policy, **SIZES).generate(TOKENS[:100], greedy(5))
    oracle.assert_follows(TOKENS[:100], result.outputs[0], [(100, policy)], MODEL)


def test_layers_compete_only_for_what_they_are_not_sure_of(llm):
    def later_layers_first(tokens):
        return tokens.layer + 0.0 * tokens.positions

    with llm.context(TOKENS[:100]) as context:
        context.compress(jp.TopTokens(20, later_layers_first, head_share=0.1, layer_share=0.25))
        assert counts(context) == [[8, 2], [8, 2], [98, 2]]


def test_scores_stand_for_a_score_and_new_numbers_compile_nothing(llm):
    with llm.context(TOKENS[:100]) as full:
        scores = full.scores(KeyDiff())
        assert scores.dtype == np.float32 and full.kept[GLOBAL, :2].all()
        assert (~np.isnan(scores)).sum(axis=(1, 2)).tolist() == [200, 0, 200, 0, 200]
        compiles = []
        for share, minimum, head_share in ((0.5, 0.0, 1), (0.1, -0.05, 0.2), (0.8, 0.1, 0)):
            with full.fork() as direct, full.fork() as given, full.fork() as masked:
                direct.compress(jp.TopTokens(share, KeyDiff(), head_share=head_share))
                given.compress(jp.TopTokens(share, scores, head_share=head_share))
                np.testing.assert_array_equal(given.kept, direct.kept)
                masked.keep(scores >= minimum)
                given.compress(jp.Threshold(minimum, scores))
                assert (given.kept == direct.kept & masked.kept).all()
                assert (np.isnan(given.scores(KeyDiff()))[GLOBAL] != given.kept[GLOBAL]).all()
            compiles.append(llm.stats().compiles)
        assert compiles[0] == compiles[-1]


@pytest.mark.parametrize(
    ("act", "error", "message"),
    [
        (lambda _: jp.TopTokens(1.5, KeyNorm()), ValueError, "share must be above 0 and at most 1"),
        (lambda _: jp.TopTokens(0.0, KeyNorm()), ValueError, "share must be above 0"),
        (
            lambda _: jp.TopTokens([1, [2, np.nan]], KeyNorm()),
            ValueError,
            r"budget\[1\]\[1\] is nan",
        ),
        (lambda _: jp.TopTokens(4, KeyNorm(), layer_share=2), ValueError, "layer_share must be"),
        (lambda _: jp.Threshold(np.nan, KeyNorm()), ValueError, "minimum must be"),
        (lambda _: jp.Chain(KeyNorm()), TypeError, "each part of a Chain"),
        (lambda x: x.compress(jp.TopTokens([[1] * 3] * 5, KeyNorm())), ValueError, "2 KV heads"),
        (lambda x: x.compress(jp.TopTokens(4, np.ones((5, 4, 49)))), ValueError, r"\(5, 4, 50\)"),
        (
            lambda x: x.compress(jp.TopTokens(4, np.ones(50))),
            ValueError,
            "layers, kv_heads, tokens",
        ),
        (lambda x: x.scores(jp.scores.CriticalKV(np.ones((5, 4, 9)))), ValueError, r"\(5, 4, 50\)"),
        (
            lambda _: engine(MODEL, retention={"global": jp.Transform(halve)}),
            ValueError,
            "every layer",
        ),
        (lambda x: x.keep(np.ones(49, bool)), ValueError, "does not broadcast"),
        (lambda x: x.keep(np.arange(50)), TypeError, "must be bools"),
        (lambda x: x.keep(np.ones(50, bool)), ValueError, "token 0 in head 0 of layer 0"),
        (lambda x: x.scores(KeyNorm(), probe=[5] * 207), ValueError, "would pass max_len"),
        (lambda x: x.scores(KeyNorm(), probe=[]), ValueError, "the probe is empty"),
        (lambda x: x.scores(lambda t: t.notes), ValueError, "no method note"),
        (lambda x: x.scores(lambda t: t.probe), ValueError, "pass probe="),
        (lambda x: x.scores(jp.scores.CriticalKV(KeyNorm())), ValueError, "does not pass"),
        (lambda x: x.scores(jp.scores.KVzip()), ValueError, "tokenizer"),
        (
            lambda x: x.compress(jp.Chain(jp.TopTokens(1, KeyNorm()), jp.Transform(lambda *_: 0))),
            ValueError,
            "a transform must",
        ),
        (
            lambda _: engine(MODEL, retention=jp.TopTokens(4, np.ones((5, 4, 9)))),
            ValueError,
            "one sequence",
        ),
        (
            lambda _: engine(MODEL, retention=jp.TopTokens(4, jp.scores.KVzip(), 16)),
            ValueError,
            "prompt",
        ),
    ],
)
def test_bad_input_names_its_cause_and_changes_nothing(llm, act, error, message):
    with llm.context(TOKENS[:50]) as context:
        context.keep(np.arange(50) > 0)
        kept, logits = context.kept, context.logits
        with pytest.raises(error, match=message):
            act(context)
        np.testing.assert_array_equal(context.kept, kept)
        assert_logits(context.logits, logits)


def test_a_chain_that_fails_in_a_full_pool_loses_nothing(llm):
    """Neither context could be computed again beside the other."""
    failing = jp.Chain(jp.TopTokens(8, KeyNorm()), jp.Transform(lambda *_: 0))
    with llm.context(TOKENS[:200]) as small:
        small.keep(np.arange(200) >= 170)
        with llm.context(TOKENS[::-1]) as large, llm.context(TOKENS[1:65]):
            with pytest.raises(ValueError, match="a transform must"):
                small.compress(failing)
            assert counts(small) == [[30, 30]] * 3 and llm.stats().prefill_tokens == 520
            large.compress(jp.Chain(jp.TopTokens(200, KeyNorm()), jp.TopTokens(8, KeyNorm())))
            assert counts(large) == [[8, 8]] * 3


def test_the_picture_of_the_pages_says_what_the_heads_hold(llm):
    with llm.context(TOKENS[:100]) as context:
        context.compress(jp.TopTokens([[None, 3], 1, 9, 1, 9], KeyNorm()))
        assert "100 tokens, of which a head holds 3 to 100" in words(context._repr_html_())


@pytest.mark.slow
@pytest.mark.xla_too
def test_the_pure_form_packs_too_and_needs_no_room_beyond_its_own_pages():
    mask, driver = uneven_mask(SPEC, 128), paged(MODEL, dtype="float32", num_pages=8)
    driver.feed(0, TOKENS[:128], chunk=16)
    driver.kv, status = jax.jit(lambda kv, x: kv.compress(0, jp.Threshold(1, x)))(driver.kv, mask)
    assert status == jp.Status.OK and driver.free["global"] == 4
    want = oracle.logits(TOKENS[:160], [(128, mask)], MODEL)
    assert_logits(driver.feed(0, TOKENS[128:160], chunk=16), want[128:])


@pytest.mark.slow
@pytest.mark.parametrize(
    "policy",
    [
        jp.TopTokens(12, KeyNorm(), 16, head_share=0, layer_share=0),
        jp.Chain(jp.Threshold(-7, KeyNorm(), 64, recent=4), jp.Transform(halve, 64)),
    ],
    ids=["budget", "chain"],
)
def test_at_an_interval_a_sequence_outgrows_its_pool(policy):
    llm = engine(MODEL, retention=policy, num_pages={"sliding": 8, "global": 7}, max_len=256)
    [result] = llm.generate(TOKENS[:150], greedy(12))
    every = policy.steps[0].interval
    edits = [(length, policy) for length in range(every, 163, every)]
    oracle.assert_follows(TOKENS[:150], result.outputs[0], edits, MODEL)
    assert_no_page_lost(llm)
