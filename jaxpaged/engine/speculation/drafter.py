"""What the engine asks of a source of guesses."""

import sys
from collections.abc import Iterator
from typing import NamedTuple

from jax.stages import Lowered

from jaxpaged.sampling.state import Sample


class DraftRequest(NamedTuple):
    """One reply whose next tokens are to be guessed."""

    token_ids: list[int]  # A copy of its prompt and its tokens so far.
    most: int
    sample: Sample  # How its tokens are drawn. A drafter must not change it.
    salt: str | None  # Its part of the prefix cache.


# Guesses, of which there may be none; the request's own error; or None for "ask me again".
Answer = list[int] | Exception | None


class Drafter:
    """A source of guesses. This one has none, and stands for ``speculate=None``."""

    most_guesses = 0  # For one reply in one step.
    cost = 0.0  # The time that it takes for one guess, as a share of one of the model's steps.
    weight_bytes = 0

    def guess(self, requests: list[DraftRequest]) -> list[Answer]:
        """Returns up to ``most`` ids in the vocabulary for each request."""
        return [[] for _ in requests]

    def room(self, replies: int) -> int:
        """Returns how many tokens that many replies may have in all, for it to follow them."""
        return sys.maxsize

    def warmup(self) -> Iterator[Lowered | None]:
        """Runs its programs once, as ``Engine.warmup`` does."""
        return iter(())

    def sleep(self) -> None:
        """Gives back any pools."""

    def wake(self) -> None:
        """Allocates them again."""

    def clear_cache(self) -> None:
        """Forgets the sequences that it has seen."""
