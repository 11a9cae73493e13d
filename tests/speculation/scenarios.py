"""Runs the same work on an engine that guesses, and on one that does not."""

import contextlib
from unittest import mock

import numpy as np

import jaxpaged as jp
from jaxpaged.engine.speculation.track_record import TrackRecord
from tests.support import assert_no_page_lost, engine, ids

PROMPTS = [ids(0, 37), ids(1, 5), ids(2, 62)]
GREEDY = jp.SamplingParams(temperature=0, max_tokens=45, ignore_eos=True, logprobs=2)
SEEDED = jp.SamplingParams(temperature=1.5, top_k=40, seed=7, max_tokens=45, ignore_eos=True)


class Seer:
    """A drafter that knows some replies. Each of its guesses is right with ``chance``."""

    def __init__(self, chance=1.0):
        self.chance, self.known, self.asked = chance, [], []
        self._random = np.random.default_rng(0)

    def learn(self, results):
        self.known += [x.prompt_token_ids + y.token_ids for x in results for y in x.outputs]

    def __call__(self, token_ids, most):
        self.asked.append((len(token_ids), most))
        length = len(token_ids)
        whole = next((x for x in reversed(self.known) if x[:length] == token_ids), [])
        right = (whole[length:] + [3] * most)[:most]  # It guesses on past a reply's end.
        return [x if self._random.random() < self.chance else (x + 1) % 256 for x in right]


@contextlib.contextmanager
def never_discouraged():
    """Makes engines guess as if every guess had been right, so that wrong ones keep coming."""
    with mock.patch.object(TrackRecord, "chance", 1.0):
        yield


class Twins:
    """Two engines with the same settings, of which one has a ``Seer``."""

    def __init__(self, model=None, chance=0.7, **options):
        self.seer = Seer(chance)
        self.plain = engine(model, **options)
        self.guessing = engine(model, speculate=self.seer, **options)

    def run(self, work, atol=1e-3):
        """Checks that ``work(llm)`` gives the same outputs on both, and returns them."""
        self.seer.learn(want := work(self.plain))
        before = self.guessing.stats().drafted_tokens
        with never_discouraged():
            got = work(self.guessing)
        assert_same_replies(got, want, atol)
        assert self.guessing.stats().drafted_tokens > before
        return got

    def generate(self, prompts, params, atol=1e-3):
        return self.run(lambda llm: llm.generate(prompts, params), atol)

    def assert_some_were_right_and_no_page_lost(self):
        stats = self.guessing.stats()
        assert 0 < stats.accepted_tokens < stats.drafted_tokens
        assert_no_page_lost(self.guessing)


def assert_same_replies(got, want, atol=1e-3):
    for result, expected in zip(got, want, strict=True):
        for x, y in zip(result.outputs, expected.outputs, strict=True):
            assert (x.token_ids, x.finish_reason) == (y.token_ids, y.finish_reason)
            assert (x.text, x.message) == (y.text, y.message)
            np.testing.assert_allclose(x.logprobs, y.logprobs, rtol=0, atol=atol)
            for top, other in zip(x.top_logprobs or (), y.top_logprobs or (), strict=True):
                assert list(top) == list(other)
                np.testing.assert_allclose([*top.values()], [*other.values()], rtol=0, atol=atol)
