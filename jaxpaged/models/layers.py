"""The parts of a decoder layer. Attributes are named as the checkpoints name them."""

from collections.abc import Callable, Sequence
from typing import Annotated, Any

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxpaged.models.config import ACTIVATIONS, ModelConfig
from jaxpaged.models.weights.layout import split_look_up, split_project
from jaxpaged.models.weights.sources import Weights

Hidden = Annotated[Array, "tokens hidden"]


def rms_norm(x: Array, eps: float) -> Array:
    """``x`` over its root mean square along the last axis, in float32."""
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
    """Each layer's output. Plain ones, which a user has not wrapped, go through one product."""
    plain = [layer for layer in layers if type(layer) is Linear]
    if len(plain) == len(layers) and len({layer.axis for layer in plain}) == 1:
        return _project(plain, x)
    return [layer(x) for layer in layers]


def _project(layers: Sequence[Linear], x: Hidden) -> list[Array]:
    matrices = tuple(layer.weight[...] for layer in layers)
    products = split_project(x, matrices, layers[0].mesh, layers[0].axis)
    return [
        (y if layer.bias is None else y + layer.bias[...]).astype(x.dtype)
        for layer, y in zip(layers, products, strict=True)
    ]


class Embedding(nnx.Module):
    MATRICES = ("weight",)
    widens_to: str | None = None  # The dtype of its rows, unless the model's form is float.

    def __init__(self, weights: Weights, vocab_size: int, width: int, scale: float) -> None:
        self.weight = weights.param("weight", vocab_size, width)
        self.mesh, self.axis = weights.mesh, weights.axis("weight", vocab_size, width)
        self.scale = scale
        self.widens_to = weights.dtype

    def __call__(self, tokens: Annotated[Array, "tokens"]) -> Annotated[Array, "tokens width"]:
        dtype = self.widens_to or self.weight.dtype
        rows = split_look_up(tokens, self.weight[...], dtype, self.mesh, self.axis)
        # Gemma was trained with the scale rounded to the model's dtype.
        return rows * jnp.asarray(self.scale, rows.dtype)


class Norm(nnx.Module):
    def __init__(self, weights: Weights, config: ModelConfig, width: int | None = None) -> None:
        self.weight = weights.param("weight", width or config.hidden_size)
        self.eps = config.eps
        self.offset = config.norm_offset
        self.in_float32 = config.norm_in_float32

    def multiplier(self) -> Annotated[Array, "width"]:
        """Gemma 3's ``1 + weight`` is in float32, where it loses none of the weight's bits."""
        weight = self.weight[...]
        return weight.astype(jnp.float32) + self.offset if self.offset else weight

    def __call__(self, x: Annotated[Array, "... width"]) -> Annotated[Array, "... width"]:
        dtype = jnp.float32 if self.in_float32 else x.dtype
        return (rms_norm(x, self.eps).astype(dtype) * self.multiplier().astype(dtype)).astype(
            x.dtype
        )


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


class Attention(nnx.Module):
    """The projections. The cache does the rest: norms, RoPE, the write and attention itself."""

    # Set only where it acts, since a wrapped model's fingerprint lists its layers' attributes.
    query_growth = 0.0

    def __init__(self, weights: Weights, config: ModelConfig, index: int) -> None:
        spec, hidden, bias = config.layers[index], config.hidden_size, config.qkv_bias
        q_width, kv_width = spec.q_heads * spec.head_dim, spec.kv_heads * spec.head_dim
        has_k = spec.donor is None
        has_v = has_k and not (config.global_k_is_v and spec.window is None)
        self.q_proj = Linear(weights / "q_proj", hidden, q_width, bias)
        self.k_proj = Linear(weights / "k_proj", hidden, kv_width, bias) if has_k else None
        self.v_proj = Linear(weights / "v_proj", hidden, kv_width, bias) if has_v else None
        self.o_proj = Linear(weights / "o_proj", q_width, hidden, config.output_bias)
        norm_q, norm_k = config.qk_norm, config.qk_norm and has_k
        self.q_norm = Norm(weights / "q_norm", config, spec.head_dim) if norm_q else None
        self.k_norm = Norm(weights / "k_norm", config, spec.head_dim) if norm_k else None
        self.index = index
        self.head_dim = spec.head_dim
        self.scale = config.score_scale
        self.v_norm = config.v_norm and has_k
        self.eps = config.eps
        if config.query_growth:
            self.query_growth, self.period = config.query_growth, config.query_growth_period

    def __call__(self, x: Hidden, kv: Any) -> tuple[Hidden, Any]:
        present = [layer for layer in (self.q_proj, self.k_proj, self.v_proj) if layer is not None]
        q, *keys_and_values = (y.reshape(len(x), -1, self.head_dim) for y in apply_each(present, x))
        if self.query_growth:  # RoPE is linear, so this may come before it.
            periods = (kv.positions // self.period).astype(jnp.float32)
            q = (q * (1 + self.query_growth * jnp.log1p(periods))[:, None, None]).astype(q.dtype)
        out, kv = kv.attend(
            self.index,
            q,
            *keys_and_values,
            scale=self.scale,
            q_norm=None if self.q_norm is None else self.q_norm.multiplier(),
            k_norm=None if self.k_norm is None else self.k_norm.multiplier(),
            v_norm=self.v_norm,
            eps=self.eps,
        )
        return self.o_proj(out.reshape(len(x), -1).astype(x.dtype)), kv
