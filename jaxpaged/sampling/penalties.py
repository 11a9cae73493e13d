"""What ``logit_bias``, the penalties and ``min_tokens`` do to one reply's next logits."""

import collections
from collections.abc import Collection, Sequence
from typing import Annotated

import numpy as np

from jaxpaged.sampling.params import SamplingParams

_HUGE = 1e30  # Settings are clipped to this, so that float32 holds them.


def has_penalty(params: SamplingParams) -> bool:
    return bool(
        params.repetition_penalty != 1 or params.presence_penalty or params.frequency_penalty
    )


def has_bias(params: SamplingParams) -> bool:
    return bool(params.logit_bias or params.suppress_tokens)


class Penalties:
    """A table with a column for each token whose logit changes. A new token updates one column.

    A column's terms apply in order: a bias to add, a repetition penalty, and a cost to subtract.
    """

    def __init__(
        self,
        params: SamplingParams,
        prompt_ids: Sequence[int] = (),
        end_tokens: Collection[int] = (),
    ) -> None:
        self._params = params
        self._repetition = min(max(params.repetition_penalty, 1 / _HUGE), _HUGE)
        self._counts: collections.Counter[int] = collections.Counter()
        self._length = 0
        self._held_back = end_tokens if params.min_tokens else ()

        banned = dict.fromkeys(params.suppress_tokens or (), -np.inf)
        biases = {**(params.logit_bias or {}), **banned}
        repeated = dict.fromkeys(prompt_ids if params.repetition_penalty != 1 else ())
        tokens = list(dict.fromkeys([*repeated, *biases, *self._held_back]))
        self._columns = {token: column for column, token in enumerate(tokens)}
        self._ids = np.array(tokens, np.int32)
        self._terms = _neutral_terms(len(tokens))
        bias, repetition, cost = self._terms
        added = np.array(list(biases.values()))
        bias[self._columns_of(biases)] = np.where(added > -np.inf, added.clip(-_HUGE, _HUGE), added)
        repetition[: len(repeated)] = self._repetition
        cost[self._columns_of(self._held_back)] = np.inf

    def __len__(self) -> int:
        return len(self._columns)

    @property
    def ids(self) -> Annotated[np.ndarray, "columns"]:
        return self._ids[: len(self)]

    @property
    def terms(self) -> Annotated[np.ndarray, "3 columns"]:
        return self._terms[:, : len(self)]

    def record(self, token: int) -> None:
        """Updates the table for the reply's next token."""
        self._length += 1
        if has_penalty(self._params):
            self._counts[token] += 1
            column = self._columns[token] if token in self._columns else self._add_column(token)
            self._terms[1:, column] = self._repetition, self._cost(token)
        if self._length == self._params.min_tokens:
            for end_token in self._held_back:
                self._terms[2, self._columns[end_token]] = self._cost(end_token)

    def _cost(self, token: int) -> float:
        count = self._counts[token]
        return count * self._params.frequency_penalty + (count > 0) * self._params.presence_penalty

    def _columns_of(self, tokens: Collection[int]) -> list[int]:
        return [self._columns[token] for token in tokens]

    def _add_column(self, token: int) -> int:
        column = len(self)
        if column == len(self._ids):
            more = max(column, 64)
            self._ids = np.concatenate([self._ids, np.zeros(more, np.int32)])
            self._terms = np.concatenate([self._terms, _neutral_terms(more)], axis=1)
        self._columns[token], self._ids[column] = column, token
        return column


def _neutral_terms(columns: int) -> np.ndarray:
    return np.tile(np.array([[0], [1], [0]], np.float32), columns)
