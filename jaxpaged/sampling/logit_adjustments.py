"""The programs that change logits before a draw.

Each donates its logits, so a step pays for one ``copy`` however many follow.
"""

import functools
from collections.abc import Mapping
from typing import Annotated

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxpaged.sampling.penalties import Penalties

_CHUNK = 512  # Columns of a table in one call. A longer table takes more calls, not a new program.

Logits = Annotated[Array, "rows vocab"]

_in_place = functools.partial(jax.jit, donate_argnums=0)


@jax.jit
def copy(logits: Logits) -> Logits:
    return jnp.array(logits, jnp.float32, copy=True)


def penalise(logits: Logits, tables: Mapping[int, Penalties]) -> Logits:
    """Applies each table to the row that is its key."""
    rows, vocab = logits.shape
    for start in range(0, max(map(len, tables.values())), _CHUNK):
        ids = np.full((rows, _CHUNK), vocab, np.int32)  # Past the end, so that padding is dropped.
        terms = np.zeros((3, rows, _CHUNK), np.float32)
        chunk = slice(start, start + _CHUNK)
        for row, table in tables.items():
            listed = table.ids[chunk]
            ids[row, : len(listed)] = listed
            terms[:, row, : len(listed)] = table.terms[:, chunk]
        logits = _penalise_chunk(logits, ids, terms)
    return logits


@_in_place
def _penalise_chunk(logits: Array, ids: Array, terms: Array) -> Array:
    bias, repetition, cost = terms
    listed = logits.at[jnp.arange(len(ids))[:, None], ids]
    values = listed.get(mode="clip") + bias
    values = jnp.where(values < 0, values * repetition, values / repetition)
    values = jnp.minimum(values, jnp.finfo(jnp.float32).max) - cost
    return listed.set(values, mode="drop")


@_in_place
def mask(logits: Logits, allowed: Annotated[Array, "rows words"]) -> Logits:
    """Keeps token ``t`` only if bit ``t % 32`` of the uint32 word ``t // 32`` is set."""
    bits = (allowed[:, :, None] >> jnp.arange(32, dtype=jnp.uint32)) & 1
    return jnp.where(bits.reshape(len(logits), -1)[:, : logits.shape[1]] == 1, logits, -jnp.inf)


@jax.jit
def get_row(logits: Logits, row: ArrayLike) -> Annotated[Array, "vocab"]:
    return logits[row]


@_in_place
def set_row(logits: Logits, row: ArrayLike, values: Annotated[Array, "vocab"]) -> Logits:
    return jax.lax.dynamic_update_index_in_dim(logits, values, row, axis=0)
