"""What ``logit_bias``, the penalties and ``min_tokens`` do to one reply's next logits."""

import collections
import math
from array import array
from collections.abc import Collection, Sequence

from jaxpaged.sampling.params import SamplingParams

_HUGE = 1e30  # Settings are clipped to this, so that float32 holds them.


def has_penalty(params: SamplingParams) -> bool:
    return any((params.repetition_penalty != 1, params.presence_penalty, params.frequency_penalty))


class Penalties:
    """A table with a column for each token whose logit changes. A new token updates one column.

    A column's terms apply in order: a bias to add, a repetition penalty, and a cost to subtract.
    """

    def __init__(
        self, params: SamplingParams, prompt_ids: Sequence[int] = (), ends: Collection[int] = ()
    ) -> None:
        self._params = params
        self._repetition = min(max(params.repetition_penalty, 1 / _HUGE), _HUGE)
        self._counts: collections.Counter[int] = collections.Counter()
        self._length = 0
        self._held_back = ends if params.min_tokens else ()

        biases = {
            token: bias if bias == -math.inf else min(max(bias, -_HUGE), _HUGE)
            for token, bias in (params.logit_bias or {}).items()
        } | dict.fromkeys(params.suppress_tokens or (), -math.inf)
        repeated = dict.fromkeys(prompt_ids if params.repetition_penalty != 1 else ())
        self.ids = array("i", dict.fromkeys([*repeated, *biases, *self._held_back]))
        self._columns = {token: column for column, token in enumerate(self.ids)}
        self.terms = (
            array("f", [biases.get(x, 0) for x in self.ids]),
            array("f", [self._repetition if x in repeated else 1 for x in self.ids]),
            array("f", [math.inf if x in self._held_back else 0 for x in self.ids]),
        )

    def __len__(self) -> int:
        return len(self.ids)

    def record(self, token: int) -> None:
        """Updates the table for the reply's next token."""
        _, repetition, cost = self.terms
        self._length += 1
        if has_penalty(self._params):
            self._counts[token] += 1
            if (column := self._columns.setdefault(token, len(self))) == len(self):
                self.ids.append(token)
                for term in self.terms:
                    term.append(0)
            repetition[column], cost[column] = self._repetition, self._cost(token)
        if self._length == self._params.min_tokens:
            for end_token in self._held_back:
                cost[self._columns[end_token]] = self._cost(end_token)

    def _cost(self, token: int) -> float:
        count = self._counts[token]
        return count * self._params.frequency_penalty + (count > 0) * self._params.presence_penalty
