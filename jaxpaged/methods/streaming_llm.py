"""Xiao et al., "Efficient Streaming Language Models with Attention Sinks" (StreamingLLM)."""

import dataclasses
from typing import Annotated, Any

import jax.numpy as jnp
from jax import Array

from jaxpaged import validate
from jaxpaged.cache.compression.tokens import Scores, Tokens
from jaxpaged.cache.protocols import Retention
from jaxpaged.cache.registry import register
from jaxpaged.cache.retention.pages import Pages


@register
@dataclasses.dataclass(frozen=True)
class Streaming:
    """Ranks the first ``sinks`` tokens highest, and the others by how recent they are.

    Paper: https://arxiv.org/abs/2309.17453
    """

    sinks: int = 4

    def __post_init__(self) -> None:
        object.__setattr__(self, "sinks", validate.integer("sinks", self.sinks, least=0))

    @property
    def always_keeps(self) -> int:
        """The smallest budget that this score can work with."""
        return self.sinks

    def __call__(self, tokens: Tokens) -> Scores:
        return jnp.where(tokens.positions < self.sinks, jnp.inf, tokens.positions - tokens.length)


@register
@dataclasses.dataclass(frozen=True)
class SinkWindow(Retention):
    """Keeps the whole pages that hold the first ``sinks`` and the last ``recent`` tokens.

    It drops the others whenever a sequence's length reaches a multiple of ``interval``.

    Paper: https://arxiv.org/abs/2309.17453
    """

    sinks: int
    recent: int
    interval: int = 64

    def __post_init__(self) -> None:
        validate.integer("sinks", self.sinks, least=0)
        validate.integer("recent, which the next token needs to advance,", self.recent)
        validate.integer("interval", self.interval)

    def update(self, state: Any, pages: Pages) -> tuple[Annotated[Array, "pages"], Any]:
        return (pages.starts < self.sinks) | (pages.ends > pages.length - self.recent), state

    def max_pages(self, window: int | None, page_size: int) -> int:
        straddle = page_size - 1 if self.interval % page_size else 0
        spans = self.sinks, self.recent + straddle, self.interval
        return sum(-(-tokens // page_size) for tokens in spans)
