"""A past that cannot be used is refused by name, and no page is lost."""

import jax
import numpy as np
import pytest

import jaxpaged as jp
from tests.pasts.helpers import LENGTH, whole, with_slots
from tests.support import assert_no_page_lost, engine, greedy, ids, tiny

MODEL = tiny()


def changed(field, change, layer=0):
    past = whole(MODEL)
    by_layer = getattr(past, field)
    return past.replace(**{field: by_layer | {layer: change(by_layer[min(by_layer)])}})


def longer(length):
    """A whole past of that many tokens."""
    past = with_slots(whole(MODEL), lambda _, x: np.resize(x, (length, *x.shape[1:])))
    return past.replace(positions=dict.fromkeys(past.keys, np.arange(length)), length=length)


FAULTS = {
    r"keys\[0\] has the shape \(70, 2, 3\)": lambda: changed("keys", lambda x: x[..., :3]),
    r"values\[0\] has the shape \(5,": lambda: changed("values", lambda x: x[:5]),
    r"bias\[0\] has the shape \(70,\)": lambda: changed("bias", lambda x: x[:, 0]),
    r"positions\[0\] has the shape \(69,\)": lambda: changed("positions", lambda x: x[1:]),
    r"keys has layers \[99\]": lambda: changed("keys", lambda x: x, 99),
    r"values lacks layers \[0,": lambda: whole(MODEL).replace(values={}),
    r"keys must be a dict": lambda: whole(MODEL).replace(keys=[]),
    r"keys\[0\] must be floats": lambda: changed("keys", lambda x: x.astype(int)),
    r"keys\[0\] has NaN": lambda: changed("keys", lambda x: np.where(x == x.min(), np.nan, x)),
    r"values\[0\] has an infinity": lambda: changed("values", lambda x: x - np.inf),
    r"bias\[0\] has NaN": lambda: changed("bias", lambda x: x * np.nan),
    r"bias\[0\] has an infinity": lambda: changed("bias", lambda x: x + np.inf),
    r"positions\[0\] is -1 in a filled slot": lambda: changed("positions", lambda x: x - 1),
    r"below its length, which is 9": lambda: whole(MODEL).replace(length=9),
    r"length must be an integer": lambda: whole(MODEL).replace(length=70.0),
    r"another geometry: it has 2 layers": lambda: whole(MODEL).replace(
        layers=MODEL.kv_spec.layers[:2]
    ),
    r"another geometry: in layer 0, its window is 8": lambda: whole(MODEL).replace(
        layers=tiny(sliding_window=8).kv_spec.layers
    ),
    r"layers must be a tuple": lambda: whole(MODEL).replace(layers=MODEL.kv_spec),
    r"must be a jp\.Past": lambda: whole(MODEL).keys,
}


def test_every_taker_refuses_a_malformed_past():
    llm, sound = engine(), whole(MODEL)
    for cause, make in FAULTS.items():
        for take in (
            lambda x: llm.context([5], past=x),
            lambda x: jp.forward(MODEL, [5], x),
            lambda x: jp.logprobs(MODEL, [[5, 6]], [2], past=x),
            lambda x: jp.Past.concat([sound, x]),
        ):
            with pytest.raises((TypeError, ValueError), match=cause):
                take(make())
    assert_no_page_lost(llm)


def test_other_arguments_are_refused():
    llm, past = engine(), whole(MODEL)
    far = past.replace(length=MODEL.kv_spec.max_positions - 1)
    for call, cause in [
        (lambda: llm.context([], past=past), "the prompt is empty"),
        (lambda: llm.context(llm.context([5]), past=past), "followed by text or ids"),
        (lambda: jax.jit(lambda x: llm.context([5], past=x))(past), r"use jp\.forward"),
        (
            lambda: llm.context([5], past=changed("positions", lambda x: x // 2 + 35)),
            "same position",
        ),
        (lambda: jp.forward(MODEL, [5], capture=["keys"]), "one of hidden, queries, attention"),
        (lambda: jp.forward(MODEL, [[5]]), "flat list"),
        (lambda: jp.forward(MODEL, [9999]), "outside the vocabulary"),
        (lambda: jp.forward(MODEL, [5, 6], far), "positions that the model knows"),
        (lambda: jp.Past.concat([]), "at least one"),
        (lambda: jp.Past.concat([past.replace(layers=None)]), "needs the model's RoPE"),
    ]:
        with pytest.raises((TypeError, ValueError), match=cause):
            call()
    assert_no_page_lost(llm)


@pytest.mark.slow
def test_one_that_does_not_fit_is_refused():
    llm = engine(max_len=400)
    with pytest.raises(ValueError, match="the past has 401 tokens, but max_len is 400"):
        llm.context([5], past=longer(401))
    with pytest.raises(jp.OutOfPages, match="the past needs 25 global pages, and the pool has 24"):
        llm.context([5], past=longer(390))
    with pytest.raises(jp.OutOfPages, match="counting its past, has 390 tokens"):
        llm.context(ids(0, 20), past=longer(370))
    with llm.context(ids(0, 330)) as other:
        with pytest.raises(jp.OutOfPages, match=r"the past needs .*5 global.* 1 contexts open"):
            llm.context([5], past=whole(MODEL))
        assert len(other.generate(greedy(2)).token_ids) == 2
    assert_no_page_lost(llm)


@pytest.mark.long
@pytest.mark.parametrize(
    ("options", "past", "cause"),
    [
        (
            {"retention": jp.TopTokens(8, jp.scores.KeyNorm(), 16)},
            lambda: longer(200),
            "leaves room",
        ),
        ({"retention": {"global": jp.SinkWindow(4, 16, 16)}}, lambda: longer(200), "leaves room"),
        (
            {"kv_dtype": "float16"},
            lambda: changed("keys", lambda x: x * 1e6),
            "too large for pools",
        ),
    ],
)
def test_one_that_the_retention_or_the_format_cannot_hold_is_refused(options, past, cause):
    llm = engine(**options)
    with pytest.raises(ValueError, match=cause):
        llm.context([5], past=past())
    assert_no_page_lost(llm)


@pytest.mark.long
def test_a_reply_ends_where_a_surplus_of_keys_fills_its_row():
    model = tiny("llama")
    llm, past = engine(model, num_pages=24, max_len=160), whole(model)
    with llm.context([5], past=with_slots(past, lambda _, x: np.concatenate([x, x]))) as context:
        reply = context.generate(greedy(100))
        assert reply.finish_reason == "length" and 0 < len(reply.token_ids) < 160 - 2 * LENGTH
