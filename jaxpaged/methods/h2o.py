"""Zhang et al., "H2O: Heavy-Hitter Oracle for Efficient Generative Inference"."""

import dataclasses

import jax.numpy as jnp

from jaxpaged import validate
from jaxpaged.cache.compression.tokens import Scores, Tokens
from jaxpaged.cache.registry import register


@register
@dataclasses.dataclass(frozen=True)
class H2O:
    """Ranks tokens by all the attention that they have had. The last ``recent`` tokens stay.

    Paper: https://arxiv.org/abs/2306.14048
    """

    recent: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "recent", validate.integer("recent", self.recent, least=0))

    @property
    def always_keeps(self) -> int:
        """The smallest budget that this score can work with."""
        return self.recent

    def __call__(self, tokens: Tokens) -> Scores:
        is_recent = tokens.positions >= tokens.length - self.recent
        return jnp.where(is_recent, jnp.inf, tokens.total_attention)


@register
@dataclasses.dataclass(frozen=True)
class Observed:
    """Ranks tokens by their mean attention from the queries that could see them.

    This is kvpress's variant of H2O (https://arxiv.org/abs/2306.14048), which does not favour
    old tokens for having met more queries.
    """

    def __call__(self, tokens: Tokens) -> Scores:
        return tokens.total_attention / (tokens.length - tokens.positions)
