"""How well one reply's guesses have done lately."""

import dataclasses
from typing import NamedTuple

_MEMORY = 0.9  # What each earlier outcome still weighs when another comes.
_BACKOFF = 3
# Trials that keep failing come so seldom that their guesses take this share of a reply's time.
_TRIAL_SHARE = 0.0025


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
    next_trial: int = 0  # The length from which another trial is due.
    _gap: int = 1
    _trial: _Trial | None = None

    @property
    def chance(self) -> float:
        return self.right / (self.right + self.wrong) if self.had_guess else 0

    def count(self, is_right: bool) -> None:
        self.right = _MEMORY * self.right + is_right
        self.wrong = _MEMORY * self.wrong + (not is_right)
        if is_right:
            self.next_trial, self._gap = 0, 1

    def begin_trial(self, position: int, guesses: list[int], cost: float) -> None:
        """Notes a guess, if there is one. Until one is right, the gap between trials grows."""
        self._trial = _Trial(position, guesses[0]) if guesses else None
        self.next_trial = position + self._gap
        self._gap = min(_BACKOFF * self._gap, max(round(cost / _TRIAL_SHARE), 1))

    def end_trial(self, token_ids: list[int]) -> None:
        """Counts the last trial, once its token has been drawn."""
        if self._trial and self._trial.position < len(token_ids):
            self.count(token_ids[self._trial.position] == self._trial.token)
            self._trial = None
