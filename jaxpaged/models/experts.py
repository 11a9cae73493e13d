"""A mixture of experts, in which a token pays only for the experts that it uses."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxpaged.device.sharding import AXIS, along, split
from jaxpaged.models.config import ACTIVATIONS, ExpertsConfig, ModelConfig
from jaxpaged.models.layers import Hidden
from jaxpaged.models.weights.linear import project_grouped
from jaxpaged.models.weights.sources import Weights

Choices = Annotated[Array, "tokens used"]
Routing = tuple[Hidden, Choices, Choices]  # The tokens, their experts, and those experts' shares.


class Experts(nnx.Module):
    MATRICES = ("gate_up_proj", "down_proj")

    def __init__(self, weights: Weights, config: ModelConfig, experts: ExpertsConfig) -> None:
        count, width, hidden = experts.count, experts.width, config.hidden_size
        self.gate_up_proj = weights.param("gate_up_proj", count, 2 * width, hidden)
        self.down_proj = weights.param("down_proj", count, hidden, width)
        self.activation = config.activation
        self.mesh, self.axis = weights.mesh, weights.axis("down_proj", count, hidden, width)

    def __call__(self, x: Hidden, chosen: Choices, shares: Choices) -> Hidden:
        def share(routing: Routing, own: tuple[Any, ...]) -> Array:
            return lax.psum(self._mix(routing, own, lax.axis_index(AXIS) * len(own[0])), AXIS)

        routing, weights = (x, chosen, shares), self._parameters()
        if self.axis is None:
            return self._mix(routing, weights, 0).astype(x.dtype)
        layout = along(None), along(0)
        return split(share, self.mesh, layout, along(None))(routing, weights).astype(x.dtype)

    def _mix(self, routing: Routing, weights: tuple[Any, ...], first: Array | int) -> Hidden:
        """Returns what these experts, numbered from ``first``, add to each token."""
        x, chosen, shares = routing
        rows, experts = x.repeat(chosen.shape[1], axis=0), chosen.ravel() - first
        outputs = self._outputs(rows, experts, weights).astype(x.dtype).reshape(*chosen.shape, -1)
        return jnp.sum(outputs * shares[..., None], axis=1)

    def _parameters(self) -> tuple[Any, ...]:
        """Returns all that has an axis of experts, which a mesh divides."""
        return self.gate_up_proj[...], self.down_proj[...]

    def _outputs(self, rows: Hidden, experts: Array, parameters: tuple[Any, ...]) -> Array:
        gate_up_proj, down_proj = parameters
        both = project_grouped(rows, gate_up_proj, experts).astype(rows.dtype)
        gate, up = jnp.split(both, 2, axis=1)
        return project_grouped(ACTIVATIONS[self.activation](gate) * up, down_proj, experts)


class ClampedExperts(Experts):
    """gpt-oss's experts, which have biases, and clamp what goes into their activation."""

    def __init__(self, weights: Weights, config: ModelConfig, experts: ExpertsConfig) -> None:
        super().__init__(weights, config, experts)
        assert config.clamping is not None
        count = experts.count
        self.gate_up_proj_bias = weights.param("gate_up_proj_bias", count, 2 * experts.width)
        self.down_proj_bias = weights.param("down_proj_bias", count, config.hidden_size)
        self.alpha, self.limit = config.clamping.alpha, config.clamping.limit

    def _parameters(self) -> tuple[Any, ...]:
        return *super()._parameters(), self.gate_up_proj_bias[...], self.down_proj_bias[...]

    def _outputs(self, rows: Hidden, experts: Array, parameters: tuple[Any, ...]) -> Array:
        gate_up_proj, down_proj, *biases = parameters
        # On a mesh, another device's expert must add nothing here.
        gate_up_bias, down_bias = (
            x.at[experts].get(mode="fill", fill_value=0, wrap_negative_indices=False)
            for x in biases
        )
        both = (project_grouped(rows, gate_up_proj, experts) + gate_up_bias).astype(rows.dtype)
        gate, up = jnp.split(both, 2, axis=1)
        gate, up = jnp.minimum(gate, self.limit), jnp.clip(up, -self.limit, self.limit)
        inner = gate * jax.nn.sigmoid(self.alpha * gate) * (up + 1)
        return project_grouped(inner, down_proj, experts) + down_bias
