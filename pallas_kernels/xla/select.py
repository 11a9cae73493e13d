"""Which pages a sparse query reads."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.operands import Bounds, Candidates, Mode
from pallas_kernels.ragged import NOWHERE

_CHUNK = 128  # Pages that are ranked together.


@functools.partial(jax.jit, static_argnames=("count", "mode", "on_gpu"))
def best_pages(
    q: Array, bounds: Bounds, lists: Candidates, count: int, mode: Mode, on_gpu: bool = False
) -> Array:
    (tokens, _, dim), kv_heads = q.shape, bounds.least.shape[1]
    # A loop would make a GPU's host wait in every layer of every decode step.
    chunk = lists.width if on_gpu and mode == "decode" else min(lists.width, _CHUNK)
    q = q.reshape(tokens, 1, kv_heads, -1, dim).astype(jnp.float32)
    earlier = lists.earlier[:, None, None]

    def rank(step: Array | int, best: tuple[Array, Array]) -> tuple[Array, Array]:
        nth = step * chunk + jnp.arange(chunk, dtype=jnp.int32)
        page = lists.page_indices.at[lists.entry[:, None] + nth].get(mode="clip")
        page = jnp.clip(page, 0, len(bounds.least) - 1)
        least, greatest = (x[page].astype(jnp.float32)[..., None, :] for x in bounds)
        bound = (jnp.maximum(q, 0) * greatest + jnp.minimum(q, 0) * least).sum(axis=-1)
        bound = _comparable(bound.max(axis=-1).swapaxes(1, 2))
        new = jnp.where(nth < earlier, bound, -jnp.inf), jnp.broadcast_to(nth, bound.shape)
        bound, nth = (jnp.concatenate(pair, axis=-1) for pair in zip(best, new, strict=True))
        bound, kept = lax.top_k(bound, count - 1)  # Of equals it takes the first, which is older.
        return bound, jnp.take_along_axis(nth, kept, axis=-1)

    shape = tokens, kv_heads, count - 1
    best = jnp.full(shape, -jnp.inf, jnp.float32), jnp.full(shape, NOWHERE, jnp.int32)
    if count > 1 and chunk == lists.width:
        best = rank(0, best)
    elif count > 1:
        best = lax.fori_loop(0, -(-earlier.max() // chunk), rank, best)
    places = jnp.pad(jnp.sort(best[1]), ((0, 0), (0, 0), (0, 1)), constant_values=NOWHERE)
    return jnp.minimum(places, earlier)


def _comparable(bound: Array) -> Array:
    """Keeps -inf for no page at all, and one zero, since ``top_k`` tells the two apart."""
    lowest = jnp.finfo(jnp.float32).min
    return jnp.where(bound == 0, 0, jnp.where(bound > lowest, bound, lowest))
