"""How each family chooses a token's experts, and joins them with any that every token uses."""

import dataclasses

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from jaxpaged.models.config import ExpertsConfig, ModelConfig
from jaxpaged.models.experts import Choices, ClampedExperts, Experts
from jaxpaged.models.layers import MLP, Hidden, Linear, rms_norm
from jaxpaged.models.weights.linear import project
from jaxpaged.models.weights.sources import Weights


class Router(nnx.Module):
    """Gemma 4's, whose layer puts the experts beside its MLP."""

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
