"""What ``logit_bias``, the penalties and ``min_tokens`` do to one reply's next logits."""

import collections
import copy
from collections.abc import Collection, Sequence

import numpy as np

from jaxpaged.sampling.params import SamplingParams
from jaxpaged.validate import INT32_MAX

_HUGE = 1e30  # Settings are clipped to this, so that float32 holds them.


def has_penalty(params: SamplingParams) -> bool:
    return any((params.repetition_penalty != 1, params.presence_penalty, params.frequency_penalty))


class Penalties:
    """A table with a column for each token whose logit changes. A new token updates one column.

    A column's ``terms`` are a bias to add, then a repetition penalty, then a cost to subtract.
    Spare columns have ``ids`` outside any vocabulary.
    """

    def __init__(
        self, params: SamplingParams, prompt_ids: Sequence[int] = (), ends: Collection[int] = ()
    ) -> None:
        self._params = params
        self._repetition = min(max(params.repetition_penalty, 1 / _HUGE), _HUGE)
        self._counts: collections.Counter[int] = collections.Counter()
        self._length = 0
        self._held_back = ends if params.min_tokens else ()

        banned = dict.fromkeys(params.suppress_tokens or (), -np.inf)
        biases = {**(params.logit_bias or {}), **banned}
        repeated = dict.fromkeys(prompt_ids if params.repetition_penalty != 1 else ())
        tokens = list(dict.fromkeys([*repeated, *biases, *self._held_back]))
        self._columns = columns = {token: column for column, token in enumerate(tokens)}
        self.ids, self.terms = np.array(tokens, np.int32), np.zeros((3, len(tokens)), np.float32)
        bias, repetition, cost = self.terms
        added = np.array(list(biases.values()))
        clipped = np.where(added > -np.inf, added.clip(-_HUGE, _HUGE), added)
        bias[[columns[x] for x in biases]] = clipped
        repetition[: len(repeated)], repetition[len(repeated) :] = self._repetition, 1
        cost[[columns[x] for x in self._held_back]] = np.inf

    def __len__(self) -> int:
        return len(self._columns)

    def copy(self) -> "Penalties":
        twin = copy.copy(self)
        twin._counts, twin._columns = self._counts.copy(), self._columns.copy()
        twin.ids, twin.terms = self.ids.copy(), self.terms.copy()
        return twin

    def record(self, token: int) -> None:
        """Updates the table for the reply's next token."""
        self._length += 1
        if has_penalty(self._params):
            self._counts[token] += 1
            if (column := self._columns.get(token)) is None:
                column = self._columns[token] = len(self._columns)
                if column == len(self.ids):
                    spare = 0, max(column, 64)
                    self.ids = np.pad(self.ids, spare, constant_values=INT32_MAX)
                    self.terms = np.pad(self.terms, ((0, 0), spare))
                self.ids[column] = token
            self.terms[1, column], self.terms[2, column] = self._repetition, self._cost(token)
        if self._length == self._params.min_tokens:
            for end_token in self._held_back:
                self.terms[2, self._columns[end_token]] = self._cost(end_token)

    def _cost(self, token: int) -> float:
        count = self._counts[token]
        return count * self._params.frequency_penalty + (count > 0) * self._params.presence_penalty
