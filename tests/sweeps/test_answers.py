"""A sweep's lines against the oracle, the work that they share, and failures."""

import contextlib

import jax
import numpy as np
import pytest

import jaxpaged as jp
from jaxpaged.sweeps.variants import variants_of
from tests.kernels.backends import slow
from tests.kernels.rounding import rounded
from tests.methods import oracle
from tests.support import spy_on, tiny
from tests.sweeps.helpers import KEY_DIFF, SIZES, row
from tests.text.test_text import BOS, EOS

ROWS = [row(0), row(1, "And where?"), row(0, "Why not?")]
PAGE_BYTES = sum(2 * 16 * x.kv_heads * x.head_dim * 4 for x in tiny("llama").kv_spec.layers)


def byte_ids(text):
    return [2 + x for x in text.encode()]


def prompt_of(x):
    """The template has a start token, the user's text, and a colon."""
    return [BOS, *byte_ids(x["context"])], byte_ids(f"{x['question']}:{x['answer_prefix']}")


def oracle_reply(llm, x, method, see_question=False, **options):
    context, question = prompt_of(x)
    edits = [(len(context) + (len(question) - 1) * see_question, method)] if method else []
    reply = []
    while len(reply) < x["max_new_tokens"] and EOS not in reply:
        logits = oracle.logits(context + question + reply, edits, tiny("llama"), **options)
        reply.append(int(logits[-1].argmax()))
    return llm.tokenizer.decode(reply)


@pytest.mark.slow
@pytest.mark.parametrize("see_question", [False, True])
def test_each_line_has_the_oracles_reply_and_the_bytes_of_its_pages(llm, see_question):
    scores = {"diff": jp.scores.KeyDiff(), "snap": jp.scores.SnapKV(8)}
    methods = {name: lambda keep, x=x: jp.TopTokens(keep, x) for name, x in scores.items()}
    lines = jp.sweep(llm, methods, [0.25, 48], ROWS, see_question=see_question).lines
    variants = [("full cache", 1), ("diff", 0.25), ("diff", 48), ("snap", 0.25), ("snap", 48)]
    assert [(x["row"], x["method"], x["keep"]) for x in lines] == [
        (number, *variant) for number in range(3) for variant in variants
    ]
    for line in lines:
        method = methods.get(line["method"], lambda _: None)(line["keep"])
        want = oracle_reply(llm, ROWS[line["row"]], method, see_question)
        assert line["prediction"] == want, line
        assert line["score"] == (("a" in want.lower()) + ("e" in want.lower())) / 2
    end = 88 if see_question else 81  # The kept tokens end where the sequence does.
    pages = [6 - (end - kept) // 16 for kept in (end, end // 4, 48, end // 4, 48)]
    assert [x["nbytes"] / PAGE_BYTES for x in lines[:5]] == pages
    assert len({x["prediction"] for x in lines}) > 6


@pytest.mark.parametrize("kv_dtypes", [[], slow(["int4"])])
def test_loss_and_kl_are_the_oracles_means_over_the_answer(llm, kv_dtypes):
    x = row(question=" so", answer_prefix="", answer=[" it goes"], task="loss", max_new_tokens=0)
    context = llm.encode(x["context"])
    tokens = context + byte_ids(" so it goes")
    edits = [[], [(len(context), jp.TopTokens(0.25, jp.scores.KeyDiff()))]]
    stores = [np.float32] + [lambda x: rounded(x, "int4")] * len(kv_dtypes)
    wanted = [
        np.log(oracle.softmax(oracle.logits(tokens, edit, tiny("llama"), store=store), True))[-9:-1]
        for store in stores
        for edit in edits
    ]
    result = jp.sweep(llm, {"diff": KEY_DIFF}, 0.25, [x], kv_dtypes=kv_dtypes)
    for line, logprobs in zip(result.lines, wanted, strict=True):
        assert line["score"] == pytest.approx(-logprobs[np.arange(8), tokens[-8:]].mean(), abs=1e-3)
        kl = (np.exp(wanted[0]) * (wanted[0] - logprobs)).sum(axis=1).mean()
        assert line["kl"] == pytest.approx(kl, abs=1e-3)
    assert [x["kl"] for x in result.table] == [x["kl"] for x in result.lines]
    assert f"{result.lines[-1]['kl']:.3g}" in repr(result)
    assert result.plot().axes[1].get_title() == "KL from the full cache"
    for plain, narrow in zip(result.lines, result.lines[2:], strict=False):
        assert narrow["method"] == f"{plain['method']} in int4"
        assert narrow["nbytes"] == plain["nbytes"] * (16 + 4) / (32 * 4)


@pytest.mark.slow
def test_a_context_is_computed_once_and_a_score_once_for_all_budgets(llm, monkeypatch):
    calls, steps = [], spy_on(monkeypatch, "decode")

    def counted(tokens):
        jax.debug.callback(lambda: calls.append(1))
        return tokens.attention(4).sum(axis=(0, 1)) + 0 * tokens.positions

    before, rows = llm.stats(), [row(0, max_new_tokens=20), row(0, "Why?", max_new_tokens=20)]
    result = jp.sweep(llm, lambda keep: jp.TopTokens(keep, counted), [0.5, 0.25, 0.1], rows)
    jax.effects_barrier()
    context, question = map(len, prompt_of(rows[0]))
    assert (result.failed, len(calls)) == (0, len(tiny("llama").kv_spec.layers))
    assert llm.stats().prefill_tokens - before.prefill_tokens == context + 8 * question
    assert 0 < steps.calls <= 2 * 20  # Eight replies of 20, four at a time.


@pytest.mark.slow
def test_a_method_that_acts_during_the_reply_runs_on_its_own_engine(llm):
    method = jp.TopTokens(24, jp.scores.KeyDiff(), interval=32)
    lines = jp.sweep(llm, {"rolling": method}, 0.5, ROWS[:2]).lines
    for line, x in zip(lines[1::2], ROWS, strict=False):
        assert (line["method"], line["keep"]) == ("rolling", None)
        assert line["prediction"] == oracle_reply(llm, x, None, retention=method)
        assert line["nbytes"] < lines[0]["nbytes"]


@pytest.mark.slow
def test_pools_with_no_room_for_a_copy_give_the_same_lines(llm, byte_model):
    with (
        contextlib.closing(jp.LLM(byte_model, **SIZES | {"num_pages": 8, "max_len": 128})) as tight,
        pytest.warns(UserWarning, match="no room for a copy"),
    ):
        lines = jp.sweep(tight, KEY_DIFF, 0.75, ROWS[:1]).lines
    assert lines == jp.sweep(llm, KEY_DIFF, 0.75, ROWS[:1]).lines


def test_one_rows_failure_stops_no_other(llm):
    rows = [row(0), row() | {"context": "x" * 70}, row(2, "?" * 300), row(3)]
    with pytest.warns(UserWarning, match="row 2 has 389 tokens with its reply, but max_len is 256"):
        result = jp.sweep(llm, {"fussy": jp.Transform(fussy)}, 0.5, rows)
    failed = {(x["row"], x["method"]): x["error"] for x in result.lines if x["score"] is None}
    assert list(failed) == [(1, "fussy"), (2, "full cache"), (2, "fussy")]
    assert "too short for me" in failed[1, "fussy"]
    assert (len(result.lines), result.failed) == (8, 3)
    assert "(2 failed)" in repr(result)


@pytest.mark.slow
def test_a_score_that_fails_as_tokens_pass_fails_alone(llm):
    class Broken:
        def note(self, chunk):
            shape = jax.ShapeDtypeStruct(chunk.keys.shape[:2], "float32")
            return jax.pure_callback(lambda _: 1 / 0, shape, chunk.keys)

        def __call__(self, tokens):
            return tokens.notes

    with pytest.warns(UserWarning, match="a method failed on them"):
        lines = jp.sweep(llm, [jp.TopTokens(8, Broken()), KEY_DIFF], 0.5, ROWS[:1]).lines
    assert "division by zero" in lines.pop(1)["error"]
    assert lines == jp.sweep(llm, KEY_DIFF, 0.5, ROWS[:1]).lines


def test_a_keep_of_1_is_a_share_unless_the_method_takes_only_counts():
    _, share, count = variants_of([KEY_DIFF, "Quest(keep)"], [1])
    assert (repr(share.policy.budget), count.policy) == ("1.0", jp.Quest(1))


def fussy(layer, keys, values):
    if len(keys) == 71:
        raise KeyError("too short for me")
    return keys, values


@pytest.mark.parametrize(
    ("methods", "keeps", "message"),
    [
        ("TopTokens(keep, ", 0.5, "is not a policy"),
        ("TopTokens(keep, Snap())", 0.5, "'Snap' is not module:name"),
        ("TopTokens(keep, nowhere:score)", 0.5, "cannot import nowhere:score"),
        (KEY_DIFF, 1.5, "cannot be made.*budget"),
        (KEY_DIFF, [], "there is no keep"),
        (KEY_DIFF, float("nan"), "keep"),
        (jp.scores.KeyNorm(), 0.5, r"write TopTokens\(keep, score\)"),
        (lambda keep: jp.TopTokens(keep, lambda tokens: tokens.keys), 0.5, "must return an array"),
        ("TopTokens(keep, KVzip())", 0.5, "its probe of .* but max_len is 256"),
        ({"full cache": KEY_DIFF}, 0.5, "always runs too"),
    ],
)
def test_a_bad_method_is_refused_before_any_work(llm, methods, keeps, message):
    before = llm.stats().prefill_tokens
    with pytest.raises(ValueError, match=message):
        jp.sweep(llm, methods, keeps, [row() | {"context": "x" * 200}])
    assert llm.stats().prefill_tokens == before


def test_an_engine_with_no_full_cache_is_refused(byte_model):
    with pytest.raises(ValueError, match="give that as one of the methods"):
        jp.sweep(jp.LLM(byte_model, **SIZES, retention=jp.SinkWindow(4, 32)), KEY_DIFF, 0.5, ROWS)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:some contexts are computed again")
def test_a_loss_keeps_its_score_where_the_full_cache_has_no_room(llm, byte_model):
    x = row(
        question=" so", answer_prefix="", answer=[" it goes" * 3], task="loss", max_new_tokens=0
    )
    _, want = jp.sweep(llm, KEY_DIFF, 0.25, [x]).lines
    _, got = jp.sweep(jp.LLM(byte_model, **SIZES | {"num_pages": 7}), KEY_DIFF, 0.25, [x]).lines
    assert [got["score"], got["kl"]] == pytest.approx([want["score"], want["kl"]], abs=1e-3)
    with pytest.warns(UserWarning, match="some losses have no KL"):
        result = jp.sweep(jp.LLM(byte_model, **SIZES | {"num_pages": 6}), KEY_DIFF, 0.25, [x])
    assert result.lines[1]["score"] == pytest.approx(want["score"], abs=1e-3)
    assert result.table[1]["kl"] is None


@pytest.mark.long
def test_quests_bytes_include_its_bounds(llm):
    full, quest = jp.sweep(llm, [jp.Quest(2, dense_layers=0)], 1, [row()]).lines
    assert quest["nbytes"] == full["nbytes"] * 17 / 16


def test_a_format_that_the_backend_cannot_take_is_refused_before_any_trial(byte_model):
    llm = jp.LLM(byte_model, **SIZES | {"dtype": "bfloat16"}, backend="interpret")
    with pytest.raises(ValueError, match="cannot read int4 pools at head dim 32"):
        jp.sweep(llm, [], 1, [row()], kv_dtypes=iter(["int8", "int4"]))
