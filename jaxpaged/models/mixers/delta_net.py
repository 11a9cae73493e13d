"""Gated DeltaNet, as in Qwen3.5: a short convolution, and then the gated delta rule."""

import dataclasses
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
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
        self.is_tiled = config.tiled_out_proj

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
        if self.is_tiled:
            gated = tiled(gated, key_heads=k.shape[1])
        return self.out_proj(gated.reshape(len(x), -1).astype(x.dtype)), kv


def tiled(by_head: Annotated[Any, "n heads dim"], key_heads: int) -> Any:
    """Puts heads in a GGUF's order: the first of every key head, then the second, and so on."""
    grouped = by_head.reshape(len(by_head), key_heads, -1, by_head.shape[2])
    return grouped.swapaxes(1, 2).reshape(by_head.shape)


def as_served(name: str, matrix: np.ndarray, config: ModelConfig) -> np.ndarray:
    """Returns rows of any safetensors matrix, with their columns in the order of this model's."""
    if not (config.tiled_out_proj and name.endswith("linear_attn.out_proj.weight")):
        return matrix
    state = next(iter(config.kv_spec.states.values()))
    heads, key_dim, value_dim = state[MATRIX].shape
    key_heads = (state[CONV].shape[1] - heads * value_dim) // (2 * key_dim)
    return tiled(matrix.reshape(len(matrix), heads, -1), key_heads).reshape(matrix.shape)


def _unit_length(x: Array) -> Array:
    x = x.astype(jnp.float32)
    return x * lax.rsqrt((x * x).sum(axis=-1, keepdims=True) + 1e-6)
