"""Guesses by copying what followed the same tokens earlier in the sequence."""

import dataclasses
import itertools

import numpy as np

from jaxpaged import validate
from jaxpaged.engine import MOST_GUESSES

_SHORTEST_MATCH, _LONGEST_MATCH = 2, 32  # In tokens.


@dataclasses.dataclass(frozen=True)
class NGram:
    """Guesses that a reply goes on as its last tokens did earlier, for ``LLM(speculate=...)``.

    It suits replies that quote or edit their prompts. Of the places that match two tokens or more,
    it takes the longest match, and then the latest.

    Args:
        tokens: The most guesses for one reply in one step.
    """

    tokens: int = 8

    def __post_init__(self) -> None:
        validate.integer("tokens", self.tokens, most=MOST_GUESSES)

    def __call__(self, token_ids: list[int], most: int) -> list[int]:
        """Returns up to ``most`` guesses at what follows ``token_ids``."""
        ids = np.fromiter(token_ids, np.int32, len(token_ids))
        ends, matched = np.flatnonzero(ids[:-1] == ids[-1:]), 1
        while matched < min(_LONGEST_MATCH, len(ids)):
            long_enough = ends[ends >= matched]
            longer = long_enough[ids[long_enough - matched] == ids[-1 - matched]]
            if not longer.size:
                break
            ends, matched = longer, matched + 1
        if matched < _SHORTEST_MATCH:
            return []
        count = min(most, self.tokens)
        # Where the copy runs into the end, the text is going round in a loop.
        following = itertools.cycle(ids[ends[-1] + 1 :][:count].tolist())
        return list(itertools.islice(following, count))
