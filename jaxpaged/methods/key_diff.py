"""Park et al., "KeyDiff: Key Similarity-Based KV Cache Eviction"."""

import dataclasses

import jax.numpy as jnp
from jax import Array

from jaxpaged.cache.compression.tokens import Scores, Tokens
from jaxpaged.cache.registry import register


@register
@dataclasses.dataclass(frozen=True)
class KeyDiff:
    """Ranks highest the tokens whose keys point away from their head's mean direction.

    Paper: https://arxiv.org/abs/2504.15364
    """

    def __call__(self, tokens: Tokens) -> Scores:
        directions = _normalise(tokens.keys)
        return -(directions * _normalise(directions.sum(axis=1, keepdims=True))).sum(axis=2)


def _normalise(x: Array) -> Array:
    return x / jnp.maximum(jnp.linalg.norm(x, axis=-1, keepdims=True), 1e-12)
