"""What goes into the engine, and what comes out of a step."""

import dataclasses
import enum
from collections.abc import Hashable
from typing import Annotated

import numpy as np

from jaxpaged.cache.compression.reads import Reads
from jaxpaged.engine.history import History
from jaxpaged.engine.sequence import NextTurn, Sequence
from jaxpaged.sampling.state import Sample, Token


class Outcome(enum.Enum):
    """What becomes of a request's sequences: those of its samples, or with none its prompt's."""

    CACHE = enum.auto()  # They are cached prefixes, which give way.
    OPEN = enum.auto()  # They are new contexts, once the request is committed.
    REPLACE = enum.auto()  # The one sequence replaces the request's context, once committed.


@dataclasses.dataclass(eq=False, kw_only=True)
class Request:
    """A prompt to compute. Generating, scoring and extending differ only in these fields."""

    token_ids: list[int]
    history: History = History()
    context: Sequence | None = None  # An open context that has the same first tokens.
    samples: list[Sample] = dataclasses.field(default_factory=list)  # Replies to draw.
    outcome: Outcome = Outcome.CACHE
    # Positions of the prompt whose logits are wanted. The engine shortens it as it reports them.
    logit_positions: range = range(0)
    scored: bool = False  # Report the next token's log-probability, and not the logits themselves,
    top_scores: int | None = None  # with those of this many of the likeliest.
    last_target: int | None = None  # The token that follows the prompt, if that is scored too.
    observes: Reads = Reads()  # What its context is to know of its queries, for an edit to come.

    next_turn: NextTurn | None = None  # Of a chat whose template will rewrite the prompt's end.
    salt: str | None = None  # It shares cached prefixes only with requests of the same.
    tenant: Hashable = None  # Tenants get equal shares of a batch's rows. See `scheduler.py`.

    # These two say whose prompts must not stall its replies. See `pacing.py`.
    caller: Hashable = None  # The requests of one caller are a batch.
    is_streamed: bool = False  # Its tokens are read as they come.

    num_cached_tokens: int | None = None  # Set by the engine: those that it did not compute.

    def token_after(self, position: int) -> int:
        if position + 1 == len(self.token_ids) and self.last_target is not None:
            return self.last_target
        return self.token_ids[position + 1]

    @property
    def num_new_contexts(self) -> int:
        return max(len(self.samples), 1) if self.outcome is Outcome.OPEN else 0

    @property
    def edited_context(self) -> Sequence | None:
        return self.context if self.outcome is Outcome.REPLACE else None


@dataclasses.dataclass(eq=False)
class Update:
    """What one request gained in one step."""

    request: Request
    num_computed: int = 0  # Tokens of its prompt.
    tokens: dict[int, Token] = dataclasses.field(default_factory=dict)  # By sample.
    scores: list[Token] = dataclasses.field(default_factory=list)
    logits: list[Annotated[np.ndarray, "vocab"]] = dataclasses.field(default_factory=list)
    finished: bool = False
    error: Exception | None = None  # The engine has aborted it, and those that were added with it.
