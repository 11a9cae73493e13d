"""The gated delta rule (arXiv 2412.06464), for one token and for a chunk of them.

A head's state is a matrix that maps keys to values. Each token lets it decay, corrects what it
gives for the token's key towards the token's value, and then looks up the token's query.
"""

import functools
from typing import Annotated, NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.scipy.linalg import solve_triangular

CHUNK = 64  # Tokens whose corrections are solved for together.
State = Annotated[Array, "heads key_dim value_dim"]

_einsum = functools.partial(jnp.einsum, precision="highest")


class Tokens(NamedTuple):
    """The float32 inputs. A key head serves ``heads // key_heads`` neighbouring heads."""

    q: Annotated[Array, "tokens key_heads key_dim"]
    k: Annotated[Array, "tokens key_heads key_dim"]
    v: Annotated[Array, "tokens heads value_dim"]
    log_decay: Annotated[Array, "tokens heads"]
    beta: Annotated[Array, "tokens heads"]  # The share of the correction that is made.


def update(
    state: State, q: Array, k: Array, v: Array, log_decay: Array, beta: Array
) -> tuple[State, Annotated[Array, "heads value_dim"]]:
    """Takes one token's inputs, and returns the next state and its output."""
    q, k = (x.repeat(len(v) // len(x), axis=0)[:, :, None] for x in (q, k))
    state = state * jnp.exp(log_decay)[:, None, None]
    correction = (v - (state * k).sum(axis=1)) * beta[:, None]
    state += k * correction[:, None]
    return state, (state * q).sum(axis=1)


def update_chunk(state: State, tokens: Tokens) -> tuple[State, Annotated[Array, "n heads dim"]]:
    """Does what ``update`` does for each token in turn, in matmuls. A token of zeros does nothing.

    A correction depends on the earlier ones through a triangular system, which gives them all.
    """
    q, k, v, log_decay, beta = (x.swapaxes(0, 1) for x in tokens)
    q, k = (x.repeat(len(v) // len(x), axis=0) for x in (q, k))
    nth = jnp.arange(v.shape[1])
    # Each pair's decay is a sum of its own. A difference of running sums would lose small ones.
    between = jnp.cumsum(jnp.where(nth[:, None] > nth, log_decay[:, :, None], 0), axis=1)
    decay = jnp.where(nth[:, None] >= nth, jnp.exp(between), 0)  # [heads, later, earlier]
    from_start = jnp.exp(jnp.cumsum(log_decay, axis=1))[..., None]

    overlaps = _einsum("hid,hjd->hij", k, k) * decay * beta[..., None]
    errors = (v - _einsum("hid,hde->hie", k * from_start, state)) * beta[..., None]
    corrections = solve_triangular(overlaps, errors, lower=True, unit_diagonal=True)

    out = _einsum("hid,hde->hie", q * from_start, state)
    out += _einsum("hij,hje->hie", _einsum("hid,hjd->hij", q, k) * decay, corrections)
    added = _einsum("hjd,hje->hde", k * decay[:, -1, :, None], corrections)
    return state * from_start[:, -1:] + added, out.swapaxes(0, 1)
