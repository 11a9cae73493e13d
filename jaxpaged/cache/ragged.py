"""Rows of unequal length, packed on one axis."""

import jax.numpy as jnp
from jax import Array


def indptr(counts: Array) -> Array:
    """Row ``r`` owns ``indptr[r]:indptr[r + 1]``."""
    return jnp.cumulative_sum(counts, include_initial=True)


def locate(counts: Array, tokens: int) -> tuple[Array, Array, Array]:
    """Each packed token's row and its index in that row, and False for the padding at the end."""
    bounds, token = indptr(counts), jnp.arange(tokens)
    row = (token[:, None] >= bounds[1:-1]).sum(axis=1)
    return row, token - bounds[row], token < bounds[-1]
