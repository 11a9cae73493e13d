"""The parts of a decoder layer. Attributes are named as the checkpoints name them."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax
from jax.typing import DTypeLike

from jaxpaged.models.config import ACTIVATIONS, ModelConfig
from jaxpaged.models.weights.forms import WeightForm
from jaxpaged.models.weights.linear import look_up, project
from jaxpaged.models.weights.sources import Weights
from pallas_kernels.xla.dequantize import dequantize

Hidden = Annotated[Array, "tokens hidden"]


def rms_norm(x: Array, eps: float) -> Array:
    """Divides ``x`` by its root mean square along the last axis, in float32."""
    x = x.astype(jnp.float32)
    return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)


class Linear(nnx.Module):
    MATRICES = ("weight",)

    def __init__(self, weights: Weights, inputs: int, outputs: int, bias: bool = False) -> None:
        self.weight = weights.param("weight", outputs, inputs)
        self.bias = weights.param("bias", outputs) if bias else None
        self.mesh, self.axis = weights.mesh, weights.axis("weight", outputs, inputs)

    def __call__(self, x: Annotated[Array, "tokens in"]) -> Annotated[Array, "tokens out"]:
        [y] = _project([self], x)
        return y


def apply_each(layers: Sequence[Callable[[Hidden], Array]], x: Hidden) -> list[Array]:
    """Returns each layer's output. Layers that a user has not wrapped share one matmul."""
    plain = [layer for layer in layers if type(layer) is Linear]
    if len(plain) == len(layers) and len({layer.axis for layer in plain}) == 1:
        return _project(plain, x)
    return [layer(x) for layer in layers]


def matrix_of(layer: Any, inputs: int, dtype: DTypeLike) -> Annotated[Array, "out in"]:
    """Returns the matrix that a linear layer multiplies by, also if a user has wrapped it."""
    if type(layer) is Linear:
        return dequantize(layer.weight[...], dtype)
    outputs = layer(jnp.eye(inputs + 1, inputs, dtype=dtype))  # The last is its bias.
    return (outputs[:-1] - outputs[-1]).T


def _project(layers: Sequence[Linear], x: Hidden) -> list[Array]:
    matrices = tuple(layer.weight[...] for layer in layers)
    products = project(x, matrices, layers[0].mesh, layers[0].axis)
    return [
        (y if layer.bias is None else y + layer.bias[...]).astype(x.dtype)
        for layer, y in zip(layers, products, strict=True)
    ]


class Embedding(nnx.Module):
    MATRICES = ("weight",)

    def __init__(self, weights: Weights, vocab_size: int, width: int, scale: float) -> None:
        self.weight = weights.param("weight", vocab_size, width)
        self.mesh, self.axis = weights.mesh, weights.axis("weight", vocab_size, width)
        self.scale = scale
        self.widens_to = None if weights.form is WeightForm.FLOAT else weights.dtype  # Of its rows.

    def __call__(self, tokens: Annotated[Array, "tokens"]) -> Annotated[Array, "tokens width"]:
        dtype = self.widens_to or self.weight.dtype
        rows = look_up(tokens, self.weight[...], dtype, self.mesh, self.axis)
        # Gemma was trained with the scale rounded to the model's dtype.
        return rows * jnp.asarray(self.scale, rows.dtype)


class Norm(nnx.Module):
    def __init__(self, weights: Weights, config: ModelConfig, width: int | None = None) -> None:
        self.weight = weights.param("weight", width or config.hidden_size)
        self.eps = config.eps
        self.offset = config.norm_offset
        self.in_float32 = config.norm_in_float32

    def multiplier(self) -> Annotated[Array, "width"]:
        """Returns the weight plus any offset, added in float32 so that no bits are lost."""
        weight = self.weight[...]
        return weight.astype(jnp.float32) + self.offset if self.offset else weight

    def __call__(self, x: Annotated[Array, "... width"]) -> Annotated[Array, "... width"]:
        dtype = jnp.float32 if self.in_float32 else x.dtype
        normed = rms_norm(x, self.eps).astype(dtype)
        return (normed * self.multiplier().astype(dtype)).astype(x.dtype)


class MLP(nnx.Module):
    def __init__(self, weights: Weights, config: ModelConfig, width: int) -> None:
        hidden, bias = config.hidden_size, config.mlp_bias
        self.gate_proj = Linear(weights / "gate_proj", hidden, width, bias)
        self.up_proj = Linear(weights / "up_proj", hidden, width, bias)
        self.down_proj = Linear(weights / "down_proj", width, hidden, bias)
        self.activation = config.activation

    def __call__(self, x: Hidden) -> Hidden:
        gate, up = apply_each([self.gate_proj, self.up_proj], x)
        return self.down_proj(ACTIVATIONS[self.activation](gate) * up)
