"""Gated DeltaNet, as in Qwen3.5: a short convolution, and then the gated delta rule."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxpaged.models.config import ACTIVATIONS, ModelConfig
from jaxpaged.models.layers import Hidden, Linear, Norm, apply_each
from jaxpaged.models.mixers.short_conv import CONV, CausalConv
from jaxpaged.models.weights.sources import Weights

MATRIX = "matrix"  # The name of its second state.


class GatedDeltaNet(nnx.Module):
    """The projections, gates and norms. The cache carries the two states."""

    def __init__(self, weights: Weights, config: ModelConfig, index: int) -> None:
        hidden, state = config.hidden_size, config.kv_spec.states[index]
        (heads, self.key_dim, self.value_dim), channels = state[MATRIX].shape, state[CONV].shape[1]
        width = heads * self.value_dim
        self.in_proj_qkv = Linear(weights / "in_proj_qkv", hidden, channels)
        self.in_proj_z = Linear(weights / "in_proj_z", hidden, width)
        self.in_proj_b = Linear(weights / "in_proj_b", hidden, heads)
        self.in_proj_a = Linear(weights / "in_proj_a", hidden, heads)
        self.conv1d = CausalConv(weights / "conv1d", config, index)
        self.A_log = weights.param("A_log", heads)
        self.dt_bias = weights.param("dt_bias", heads)
        # Unlike the model's other norms, this one multiplies by its weight as it is.
        plain = dataclasses.replace(config, norm_offset=0.0, norm_in_float32=False)
        self.norm = Norm(weights / "norm", plain, self.value_dim)
        self.out_proj = Linear(weights / "out_proj", width, hidden)
        self.index, self.activation = index, config.activation

    def __call__(self, x: Hidden, kv: Any) -> tuple[Hidden, Any]:
        projections = self.in_proj_qkv, self.in_proj_z, self.in_proj_b, self.in_proj_a
        mixed, gate, strength, step = apply_each(projections, x)
        mixed, kv = self.conv1d(mixed, kv)
        key_width = (mixed.shape[1] - gate.shape[1]) // 2
        q, k, v = jnp.split(ACTIVATIONS[self.activation](mixed), [key_width, 2 * key_width], axis=1)
        q, k = (_unit_length(y.reshape(len(x), -1, self.key_dim)) for y in (q, k))
        v, gate = (y.reshape(len(x), -1, self.value_dim) for y in (v, gate))
        step = jax.nn.softplus(step.astype(jnp.float32) + self.dt_bias[...])
        log_decay = -jnp.exp(self.A_log[...].astype(jnp.float32)) * step
        beta = jax.nn.sigmoid(strength.astype(jnp.float32))
        out, kv = kv.delta_rule(self.index, MATRIX, q * self.key_dim**-0.5, k, v, log_decay, beta)
        gated = self.norm(out) * jax.nn.silu(gate.astype(jnp.float32))
        return self.out_proj(gated.reshape(len(x), -1).astype(x.dtype)), kv


def _unit_length(x: Array) -> Array:
    x = x.astype(jnp.float32)
    return x * lax.rsqrt((x * x).sum(axis=-1, keepdims=True) + 1e-6)
