"""The host's state of one reply. It has ids, and no text."""

import functools
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from jaxpaged.sampling.chat_matcher import ChatMarkers, ChatMatcher
from jaxpaged.sampling.grammar import Grammar, Matcher
from jaxpaged.sampling.params import SamplingParams
from jaxpaged.sampling.penalties import Penalties, has_bias, has_penalty


class Token(NamedTuple):
    """An id with the model's own log-probabilities, from before penalties and temperature."""

    id: int
    logprob: float
    top: dict[int, float] | None  # The likeliest first.


class Sample:
    """One reply as it is drawn. ``index`` counts from ``first_sample``.

    Any of ``end_tokens`` ends it. Its penalties and its matcher are made on first use and dropped
    at its end, so that only the samples that are running take memory.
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
        self.in_answer = True  # Whether its last token is part of the constrained answer.
        self.met_end_token = False
        # Says whether an end token would be plain text if it came next, as it may in reasoning.
        self.ignores_end: Callable[[int], bool] | None = None

    def constrain_only_answer(self, markers: ChatMarkers) -> None:
        """Lets reasoning and tool calls escape the grammar. Call it before the first token."""
        self._markers, self.in_answer = markers, False

    @property
    def position(self) -> int:
        """The position of its next token."""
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
        if token in self.end_tokens and not self._ignores_end(token):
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

    def _ignores_end(self, token: int) -> bool:
        ignores_end = self.matcher.ignores_end if self.matcher else self.ignores_end
        return ignores_end is not None and ignores_end(token)

    def _finish(self, reason: Literal["stop", "length"]) -> None:
        self.finish_reason = reason
        self.penalties = self.matcher = None
