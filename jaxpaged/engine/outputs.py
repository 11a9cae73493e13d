"""What ``LLM`` returns."""

import dataclasses
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from jaxpaged.engine.context import Context


@dataclasses.dataclass(frozen=True)
class CompletionOutput:
    """``token_ids`` and ``logprobs`` include the token that ended the reply; ``text`` does not."""

    text: str | None  # None if the model has no tokenizer.
    token_ids: list[int]
    logprobs: list[float]  # Before temperature and filters.
    finish_reason: Literal["stop", "length"]
    context: "Context | None" = dataclasses.field(default=None, compare=False)  # With `keep`.


@dataclasses.dataclass(frozen=True)
class RequestOutput:
    prompt_token_ids: list[int]
    num_cached_tokens: int
    outputs: list[CompletionOutput]


@dataclasses.dataclass(frozen=True)
class Stats:
    free_pages: dict[str, int]
    total_pages: dict[str, int]
    prefill_tokens: int  # Prompt and recomputed tokens that went through the model.
    preemptions: int
    compiles: int
