"""Gemma 4's mixture of experts, in which a token pays only for the experts that it uses.

On a CPU, ``lax.ragged_dot`` multiplies every row by every expert. So the rows are dealt into
tiles of one expert each, and a loop of fixed length, which can be differentiated, visits them.
"""

from typing import Annotated

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxpaged.models.config import ACTIVATIONS, ExpertsConfig, ModelConfig
from jaxpaged.models.layers import Hidden, Linear, unit
from jaxpaged.models.linear import project
from jaxpaged.models.weights import Weights

Choices = Annotated[Array, "tokens used"]


class Router(nnx.Module):
    def __init__(self, weights: Weights, config: ModelConfig, experts: ExpertsConfig) -> None:
        self.proj = Linear(weights / "proj", config.hidden_size, experts.count)
        self.scale = weights.param("scale", config.hidden_size)
        self.per_expert_scale = weights.param("per_expert_scale", experts.count)
        self.used = experts.used
        self.eps = config.eps

    def __call__(self, x: Hidden) -> tuple[Choices, Choices]:
        """Each token's experts, and their float32 shares of its output."""
        x = unit(x, self.eps).astype(x.dtype) * self.scale[...] * x.shape[-1] ** -0.5
        logits, chosen = lax.top_k(project(x, self.proj.weight[...]), self.used)
        return chosen, jax.nn.softmax(logits) * self.per_expert_scale[...][chosen]


class Experts(nnx.Module):
    def __init__(self, weights: Weights, config: ModelConfig, experts: ExpertsConfig) -> None:
        count, width, hidden = experts.count, experts.width, config.hidden_size
        self.gate_up_proj = weights.param("gate_up_proj", count, 2 * width, hidden)
        self.down_proj = weights.param("down_proj", count, hidden, width)
        self.activation = config.activation

    def __call__(self, x: Hidden, chosen: Choices, shares: Choices) -> Hidden:
        gate_up_proj, down_proj = self.gate_up_proj[...], self.down_proj[...]
        count = len(down_proj)
        tile, row, owners, height = _deal(chosen, count)
        tiles = jnp.zeros((len(owners), height, x.shape[-1]), x.dtype).at[tile, row].set(x[:, None])

        def expert(rows: Array, owner: Array) -> Array:
            gate, up = jnp.split(project(rows, gate_up_proj[owner]).astype(x.dtype), 2, axis=-1)
            inner = ACTIVATIONS[self.activation](gate) * up
            return project(inner, down_proj[owner]).astype(x.dtype)

        @jax.checkpoint  # or a gradient would keep a copy of an expert for every tile
        def visit(job: tuple[Array, Array]) -> Array:
            rows, owner = job
            return lax.cond(owner < count, expert, lambda rows, _: rows, rows, owner)

        outputs = lax.map(visit, (tiles, owners))[tile, row]
        return jnp.sum(outputs * shares[..., None], axis=1).astype(x.dtype)


def _deal(chosen: Choices, count: int) -> tuple[Choices, Choices, Annotated[Array, "tiles"], int]:
    """Each choice's tile and row, each tile's expert (``count`` if it is empty), and their height.

    The height is an even share of the choices, so padding at most doubles the work. It depends
    on the shapes alone, so a token's result does not depend on what its neighbours choose.
    """
    height = -(-chosen.size // count)
    most_tiles = (chosen.size + min(count, chosen.size) * (height - 1)) // height
    running = jnp.cumsum(chosen.reshape(-1, 1) == jnp.arange(count), axis=0, dtype=jnp.int32)
    rank = jnp.take_along_axis(running, chosen.reshape(-1, 1), axis=1).reshape(chosen.shape) - 1
    needed = -(-running[-1] // height)
    tile = (jnp.cumsum(needed) - needed)[chosen] + rank // height
    owners = jnp.full(most_tiles, count, chosen.dtype).at[tile].set(chosen)
    return tile, rank % height, owners, height
