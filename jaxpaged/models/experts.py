"""A mixture of experts, in which a token pays only for the experts that it uses."""

from typing import Annotated

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxpaged.device.sharding import AXIS, along, split
from jaxpaged.models.config import ACTIVATIONS, ExpertsConfig, ModelConfig
from jaxpaged.models.layers import Hidden, Linear, rms_norm
from jaxpaged.models.weights.linear import project, project_grouped
from jaxpaged.models.weights.sources import Weights
from pallas_kernels.formats.blocks import Matrix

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
        """Returns each token's experts, and their float32 shares of its output."""
        x = rms_norm(x, self.eps).astype(x.dtype) * self.scale[...] * x.shape[-1] ** -0.5
        [scores] = project(x, (self.proj.weight[...],))
        logits, chosen = lax.top_k(scores, self.used)
        return chosen, jax.nn.softmax(logits) * self.per_expert_scale[...][chosen]


class Experts(nnx.Module):
    MATRICES = ("gate_up_proj", "down_proj")

    def __init__(self, weights: Weights, config: ModelConfig, experts: ExpertsConfig) -> None:
        count, width, hidden = experts.count, experts.width, config.hidden_size
        self.gate_up_proj = weights.param("gate_up_proj", count, 2 * width, hidden)
        self.down_proj = weights.param("down_proj", count, hidden, width)
        self.activation = config.activation
        self.mesh, self.axis = weights.mesh, weights.axis("down_proj", count, hidden, width)

    def __call__(self, x: Hidden, chosen: Choices, shares: Choices) -> Hidden:
        def share(routing: Routing, own: tuple[Matrix, Matrix]) -> Array:
            return lax.psum(self._mix(routing, own, lax.axis_index(AXIS) * len(own[0])), AXIS)

        routing, weights = (x, chosen, shares), (self.gate_up_proj[...], self.down_proj[...])
        if self.axis is None:
            return self._mix(routing, weights, 0).astype(x.dtype)
        layout = along(None), along(0)
        return split(share, self.mesh, layout, along(None))(routing, weights).astype(x.dtype)

    def _mix(self, routing: Routing, weights: tuple[Matrix, Matrix], first: Array | int) -> Hidden:
        """Returns what these experts, numbered from ``first``, add to each token."""
        (x, chosen, shares), (gate_up_proj, down_proj) = routing, weights
        rows, experts = x.repeat(chosen.shape[1], axis=0), chosen.ravel() - first
        both = project_grouped(rows, gate_up_proj, experts).astype(x.dtype)
        gate, up = jnp.split(both, 2, axis=1)
        outputs = project_grouped(ACTIVATIONS[self.activation](gate) * up, down_proj, experts)
        outputs = outputs.astype(x.dtype).reshape(*chosen.shape, -1)
        return jnp.sum(outputs * shares[..., None], axis=1)


class ExpertsMLP(nnx.Module):
    """Experts in place of a layer's MLP, chosen by a plain linear ``gate``."""

    def __init__(self, weights: Weights, config: ModelConfig, experts: ExpertsConfig) -> None:
        self.gate = Linear(weights / "gate", config.hidden_size, experts.count)
        self.experts = Experts(weights / "experts", config, experts)
        self.used = experts.used
        self.shares_sum_to_one = config.shares_sum_to_one

    def __call__(self, x: Hidden) -> Hidden:
        shares, chosen = lax.top_k(jax.nn.softmax(self.gate(x).astype(jnp.float32)), self.used)
        if self.shares_sum_to_one:
            shares /= shares.sum(axis=1, keepdims=True)
        return self.experts(x, chosen, shares)
