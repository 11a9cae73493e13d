"""Layers that carry a state from token to token, on a ragged batch whose states lie in a pool."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.operands import Mode, StateRows
from pallas_kernels.ragged import NOWHERE, find_owners
from pallas_kernels.xla import delta

# From a state and one token's inputs, the next state and that token's output.
Update = Callable[..., tuple[Array, Any]]


@jax.jit
def convolve(x: Array, weight: Array, pool: Array, rows: StateRows) -> tuple[Array, Array]:
    first, count = rows.q_indptr[:-1], jnp.diff(rows.q_indptr)
    row, nth, live = find_owners(first, count, len(x))
    kept, numbers = pool.shape[1], x.astype(jnp.float32)
    earlier, pool = _read(pool, rows.source)
    out = numbers * weight[:, kept]
    for back in range(1, kept + 1):
        own = jnp.pad(numbers, ((back, 0), (0, 0)))[: len(x)]
        stored = earlier[row, jnp.minimum(kept - back + nth, kept - 1)]
        out += jnp.where((nth >= back)[:, None], own, stored) * weight[:, kept - back]

    # The last inputs, counted from the row's first new one. The earlier ones are negative.
    last = count[:, None] - kept + jnp.arange(kept)
    stored = jnp.take_along_axis(earlier, jnp.minimum(last + kept, kept - 1)[..., None], axis=1)
    own = numbers.at[first[:, None] + jnp.maximum(last, 0)].get(mode="clip")
    states = jnp.where((last >= 0)[..., None], own, stored)
    out = jnp.where(live[:, None], out, 0).astype(x.dtype)
    return out, _write(pool, jnp.where(count > 0, rows.target, NOWHERE), states)


@functools.partial(jax.jit, static_argnames="mode")
def delta_rule(
    tokens: delta.Tokens, pool: Array, rows: StateRows, mode: Mode
) -> tuple[Array, Array]:
    if mode != "mixed":  # A chunk's rounding would depend on where it starts.
        return scan(delta.update, tokens, pool, rows, mode)
    count = jnp.diff(rows.q_indptr)
    out, pool = _first_tokens(delta.update, tokens, pool, rows, count == 1)
    size = min(delta.CHUNK, len(out))
    padded, out = jax.tree.map(lambda x: jnp.concatenate([x, x[:size]]), (tokens, out))

    def advance(state: Array, start: Array, end: Array, out: Array) -> tuple[Array, Array]:
        def take(x: Array, other: Array | float = 0) -> Array:
            is_own = jnp.expand_dims(start + jnp.arange(size) < end, range(1, x.ndim))
            return jnp.where(is_own, x, other)

        def window(x: Array) -> Array:
            return lax.dynamic_slice_in_dim(x, start, size)

        state, new = delta.update_chunk(state, delta.Tokens(*(take(window(x)) for x in padded)))
        return state, lax.dynamic_update_slice_in_dim(out, take(new, window(out)), start, 0)

    out, pool = _long_rows(advance, size, out, pool, rows)
    return out[:-size], pool


def scan(
    update: Update, inputs: tuple[Any, ...], pool: Array, rows: StateRows, mode: Mode
) -> tuple[Any, Array]:
    """Applies any ``update`` a token at a time. The outputs of padding are zeros."""
    count = jnp.diff(rows.q_indptr)
    # To be invariant, a token must meet the same program whether or not it is alone in its row.
    is_short = jnp.zeros(len(count), bool) if mode == "invariant" else count == 1
    out, pool = _first_tokens(update, inputs, pool, rows, is_short)
    if mode == "decode":
        return out, pool

    def advance(state: Array, token: Array, _: Array, out: Any) -> tuple[Array, Any]:
        state, new = update(state, *jax.tree.map(lambda x: x[token], inputs))
        return state, jax.tree.map(lambda x, y: x.at[token].set(y), out, new)

    return _long_rows(advance, 1, out, pool, rows, fewest=1 if mode == "invariant" else 2)


def _first_tokens(
    update: Update, inputs: tuple[Any, ...], pool: Array, rows: StateRows, wanted: Array
) -> tuple[Any, Array]:
    """Advances the ``wanted`` rows by one token, all at once. Other tokens' outputs are zeros."""
    first, tokens = rows.q_indptr[:-1], len(jax.tree.leaves(inputs)[0])
    states, pool = _read(pool, rows.source)
    own = jax.tree.map(lambda x: x.at[first].get(mode="clip"), inputs)
    states, new = jax.vmap(update)(states, *own)
    place = jnp.where(wanted, first, NOWHERE)
    out = jax.tree.map(
        lambda x: jnp.zeros((tokens, *x.shape[1:]), x.dtype).at[place].set(x, mode="drop"), new
    )
    return out, _write(pool, jnp.where(wanted, rows.target, NOWHERE), states)


def _long_rows(
    advance: Callable[[Array, Array, Array, Any], tuple[Array, Any]],
    stride: int,
    out: Any,
    pool: Array,
    rows: StateRows,
    fewest: int = 2,
) -> tuple[Any, Array]:
    """Takes the rows of at least ``fewest`` tokens in turn, ``stride`` tokens at a time."""
    is_long = jnp.diff(rows.q_indptr) >= fewest

    def run_row(nth: Array, carried: tuple[Any, Array]) -> tuple[Any, Array]:
        (out, pool), row = carried, (jnp.cumsum(is_long) <= nth).sum()
        first, end = rows.q_indptr[row], rows.q_indptr[row + 1]
        [state], pool = _read(pool, rows.source[row, None])

        def step(index: Array, carried: tuple[Array, Any]) -> tuple[Array, Any]:
            return advance(carried[0], first + index * stride, end, carried[1])

        state, out = lax.fori_loop(0, -((first - end) // stride), step, (state, out))
        return out, _write(pool, rows.target[row, None], state[None])

    return lax.fori_loop(0, is_long.sum(), run_row, (out, pool))


def _read(pool: Array, pages: Array) -> tuple[Array, Array]:
    """Returns these states, and the pool to write to. Without the barrier XLA would copy it."""
    is_stored = jnp.expand_dims((pages >= 0) & (pages < len(pool)), range(1, pool.ndim))
    states = jnp.where(is_stored, pool.at[pages].get(mode="clip"), 0)
    return lax.optimization_barrier((states, pool))


def _write(pool: Array, pages: Array, states: Array) -> Array:
    return pool.at[jnp.where(pages < 0, NOWHERE, pages)].set(states, mode="drop")
