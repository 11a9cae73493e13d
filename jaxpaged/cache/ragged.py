"""Rows of unequal length, packed on one axis."""

import jax.numpy as jnp
from jax import Array, lax


def indptr(counts: Array) -> Array:
    """Returns the bounds of the rows: row ``r`` owns ``indptr[r]:indptr[r + 1]``."""
    return jnp.cumulative_sum(counts, include_initial=True)


def locate(counts: Array, tokens: int) -> tuple[Array, Array, Array]:
    """Returns each packed token's row, its index in that row, and whether it is not padding."""
    bounds, token = indptr(counts), jnp.arange(tokens)
    row = (token[:, None] >= bounds[1:-1]).sum(axis=1)
    return row, token - bounds[row], token < bounds[-1]


def repeat_last(packed: Array, count: Array) -> Array:
    """Makes the padding, after the first ``count`` tokens, copies of the last of those.

    The native matmul computes equal last rows once. So then padding adds no row to it, and
    chooses no expert of its own.
    """
    if len(packed) == 1:
        return packed
    last = lax.dynamic_slice_in_dim(packed, jnp.maximum(count - 1, 0), 1)
    live = jnp.arange(len(packed)) < count
    return jnp.where(jnp.expand_dims(live, range(1, packed.ndim)), packed, last)
