"""What ``LLM`` returns."""

import dataclasses
from typing import Any, Literal


@dataclasses.dataclass(frozen=True)
class CompletionOutput:
    """One reply.

    Attributes:
        text: The reply without its end token or stop string, or None if there is no tokenizer.
        token_ids: Its tokens, including the one that ended it.
        logprobs: Each token's log-probability, before penalties, temperature and filters.
        finish_reason: ``"stop"`` or ``"length"``. In an update, None until the reply ends.
        context: With ``keep=True``, an open ``Context`` of the prompt and this reply.
        top_logprobs: With ``logprobs=k``, the ``k`` likeliest ids at each token, likeliest first.
        message: For messages, its ``role``, ``content``, and any ``reasoning`` and ``tool_calls``.
    """

    text: str | None
    token_ids: list[int]
    logprobs: list[float]
    finish_reason: Literal["stop", "length"] | None
    context: Any = dataclasses.field(default=None, compare=False)
    top_logprobs: list[dict[int, float]] | None = None
    message: dict[str, Any] | None = None


@dataclasses.dataclass(frozen=True)
class RequestOutput:
    """The result of one prompt.

    Attributes:
        prompt_token_ids: The prompt's tokens.
        num_cached_tokens: How many of them came from the cache, and were not computed.
        outputs: A ``CompletionOutput`` for each of the ``n`` samples.
        prompt_logprobs: If asked for, a dict for each token of the prompt, and None for the first.
    """

    prompt_token_ids: list[int]
    num_cached_tokens: int
    outputs: list[CompletionOutput]
    prompt_logprobs: list[dict[int, float] | None] | None = None


@dataclasses.dataclass(frozen=True)
class Stats:
    """What an ``LLM`` holds now, and has done so far.

    Attributes:
        free_pages, total_pages: The pools' pages, by group.
        prefill_tokens: The prompt and recomputed tokens that have gone through the model.
        preemptions: How often a sequence has given up its pages.
        compiles: How many programs have been compiled.
        weight_bytes: The memory that the weights take, with those of any draft.
        running, waiting: The sequences in the batch, and those that wait for a place in it.
        drafted_tokens, accepted_tokens: The guesses that steps have verified, and the right ones.
    """

    free_pages: dict[str, int]
    total_pages: dict[str, int]
    prefill_tokens: int
    preemptions: int
    compiles: int
    weight_bytes: int = 0
    running: int = 0
    waiting: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


@dataclasses.dataclass(frozen=True)
class Likelihood:
    """A continuation's ``logprobs``, their ``total``, and whether greedy decoding would give it."""

    logprobs: list[float]
    total: float
    is_greedy: bool
