"""The host's state of one reply. It has ids, and no text."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

from jaxpaged.sampling.chat_matcher import ChatMarkers, ChatMatcher
from jaxpaged.sampling.grammar import Grammar, Matcher
from jaxpaged.sampling.params import CONSTRAINTS, SamplingParams
from jaxpaged.sampling.penalties import Penalties, has_penalty


class Token(NamedTuple):
    """An id with the model's own log-probabilities, from before penalties and temperature."""

    id: int
    logprob: float
    top: dict[int, float] | None  # The likeliest first.


@dataclasses.dataclass(eq=False, repr=False)
class Sample:
    """One reply as it is drawn. ``index`` counts from ``first_sample``.

    Any of ``end_tokens`` ends it. Its penalties and its matcher are made on first use and dropped
    at its end, so that only the samples that are running take memory.
    """

    params: SamplingParams
    prompt_ids: Sequence[int]
    seed: int
    index: int
    max_tokens: int
    end_tokens: frozenset[int]
    start: int = 0  # The position of the prompt's first token, which a past moves.
    noise_offset: int = 0  # It draws with the noise of so many positions further on.
    grammar: Grammar | None = None
    markers: ChatMarkers | None = None  # They let reasoning and tool calls escape the grammar.
    # Says whether an end token would be plain text if it came next, as it may in reasoning.
    ignores_end: Callable[[int], bool] | None = None
    in_answer: bool = True  # Whether its last token is part of the constrained answer.
    met_end_token: bool = False

    def __post_init__(self) -> None:
        if self.params.constrained != (self.grammar is not None):
            raise ValueError("a sample takes a grammar if, and only if, its params are constrained")
        self.token_ids: list[int] = []
        self.finish_reason: Literal["stop", "length"] | None = None if self.max_tokens else "length"
        self._prompt_length = len(self.prompt_ids)  # A context's list goes on growing.

    @property
    def position(self) -> int:
        """The position of its next token."""
        return self.start + self._prompt_length + len(self.token_ids)

    @functools.cached_property
    def penalties(self) -> Penalties | None:
        params = self.params
        if has_penalty(params) or params.logit_bias or params.suppress_tokens or params.min_tokens:
            return Penalties(params, self.prompt_ids, self.end_tokens)
        return None

    @functools.cached_property
    def matcher(self) -> Matcher | None:
        if self.grammar and self.markers:
            return ChatMatcher(self.grammar, self.end_tokens, self.markers)
        return Matcher(self.grammar, self.end_tokens) if self.grammar else None

    def for_draft(self, token_ids: list[int], max_tokens: int) -> "Sample":
        """Returns a reply for another model, which goes on from this one's tokens with its noise.

        It has the same penalties, but no constraint or processor.
        """
        left_out: dict[str, Any] = dict.fromkeys(("logits_processor", "logprobs", *CONSTRAINTS))
        params = dataclasses.replace(self.params, **left_out)
        draft = Sample(params, token_ids, self.seed, self.index, max_tokens, self.end_tokens)
        draft.noise_offset = self.start  # The draft does not see a past.
        draft.penalties = None if self.penalties is None else self.penalties.copy()
        return draft

    def append(self, token: int) -> None:
        self.token_ids.append(token)
        ignores_end = self.matcher.ignores_end if self.matcher else self.ignores_end
        if token in self.end_tokens and not (ignores_end and ignores_end(token)):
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

    def _finish(self, reason: Literal["stop", "length"]) -> None:
        self.finish_reason = reason
        self.penalties = self.matcher = None
