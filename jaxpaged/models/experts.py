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
from jaxpaged.sharding import AXIS, along, split

Choices = Annotated[Array, "tokens used"]
Routing = tuple[Hidden, Choices, Choices]  # The tokens, their experts, and those experts' shares.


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
        self.mesh, self.axis = weights.mesh, weights.axis("down_proj", count, hidden, width)

    def __call__(self, x: Hidden, chosen: Choices, shares: Choices) -> Hidden:
        def share(routing: Routing, own: tuple[Array, Array]) -> Array:
            return lax.psum(self._mix(routing, own, lax.axis_index(AXIS) * len(own[0])), AXIS)

        routing, weights = (x, chosen, shares), (self.gate_up_proj[...], self.down_proj[...])
        if self.axis is None:
            return self._mix(routing, weights, 0).astype(x.dtype)
        layout = along(None), along(0)
        return split(share, self.mesh, layout, along(None))(routing, weights).astype(x.dtype)

    def _mix(self, routing: Routing, weights: tuple[Array, Array], first: Array | int) -> Hidden:
        """What these experts, numbered from ``first``, add to each token."""
        (x, chosen, shares), (gate_up_proj, down_proj) = routing, weights
        tile, row, owners, height = _deal(chosen, self.down_proj.shape[0])
        tiles = jnp.zeros((len(owners), height, x.shape[-1]), x.dtype).at[tile, row].set(x[:, None])

        def expert(rows: Array, owner: Array) -> Array:
            gate, up = jnp.split(project(rows, gate_up_proj[owner]).astype(x.dtype), 2, axis=-1)
            inner = ACTIVATIONS[self.activation](gate) * up
            return project(inner, down_proj[owner]).astype(x.dtype)

        @jax.checkpoint  # or a gradient would keep a copy of an expert for every tile
        def visit(job: tuple[Array, Array]) -> Array:
            rows, owner = job
            here = (owner >= 0) & (owner < len(down_proj))
            return lax.cond(here, expert, lambda rows, _: jnp.zeros_like(rows), rows, owner)

        outputs = lax.map(visit, (tiles, owners - first))[tile, row]
        return jnp.sum(outputs * shares[..., None], axis=1)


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
