"""Li et al., "SnapKV: LLM Knows What You are Looking for Before Generation"."""

import dataclasses

import jax.numpy as jnp
from jax import lax

from jaxpaged import validate
from jaxpaged.cache.compression.reads import MAX_QUERIES
from jaxpaged.cache.compression.tokens import Scores, Tokens
from jaxpaged.cache.registry import register


@register
@dataclasses.dataclass(frozen=True)
class SnapKV:
    """Ranks tokens by the attention that the last few queries give them.

    Args:
        window: How many of the last queries vote, up to 64. Their own tokens always stay.
        kernel: The width of the moving mean that smooths the votes over neighbouring tokens.

    Paper: https://arxiv.org/abs/2404.14469
    """

    window: int = 32
    kernel: int = 5

    def __post_init__(self) -> None:
        object.__setattr__(self, "window", validate.integer("window", self.window, 1, MAX_QUERIES))
        object.__setattr__(self, "kernel", validate.integer("kernel", self.kernel, 1, 1024))

    @property
    def always_keeps(self) -> int:
        """The smallest budget that this score can work with."""
        return self.window

    def __call__(self, tokens: Tokens) -> Scores:
        kv_heads, size = tokens.positions.shape
        weights = tokens.attention(self.window).reshape(kv_heads, -1, size).mean(axis=1)
        is_recent = tokens.positions >= tokens.length - self.window
        earlier = jnp.where(is_recent, 0, weights)
        padding = (0, 0), (self.kernel // 2, (self.kernel - 1) // 2)
        sums = lax.reduce_window(earlier, 0.0, lax.add, (1, self.kernel), (1, 1), padding)
        return jnp.where(is_recent, jnp.inf, sums / self.kernel)
