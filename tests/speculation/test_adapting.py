"""The engine guesses less as guesses fail, or as its steps fill."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxpaged.engine.speculation.guess_counts import Costs, Prospect, guess_counts
from tests.speculation.scenarios import PROMPTS, Seer, Twins
from tests.support import engine, greedy, ids, spy_on

COSTS = Costs(weights=8, overhead=2, draft=0, most_tokens=16)


def rate(prospects, counts, costs):
    """The tokens that a step is expected to give, over its time."""
    gain = sum(
        x.chance**nth for x, n in zip(prospects, counts, strict=True) for nth in range(n + 1)
    )
    drafting = costs.draft * (costs.weights * max(counts) + sum(counts))
    time = costs.weights + len(counts) + sum(counts) + costs.overhead * any(counts)
    return gain / (time + drafting)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.builds(Prospect, st.floats(0, 1), st.integers(0, 6)), min_size=1, max_size=3))
def test_no_other_counts_give_more_tokens_in_the_same_time(prospects):
    every = itertools.product(*(range(x.most + 1) for x in prospects))
    possible = [list(x) for x in every if len(x) + sum(x) <= COSTS.most_tokens]
    assert (counts := guess_counts(prospects, len(prospects), COSTS)) in possible
    best = max(rate(prospects, x, COSTS) for x in possible)
    assert rate(prospects, counts, COSTS) == pytest.approx(best)


@pytest.mark.parametrize("chance", [0.2, 0.5, 0.8, 0.95])
def test_a_costly_draft_makes_fewer_guesses(chance):
    prospects, costs = [Prospect(chance, 8)], COSTS._replace(draft=0.2)
    best = max(range(9), key=lambda count: rate(prospects, [count], costs))
    assert guess_counts(prospects, 1, costs) == [best] <= guess_counts(prospects, 1, COSTS)


def test_it_gives_up_on_wrong_guesses_and_takes_up_right_ones_again(monkeypatch):
    twins, prompt = Twins(chance=0), PROMPTS[1]
    twins.seer.learn(twins.plain.generate(prompt, greedy(240)))
    llm, halfway = twins.guessing, {}
    decode = spy_on(monkeypatch, "decode")

    def note(gain):
        if len(tokens := gain.outputs[0].token_ids + halfway.get("tokens", [])) == 120:
            halfway.update(stats=llm.stats(), asked=len(twins.seer.asked), plain=decode.calls)
            twins.seer.chance = 1
        halfway["tokens"] = tokens

    llm.submit(prompt, greedy(240), on_update=note).result()
    assert halfway["stats"].drafted_tokens < 12 and halfway["plain"] > 110
    assert halfway["asked"] < 40
    assert llm.stats().accepted_tokens > 80


def test_a_reply_with_no_guesses_still_runs_ahead(monkeypatch):
    llm = engine(speculate=lambda token_ids, most: [])
    scheduled = []
    schedule = llm._engine._scheduler.schedule
    monkeypatch.setattr(
        llm._engine._scheduler, "schedule", lambda: scheduled.append(1) or schedule()
    )
    llm.generate(PROMPTS[1], greedy(50))
    assert len(scheduled) < 5 and llm.stats().drafted_tokens == 0


@pytest.mark.slow
def test_guesses_give_way_as_the_batch_fills():
    options = {"max_seqs": 16, "num_pages": 96, "chunk_size": 64}
    plain, seer = engine(**options), Seer()
    llm, deepest = engine(speculate=seer, **options), []
    for rows in (1, 4, 16):
        prompts = [ids(seed, 4) for seed in range(rows)]
        seer.learn(plain.generate(prompts, greedy(60)))
        seer.asked.clear()
        llm.generate(prompts, greedy(60))
        deepest.append(max((most for length, most in seer.asked if length < 30), default=0))
    assert deepest == [8, 3, 0]

    seer.asked.clear()  # Here a step has room for one guess, which would not pay even if right.
    llm.generate(prompts[:15], greedy(60))
    assert not seer.asked
