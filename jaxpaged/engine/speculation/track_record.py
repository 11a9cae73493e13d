"""How well one reply's guesses have done lately."""

import dataclasses
from typing import NamedTuple

_MEMORY = 0.9  # What each earlier outcome still weighs when another comes.
# The share of a reply's time that trials take: after one that was right, and after many wrong ones.
_MOST_FOR_TRIALS, _LEAST_FOR_TRIALS = 0.03, 0.0025
_BACKOFF = 3  # Each wrong one divides the share by this.


class _Trial(NamedTuple):
    position: int
    token: int


@dataclasses.dataclass
class TrackRecord:
    """Estimates the chance that a reply's next guess is right, from counts that fade.

    While a reply is not worth guessing for, it has *trials*: single guesses that no step verifies,
    and that are only compared with the token which comes anyway.
    """

    right: float = 0.75  # A new reply gets the benefit of the doubt.
    wrong: float = 0.25
    had_guess: bool = True  # Whether the drafter gave anything when it was last asked.
    overflowed_at: int = 0  # A length at which a guess may have spoiled the logits.
    last_trial: int = 0  # The position that the last trial guessed.
    _share: float = _MOST_FOR_TRIALS * _BACKOFF
    _trial: _Trial | None = None

    @property
    def chance(self) -> float:
        return self.right / (self.right + self.wrong) if self.had_guess else 0

    def count(self, is_right: bool) -> None:
        self.right = _MEMORY * self.right + is_right
        self.wrong = _MEMORY * self.wrong + (not is_right)
        if is_right:
            self._share = _MOST_FOR_TRIALS

    def is_due_for_trial(self, length: int, cost: float) -> bool:
        """Takes the ``cost`` of a guess, as a share of a step's time."""
        return (length - self.last_trial) * self._share >= cost

    def begin_trial(self, position: int, guesses: list[int]) -> None:
        """Notes a guess, if there is one. It counts against later trials until it proves right."""
        self._trial = _Trial(position, guesses[0]) if guesses else None
        self.last_trial, self._share = position, max(self._share / _BACKOFF, _LEAST_FOR_TRIALS)

    def end_trial(self, token_ids: list[int]) -> None:
        """Counts the last trial, once its token has been drawn."""
        if self._trial and self._trial.position < len(token_ids):
            self.count(token_ids[self._trial.position] == self._trial.token)
            self._trial = None
