"""Online softmax in float32, on base-2 scores."""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.mosaic import ops
from pallas_kernels.mosaic.ops import Layout, Ref
from pallas_kernels.target import Target

LOG2E = math.log2(math.e)
FLOOR = -1e30  # A finite running maximum, so that a masked block never computes inf - inf.


class State(NamedTuple):
    acc: Array
    top: Array
    total: Array


def start(rows: int, dim: int, layout: Layout) -> State:
    column = layout.reduce(1)
    return State(
        ops.full((rows, dim), 0, layout),
        ops.full((rows,), FLOOR, column),
        ops.full((rows,), 0, column),
    )


def first_scores(shape: tuple[int, int], bias: Ref | None, scale: float, layout: Layout) -> Array:
    """Returns what to add a block's products to, so that ``scale`` times the sum has the bias.

    In the matmul's accumulator, the bias takes no register of its own.
    """
    zeros = ops.full(shape, 0, layout)
    if bias is None:
        return zeros
    return ops.spread(ops.load(bias, layout.reduce(0)) * (1 / scale), 1, zeros, layout)


def weigh(target: Target, scores: Array, state: State, layout: Layout) -> tuple[Array, State]:
    """Returns a block's weights, and the state rescaled to take them."""
    top = jnp.maximum(state.top, scores.max(axis=1))
    weights = jnp.exp2(scores - ops.spread(top, 0, scores, layout))
    decay = jnp.exp2(state.top - top)
    acc = state.acc * ops.spread(decay, 0, state.acc, layout)
    return weights, State(acc, top, state.total * decay + ops.row_sum(target, weights))


def finish(state: State, layout: Layout) -> tuple[Array, Array]:
    """Returns the output and the natural-log LSE: 0 and -inf for a query with no key."""
    return average(state, layout), state.top / LOG2E + jnp.log(state.total)


def average(state: State, layout: Layout) -> Array:
    return state.acc * ops.spread(1 / jnp.maximum(state.total, 1e-30), 0, state.acc, layout)
