"""How many guesses each row of a step gets.

It goes by counts and never by the clock, since every host of a mesh must schedule alike.
"""

import heapq
from typing import NamedTuple


class Costs(NamedTuple):
    """A step's time, in units of what one more token adds to it."""

    weights: int  # Reading the weights, which a step does once.
    overhead: int  # What a step with guesses takes beside their tokens.
    draft: float  # A step of the drafter, as a share of one of the model's.
    most_tokens: int  # Of a step that has guesses.


class Prospect(NamedTuple):
    """What a row may gain."""

    chance: float  # That a guess is right, if those before it are.
    most: int


def guess_counts(prospects: list[Prospect], tokens: int, costs: Costs) -> list[int]:
    """Returns the counts that give the most tokens in a given time, for a step of these rows.

    A row's nth guess gains a token with its chance to the nth power. The likeliest guesses are
    added one by one, and the best point along the way is kept. ``tokens`` is the step's size
    without them.
    """
    candidates = (
        (x.chance**nth, -nth, -row)
        for row, x in enumerate(prospects)
        for nth in range(1, x.most + 1)
    )
    likeliest = heapq.nlargest(max(costs.most_tokens - tokens, 0), candidates)
    gain, time = float(len(prospects)), float(costs.weights + tokens)
    best_rate, num_best, draft_steps = gain / time, 0, 0
    time += costs.overhead
    for number, (chance, minus_nth, _) in enumerate(likeliest, 1):
        gain, time = gain + chance, time + 1 + costs.draft
        if -minus_nth > draft_steps:  # Each of the drafter's steps serves all rows.
            draft_steps, time = -minus_nth, time + costs.draft * costs.weights
        if gain / time > best_rate:
            best_rate, num_best = gain / time, number
    counts = [0] * len(prospects)
    for _, _, minus_row in likeliest[:num_best]:
        counts[-minus_row] += 1
    return counts
