"""What ``LLM`` returns."""

import dataclasses
from typing import Any, Literal


@dataclasses.dataclass(frozen=True)
class CompletionOutput:
    """``token_ids`` and ``logprobs`` include the token that ended the reply; ``text`` does not."""

    text: str | None  # None if the model has no tokenizer.
    token_ids: list[int]
    logprobs: list[float]  # Before penalties, temperature and filters.
    finish_reason: Literal["stop", "length"] | None  # None only in an update.
    context: Any = dataclasses.field(default=None, compare=False)  # A `Context`, with `keep`.
    top_logprobs: list[dict[int, float]] | None = None  # With `logprobs`. The likeliest first.
    # Of a reply to messages: `role`, `content`, and any `reasoning` and `tool_calls`.
    message: dict[str, Any] | None = None


@dataclasses.dataclass(frozen=True)
class RequestOutput:
    prompt_token_ids: list[int]
    num_cached_tokens: int
    outputs: list[CompletionOutput]
    prompt_logprobs: list[dict[int, float] | None] | None = None  # None for the first token.


@dataclasses.dataclass(frozen=True)
class Stats:
    free_pages: dict[str, int]
    total_pages: dict[str, int]
    prefill_tokens: int  # Prompt and recomputed tokens that went through the model.
    preemptions: int
    compiles: int
    weight_bytes: int = 0  # The memory that the weights take.
    running: int = 0  # Sequences in the batch,
    waiting: int = 0  # and those that wait for a place in it.


@dataclasses.dataclass(frozen=True)
class Likelihood:
    """Of one continuation."""

    logprobs: list[float]
    total: float
    is_greedy: bool  # Whether greedy decoding would give all of it.
