"""Stop strings, and the text that is held back for them."""

import random
import sys
from types import SimpleNamespace

import pytest

from jaxpaged.text.detokenizer import Detokenizer
from tests.text.test_text import BYTES, EMOJI, PIECES, byte_ids

# A stream whose tokens are their own text.
VERBATIM = SimpleNamespace(push=str, flush=str)


def naive(pushes, stops):
    """After each push: whether it stopped, the text, and the part of it that has settled."""
    text = ""
    for piece, may_stop in pushes:
        before, text = len(text), text + piece
        spans = [(i, j) for j in range(before + 1, len(text) + 1) for i in range(j)]
        if may_stop and (starts := [i for i, j in spans if text[i:j] in stops]):
            yield True, text[: min(starts)], text[: min(starts)]
            return
        beginnings = {stop[:length] for stop in stops for length in range(len(stop))} | {""}
        settled = min(i for i in range(len(text) + 1) if text[i:] in beginnings)
        yield False, text, text[:settled]


@pytest.mark.parametrize("letters", ["ab", "abc", "a語😀\0"])
def test_random_replies_match_a_naive_search(letters):
    rng = random.Random(0)

    def word(least, most):
        return "".join(rng.choices(letters, k=rng.randint(least, most)))

    outcomes = set()
    for _ in range(1000):
        stops = [word(1, 7) for _ in range(rng.randint(0, 6))]
        pushes = [(word(0, 4), rng.random() < 0.6) for _ in range(12)]
        detokenizer, taken = Detokenizer(VERBATIM, stops), ""
        for push, (stopped, text, settled) in zip(pushes, naive(pushes, stops), strict=False):
            assert (detokenizer.push(*push), detokenizer.text) == (stopped, text)
            if rng.random() < 0.7:
                assert (taken := taken + detokenizer.take()) == settled
        detokenizer.close()
        assert taken + detokenizer.take() == detokenizer.text == text
        outcomes.add(stopped)
    assert outcomes == {True, False}


def test_a_stop_string_that_is_split_inside_a_character():
    detokenizer = Detokenizer(PIECES.stream(), ["b😀"])
    seen = [(detokenizer.push(x), detokenizer.take()) for x in byte_ids("a😀b😀".encode())]
    assert seen == [(False, x) for x in ("a", "", "", "", "😀", "", "", "", "")] + [(True, "")]


@pytest.mark.parametrize(("stop", "text"), [("abc", "ab\ufffd"), ("b\ufffd", "a")])
def test_closing_adds_an_unfinished_character_and_nothing_follows(stop, text):
    detokenizer = Detokenizer(BYTES.stream(), [stop])
    assert not any(map(detokenizer.push, byte_ids(b"ab" + EMOJI[:2])))
    detokenizer.close()
    assert not detokenizer.push(*byte_ids(b"c"))
    detokenizer.close()
    assert (detokenizer.take(), detokenizer.take(), detokenizer.text) == (text, "", text)


def calls_made_by(function):
    """Of Python's functions and of built-in ones."""
    count = 0

    def note(frame, event, arg):
        nonlocal count
        count += event in ("call", "c_call")

    before = sys.getprofile()
    sys.setprofile(note)
    try:
        function()
    finally:
        sys.setprofile(before)
    return count


NOISE = "".join(random.Random(0).choices("abc", k=5000))


@pytest.mark.parametrize(
    ("reply", "stops"),
    [
        (NOISE, [f"{i:04}" * 1024 for i in range(256)]),
        ("a" * 5000, ["a" * 4093 + f"{i:03}" for i in range(256)]),
        (NOISE, [NOISE[i : i + 4095] + "!" for i in range(256)]),
    ],
    ids=["never begun", "always nearly complete", "each begun in turn"],
)
def test_a_character_costs_a_few_calls_under_the_most_and_longest_stops(reply, stops):
    detokenizer, pieces = Detokenizer(VERBATIM, stops), []

    def stream():
        for character in reply:
            detokenizer.push(character)
            pieces.append(detokenizer.take())
        detokenizer.close()

    assert calls_made_by(stream) < 40 * len(reply)
    assert "".join(pieces) + detokenizer.take() == reply


def test_the_samples_of_a_request_share_the_work_on_its_stops():
    stops = [f"{i:04}" * 1024 for i in range(256)]
    assert calls_made_by(lambda: [Detokenizer(VERBATIM, stops) for _ in range(1000)]) < 5 * 1000
