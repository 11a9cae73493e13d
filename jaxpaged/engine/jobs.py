"""The scheduler's kinds of work. Each brings a sequence's cache up to its tokens."""

import dataclasses
import math
from collections.abc import Callable
from typing import Literal

import numpy as np

from jaxpaged.engine.outputs import CompletionOutput
from jaxpaged.engine.runner import Draw
from jaxpaged.engine.store import Seq
from jaxpaged.engine.transcript import Transcript
from jaxpaged.io.tokenizer import Tokenizer
from jaxpaged.params import SamplingParams


@dataclasses.dataclass(eq=False)
class Call:
    """The jobs of one call from the user, which fail together."""

    open: dict["Job", None] = dataclasses.field(
        default_factory=dict
    )  # Ordered, as hosts must agree.
    opened: list[Seq] = dataclasses.field(default_factory=list)  # Contexts to close on failure.
    backups: dict[Seq, Seq] = dataclasses.field(default_factory=dict)  # Of contexts that it edits.
    error: Exception | None = None


@dataclasses.dataclass(eq=False, kw_only=True)
class Job:
    call: Call
    seq: Seq
    age: tuple[int, int] = (0, 0)  # The lowest is the oldest.
    source: Seq | None = None  # A sequence to fork from, if it is still there.
    in_place: bool = False  # `seq` is an open context, so it is never preempted.
    cached: int | None = None  # Tokens that it did not have to compute, when first admitted.
    park_at: int = 0  # A branch point that other prompts have shared, to cache on the way.

    def __lt__(self, other: "Job") -> bool:
        return self.age < other.age

    @property
    def reusable(self) -> int:
        """The longest prefix that it can take from another sequence."""
        return len(self.seq.tokens) - 1

    @property
    def to_come(self) -> int:
        """The most tokens that it may still append."""
        return self.seq.pending


@dataclasses.dataclass(eq=False, kw_only=True)
class Read(Job):
    """Also reads the model's output at each position from ``first`` on."""

    first: int
    convert: Callable[[np.ndarray, int], np.ndarray]  # Of outputs, and the position of the first.
    parts: list[np.ndarray] = dataclasses.field(default_factory=list)

    @property
    def reusable(self) -> int:
        return min(self.first, super().reusable)

    def take(self, states: np.ndarray, start: int) -> None:
        """After a preemption, positions come a second time."""
        if (seen := self.first - start) < len(states):
            self.parts.append(self.convert(states[seen:], self.first))
            self.first = start + len(states)


@dataclasses.dataclass(eq=False, kw_only=True)
class Prompt(Job):
    """Computed once, then forked into ``params.n`` replies."""

    params: SamplingParams
    seed: int
    max_tokens: int
    end_tokens: frozenset[int]
    tokenizer: Tokenizer | None
    keep: bool
    appends: bool = False  # The one reply goes into `seq` itself, not into a fork.
    tokens: list[int]
    replies: list["Reply"] = dataclasses.field(default_factory=list)

    def branch(self) -> list["Reply"]:
        for index in range(self.params.n):
            stream = self.tokenizer.stream(self.tokens) if self.tokenizer else None
            reply = Reply(
                call=self.call,
                seq=self.seq if self.appends else Seq(list(self.tokens), hidden=self.seq.hidden),
                in_place=self.appends,
                age=(self.age[0], index),
                source=self.seq,
                prompt=self,
                sample=self.params.first_sample + index,
                transcript=Transcript(stream, self.params.stop) if stream else None,
            )
            self.replies.append(reply)
        return self.replies

    @property
    def finished(self) -> bool:
        return bool(self.replies) and all(reply.finish_reason for reply in self.replies)


@dataclasses.dataclass(eq=False, kw_only=True)
class Reply(Job):
    prompt: Prompt
    sample: int
    transcript: Transcript | None
    token_ids: list[int] = dataclasses.field(default_factory=list)
    logprobs: list[float] = dataclasses.field(default_factory=list)
    finish_reason: Literal["stop", "length"] | None = None

    @property
    def to_come(self) -> int:
        return self.seq.pending + self.prompt.max_tokens - len(self.token_ids)

    @property
    def draws_in_step(self) -> bool:
        return not self.finish_reason and not self.prompt.params.logits_processor

    def draw(self, position: int) -> Draw:
        return self.prompt.params, self.prompt.seed, self.sample, position

    def accept(self, token: int, logprob: float) -> None:
        if math.isnan(logprob):
            self.call.error = RuntimeError(
                f"the logits after {len(self.seq.tokens):,} tokens are not finite: check the "
                "weights, and if the dtype is float16, use bfloat16"
            )
        self.seq.tokens.append(token)
        self.seq.hidden = None
        self.token_ids.append(token)
        self.logprobs.append(logprob)
        if token in self.prompt.end_tokens or (self.transcript and self.transcript.push(token)):
            self.finish_reason = "stop"
        elif len(self.token_ids) == self.prompt.max_tokens:
            self.finish_reason = "length"
        if self.finish_reason and self.transcript:
            self.transcript.close()

    @property
    def complete(self) -> bool:
        """One that is kept as a context has its last token computed too."""
        return self.finish_reason is not None and not (self.prompt.keep and self.seq.pending)

    def output(self) -> CompletionOutput:
        assert self.finish_reason is not None
        text = self.transcript.text if self.transcript else None
        return CompletionOutput(text, self.token_ids, self.logprobs, self.finish_reason)
