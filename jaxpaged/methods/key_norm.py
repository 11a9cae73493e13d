"""Devoto et al., "A Simple and Effective L2 Norm-Based Strategy for KV Cache Compression"."""

import dataclasses

import jax.numpy as jnp

from jaxpaged.cache.compression.tokens import Scores, Tokens
from jaxpaged.cache.registry import register


@register
@dataclasses.dataclass(frozen=True)
class KeyNorm:
    """Ranks the tokens with the smallest keys highest, since those draw the most attention.

    Paper: https://arxiv.org/abs/2406.11430
    """

    def __call__(self, tokens: Tokens) -> Scores:
        return -jnp.linalg.norm(tokens.keys, axis=2)
