"""Takes guesses from a function ``(token_ids, most) -> ids``, and checks them."""

from collections.abc import Callable
from typing import Any

from jaxpaged import validate
from jaxpaged.drafters.ngram import NGram
from jaxpaged.engine import Answer, Drafter, DraftRequest, Sizes

_MOST_GUESSES = 8
_ASSUMED_COST = 0.02  # The engine never times anything, so it takes a user's function to be quick.
_GUESSES = "what the speculate function returned"


class FunctionDrafter(Drafter):
    """Calls an ``NGram``, or a user's own function, for one reply at a time."""

    def __init__(self, function: Callable[[list[int], int], Any], served: Sizes) -> None:
        self._function, self._vocab_size = function, served.memory.spec.vocab_size
        self.most_guesses, self.cost = _MOST_GUESSES, _ASSUMED_COST
        if isinstance(function, NGram):
            self.most_guesses, self.cost = function.tokens, 0

    def guess(self, requests: list[DraftRequest]) -> list[Answer]:
        return [self._guess_one(request) for request in requests]

    def _guess_one(self, request: DraftRequest) -> Answer:
        try:
            ids = validate.token_ids(_GUESSES, self._function(request.token_ids, request.most))
            validate.in_vocabulary(_GUESSES, ids, self._vocab_size)
        except Exception as error:  # The user's function may raise anything.
            return error
        return ids[: request.most].tolist()
