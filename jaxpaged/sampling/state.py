"""The host's state of one reply. It knows ids, and no text."""

import functools
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from jaxpaged.sampling.chat_matcher import ChatMarkers, ChatMatcher
from jaxpaged.sampling.grammar import Grammar, Matcher
from jaxpaged.sampling.params import SamplingParams
from jaxpaged.sampling.penalties import Penalties, has_bias, has_penalty


class Token(NamedTuple):
    """The log-probabilities are the model's own: before penalties, temperature and filters."""

    id: int
    logprob: float
    top: dict[int, float] | None  # The likeliest first.


class Sample:
    """``index`` includes ``first_sample``, and ``end_tokens`` are all the ids that end the reply.

    Its penalties and its matcher are made on first use and dropped at its end, so that of many
    samples only those that are running take memory.
    """

    def __init__(
        self,
        params: SamplingParams,
        *,
        prompt_ids: Sequence[int],
        seed: int,
        index: int,
        max_tokens: int,
        end_tokens: frozenset[int],
        grammar: Grammar | None = None,
    ) -> None:
        if params.constrained != (grammar is not None):
            raise ValueError("a sample takes a grammar if, and only if, its params are constrained")
        self.params, self.seed, self.index = params, seed, index
        self.max_tokens, self.end_tokens = max_tokens, end_tokens
        self.token_ids: list[int] = []
        self.finish_reason: Literal["stop", "length"] | None = None if max_tokens else "length"
        self._prompt_ids, self._prompt_length = prompt_ids, len(prompt_ids)
        self._grammar = grammar
        self._markers: ChatMarkers | None = None
        self.in_answer = True  # Its last token is of the text that its grammar describes.
        self.met_end_token = False
        # Whether an end token is plain text where it would come next, as it may be in reasoning.
        self.passes: Callable[[int], bool] | None = None

    def allow(self, markers: ChatMarkers) -> None:
        """Before its first token: its grammar is to describe only its answer."""
        self._markers, self.in_answer = markers, False

    @property
    def position(self) -> int:
        """Where its next token will stand."""
        return self._prompt_length + len(self.token_ids)

    @functools.cached_property
    def penalties(self) -> Penalties | None:
        params = self.params
        if not (has_penalty(params) or has_bias(params) or params.min_tokens):
            return None
        return Penalties(params, self._prompt_ids, self.end_tokens)

    @functools.cached_property
    def matcher(self) -> Matcher | None:
        if self._grammar is None:
            return None
        if self._markers is None:
            return Matcher(self._grammar, self.end_tokens)
        return ChatMatcher(self._grammar, self.end_tokens, self._markers)

    def append(self, token: int) -> None:
        self.token_ids.append(token)
        if token in self.end_tokens and not self._passes(token):
            self.met_end_token = True
            return self._finish("stop")
        if self.penalties is not None:
            self.penalties.record(token)
        if self.matcher is not None:
            self.matcher.consume(token)
            self.in_answer = self.matcher.in_answer
            if self.matcher.complete:  # Even before min_tokens, since no token could follow.
                return self._finish("stop")
        if len(self.token_ids) >= self.max_tokens:
            self._finish("length")

    def _passes(self, token: int) -> bool:
        passes = self.matcher.passes if self.matcher else self.passes
        return passes is not None and passes(token)

    def _finish(self, reason: Literal["stop", "length"]) -> None:
        self.finish_reason = reason
        self.penalties = self.matcher = None
