"""Oren et al., "Transformers are Multi-State RNNs" (TOVA)."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from jaxpaged.cache.compression.tokens import Scores, Tokens
from jaxpaged.cache.registry import register


@register
@dataclasses.dataclass(frozen=True)
class TOVA:
    """Ranks tokens by the last query's attention, averaged over all heads. The last token stays.

    Paper: https://arxiv.org/abs/2401.06104
    """

    def __call__(self, tokens: Tokens) -> Scores:
        kv_heads, size = tokens.positions.shape
        weights = tokens.attention(1).reshape(kv_heads, -1, size).mean(axis=1)

        # After another method, heads may hold different tokens in one place.
        def from_head(positions: Array, weights: Array) -> Scores:
            place = jnp.searchsorted(positions, tokens.positions)
            return jnp.where(positions[place] == tokens.positions, weights[place], 0)

        in_order = jnp.where(tokens.filled, tokens.positions, tokens.length)
        mean = jax.vmap(from_head)(in_order, weights).mean(axis=0)
        return jnp.where(tokens.positions >= tokens.length - 1, jnp.inf, mean)
