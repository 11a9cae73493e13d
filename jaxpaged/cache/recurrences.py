"""The ways in which a layer can advance an array of its recurrent state.

Each has three forms: a token at a time, which defines it; on a pool, for a paged step; and on one
whole sequence, which is differentiable.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

import pallas_kernels
from pallas_kernels import StateRows
from pallas_kernels.operands import Backend, Mode
from pallas_kernels.xla import delta, recurrent

Inputs = tuple[Any, ...]  # Each leaf has an axis of tokens first.


class Recurrence(Protocol):
    """A pytree, whose leaves are any weights that it has."""

    def update(self, state: Array, *inputs: Any) -> tuple[Array, Any]:
        """Returns the next state and the output, from one token's inputs."""

    def on_pool(
        self, inputs: Inputs, pool: Array, rows: StateRows, mode: Mode, backend: Backend
    ) -> tuple[Any, Array]:
        """Returns the outputs of a ragged batch, and the pool with its rows' last states."""

    def on_sequence(self, state: Array, inputs: Inputs) -> tuple[Array, Any]:
        """Returns the last state and the outputs of one sequence."""


class Convolution(NamedTuple):
    """A causal convolution of each channel. Its state is the last inputs, oldest first."""

    weight: Array

    def update(self, state: Array, *inputs: Array) -> tuple[Array, Array]:
        [x] = inputs
        window = jnp.concatenate([state, x[None].astype(state.dtype)])
        return window[1:], (window * self.weight.T).sum(axis=0).astype(x.dtype)

    def on_pool(
        self, inputs: Inputs, pool: Array, rows: StateRows, mode: Mode, backend: Backend
    ) -> tuple[Array, Array]:
        return pallas_kernels.convolve(inputs[0], self.weight, pool, rows, backend=backend)

    def on_sequence(self, state: Array, inputs: Inputs) -> tuple[Array, Array]:
        [x] = inputs
        whole = jnp.concatenate([state, x.astype(state.dtype)])
        terms = (whole[nth : nth + len(x)] * tap for nth, tap in enumerate(self.weight.T))
        return whole[len(x) :], functools.reduce(jnp.add, terms).astype(x.dtype)


class DeltaRule(NamedTuple):
    """The gated delta rule. Its state is a matrix for each head."""

    def update(self, state: Array, *inputs: Array) -> tuple[Array, Array]:
        return delta.update(state, *inputs)

    def on_pool(
        self, inputs: Inputs, pool: Array, rows: StateRows, mode: Mode, backend: Backend
    ) -> tuple[Array, Array]:
        q, k, v, log_decay, beta = inputs
        return pallas_kernels.delta_rule(
            q, k, v, log_decay, beta, pool, rows, mode=mode, backend=backend
        )

    def on_sequence(self, state: Array, inputs: Inputs) -> tuple[Array, Array]:
        """A gradient keeps one state for each chunk, and computes the chunk again."""
        count = len(inputs[0])
        size = min(delta.CHUNK, count)

        def in_chunks(x: Array) -> Array:
            padded = jnp.pad(x, [(0, -count % size)] + [(0, 0)] * (x.ndim - 1))
            return padded.reshape(-1, size, *x.shape[1:])

        chunks = delta.Tokens(*map(in_chunks, inputs))
        state, out = lax.scan(jax.checkpoint(delta.update_chunk), state, chunks)
        return state, out.reshape(-1, *out.shape[2:])[:count]


class OwnRecurrence(struct.PyTreeNode):
    """A user's function of a state and one token's inputs, which XLA runs token by token."""

    function: Callable[..., tuple[Array, Any]] = struct.field(pytree_node=False)

    def update(self, state: Array, *inputs: Any) -> tuple[Array, Any]:
        result = self.function(state, *inputs)
        if not (isinstance(result, tuple) and len(result) == 2) or (
            getattr(result[0], "shape", None) != state.shape
        ):
            raise ValueError(
                f"update must return the next state, of the shape {state.shape}, and an output: "
                f"got {jax.tree.map(jnp.shape, result)}"
            )
        return result[0].astype(state.dtype), result[1]

    def on_pool(
        self, inputs: Inputs, pool: Array, rows: StateRows, mode: Mode, backend: Backend
    ) -> tuple[Any, Array]:
        return recurrent.scan(self.update, inputs, pool, rows, mode)

    def on_sequence(self, state: Array, inputs: Inputs) -> tuple[Array, Any]:
        return lax.scan(lambda state, token: self.update(state, *token), state, inputs)
