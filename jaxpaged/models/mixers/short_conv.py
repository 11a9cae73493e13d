"""A short causal convolution, and LFM2's layer that puts one between two gates."""

from typing import Annotated, Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxpaged.models.config import ModelConfig
from jaxpaged.models.layers import Hidden, Linear
from jaxpaged.models.weights.sources import Weights

CONV = "conv"  # The name of its state.
Channels = Annotated[Array, "tokens channels"]


class CausalConv(nnx.Module):
    """A filter for each channel. The cache carries the last inputs."""

    def __init__(self, weights: Weights, config: ModelConfig, index: int) -> None:
        kept, channels = config.kv_spec.states[index][CONV].shape
        self.weight = weights.param("weight", channels, 1, kept + 1)
        self.bias = weights.param("bias", channels) if config.conv_bias else None
        self.index = index

    def __call__(self, x: Channels, kv: Any) -> tuple[Channels, Any]:
        out, kv = kv.convolve(self.index, CONV, x, self.weight[...][:, 0])
        return out if self.bias is None else out + self.bias[...], kv


class ShortConv(nnx.Module):
    def __init__(self, weights: Weights, config: ModelConfig, index: int) -> None:
        hidden, bias = config.hidden_size, config.conv_bias
        self.in_proj = Linear(weights / "in_proj", hidden, 3 * hidden, bias)
        self.conv = CausalConv(weights / "conv", config, index)
        self.out_proj = Linear(weights / "out_proj", hidden, hidden, bias)

    def __call__(self, x: Hidden, kv: Any) -> tuple[Hidden, Any]:
        input_gate, output_gate, x = jnp.split(self.in_proj(x), 3, axis=1)
        x, kv = self.conv(input_gate * x, kv)
        return self.out_proj(output_gate * x), kv
