"""A mixture of experts, in which a token pays only for the experts that it uses."""

import dataclasses
from typing import Annotated, Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxpaged.device.sharding import AXIS, along, split
from jaxpaged.models.config import ACTIVATIONS, ExpertsConfig, ModelConfig
from jaxpaged.models.layers import MLP, Hidden, Linear, rms_norm
from jaxpaged.models.weights.linear import project, project_grouped
from jaxpaged.models.weights.sources import Weights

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


def experts_mlp(weights: Weights, config: ModelConfig, experts: ExpertsConfig) -> nnx.Module:
    """Returns the experts that stand in place of a layer's MLP, with the family's own router."""
    if config.clamping:
        return ClampedExpertsMLP(weights, config, experts)
    return (GroupedExpertsMLP if config.routing else ExpertsMLP)(weights, config, experts)


class ExpertsMLP(nnx.Module):
    """Qwen's: a plain linear ``gate`` chooses, and any shared expert has a gate of its own."""

    has_shared_expert = False  # Set only if it has, as in `Attention`.

    def __init__(self, weights: Weights, config: ModelConfig, experts: ExpertsConfig) -> None:
        self.gate = Linear(weights / "gate", config.hidden_size, experts.count)
        self.experts = Experts(weights / "experts", config, experts)
        self.used = experts.used
        self.shares_sum_to_one = config.shares_sum_to_one
        if width := config.shared_expert_width:
            self.has_shared_expert = True
            self.shared_expert = MLP(weights / "shared_expert", config, width)
            self.shared_expert_gate = Linear(weights / "shared_expert_gate", config.hidden_size, 1)

    def __call__(self, x: Hidden) -> Hidden:
        shares, chosen = lax.top_k(jax.nn.softmax(self.gate(x).astype(jnp.float32)), self.used)
        if self.shares_sum_to_one:
            shares /= shares.sum(axis=1, keepdims=True)
        mixed = self.experts(x, chosen, shares)
        if not self.has_shared_expert:
            return mixed
        return mixed + jax.nn.sigmoid(self.shared_expert_gate(x)) * self.shared_expert(x)


class ClampedExpertsMLP(nnx.Module):
    """gpt-oss's: the shares are a softmax over the chosen experts alone."""

    def __init__(self, weights: Weights, config: ModelConfig, experts: ExpertsConfig) -> None:
        self.router = Linear(weights / "router", config.hidden_size, experts.count, bias=True)
        self.experts = ClampedExperts(weights / "experts", config, experts)
        self.used = experts.used

    def __call__(self, x: Hidden) -> Hidden:
        logits, chosen = lax.top_k(self.router(x).astype(jnp.float32), self.used)
        return self.experts(x, chosen, jax.nn.softmax(logits))


class GroupedRouter(nnx.Module):
    """Scores each expert by itself. A learned bias shifts the choice, but not the shares."""

    def __init__(self, weights: Weights, config: ModelConfig, experts: ExpertsConfig) -> None:
        assert config.routing is not None
        self.weight = weights.param("weight", experts.count, config.hidden_size)
        self.e_score_correction_bias = weights.param("e_score_correction_bias", experts.count)
        self.groups, self.used_groups, self.scale = dataclasses.astuple(config.routing)
        self.used, self.shares_sum_to_one = experts.used, config.shares_sum_to_one

    def __call__(self, x: Hidden) -> tuple[Choices, Choices]:
        """Returns each token's experts, and their float32 shares of its output."""
        scores = jax.nn.sigmoid(project(x, (self.weight[...],))[0])
        ranking = scores + self.e_score_correction_bias[...]
        if self.used_groups < self.groups:  # A group counts for its two best experts.
            by_group = ranking.reshape(len(x), self.groups, -1)
            _, best = lax.top_k(lax.top_k(by_group, 2)[0].sum(axis=2), self.used_groups)
            is_used = (best[..., None] == jnp.arange(self.groups)).any(axis=1)
            ranking = jnp.where(is_used[..., None], by_group, -jnp.inf).reshape(ranking.shape)
        _, chosen = lax.top_k(ranking, self.used)
        shares = jnp.take_along_axis(scores, chosen, axis=1)
        if self.shares_sum_to_one:
            shares /= shares.sum(axis=1, keepdims=True) + 1e-20
        return chosen, shares * self.scale


class GroupedExpertsMLP(nnx.Module):
    """DeepSeek's: experts that are chosen by group, beside any that every token uses."""

    def __init__(self, weights: Weights, config: ModelConfig, experts: ExpertsConfig) -> None:
        self.gate = GroupedRouter(weights / "gate", config, experts)
        self.experts = Experts(weights / "experts", config, experts)
        width = config.shared_expert_width
        self.shared_experts = MLP(weights / "shared_experts", config, width) if width else None

    def __call__(self, x: Hidden) -> Hidden:
        mixed = self.experts(x, *self.gate(x))
        return mixed if self.shared_experts is None else mixed + self.shared_experts(x)
