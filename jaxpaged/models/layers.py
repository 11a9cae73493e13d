"""The parts of a decoder layer. Attributes are named as the checkpoints name them."""

from typing import Annotated, Any

import jax.numpy as jnp
from flax import nnx
from jax import Array, lax

from jaxpaged.models.config import ACTIVATIONS, ModelConfig
from jaxpaged.models.layout import split_look_up, split_project
from jaxpaged.models.weights import Weights

Hidden = Annotated[Array, "tokens hidden"]


def unit(x: Array, eps: float) -> Array:
    """``x`` over its root mean square along the last axis, in float32."""
    x = x.astype(jnp.float32)
    return x * lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps)


class Linear(nnx.Module):
    def __init__(self, weights: Weights, inputs: int, outputs: int, bias: bool = False) -> None:
        self.weight = weights.param("weight", outputs, inputs)
        self.bias = weights.param("bias", outputs) if bias else None
        self.mesh, self.axis = weights.mesh, weights.axis("weight", outputs, inputs)

    def __call__(self, x: Annotated[Array, "tokens in"]) -> Annotated[Array, "tokens out"]:
        y = split_project(x, self.weight[...], self.mesh, self.axis)
        return (y if self.bias is None else y + self.bias[...]).astype(x.dtype)


class Embedding(nnx.Module):
    def __init__(self, weights: Weights, vocab_size: int, width: int, scale: float) -> None:
        self.weight = weights.param("weight", vocab_size, width)
        self.mesh, self.axis = weights.mesh, weights.axis("weight", vocab_size, width)
        self.scale = scale

    def __call__(self, tokens: Annotated[Array, "tokens"]) -> Annotated[Array, "tokens width"]:
        rows = split_look_up(tokens, self.weight[...], self.mesh, self.axis)
        # Gemma was trained with the scale rounded to the model's dtype.
        return rows * jnp.asarray(self.scale, rows.dtype)


class Norm(nnx.Module):
    def __init__(self, weights: Weights, config: ModelConfig, width: int | None = None) -> None:
        self.weight = weights.param("weight", width or config.hidden_size)
        self.eps = config.eps
        self.offset = config.norm_offset
        self.in_float32 = config.norm_in_float32

    def multiplier(self) -> Annotated[Array, "width"]:
        """In float32, where Gemma 3's ``1 + weight`` loses none of the weight's bits."""
        weight = self.weight[...].astype(jnp.float32)
        return weight + self.offset if self.offset else weight

    def __call__(self, x: Annotated[Array, "... width"]) -> Annotated[Array, "... width"]:
        dtype = jnp.float32 if self.in_float32 else x.dtype
        return (unit(x, self.eps).astype(dtype) * self.multiplier().astype(dtype)).astype(x.dtype)


class MLP(nnx.Module):
    def __init__(self, weights: Weights, config: ModelConfig, width: int) -> None:
        hidden, bias = config.hidden_size, config.mlp_bias
        self.gate_proj = Linear(weights / "gate_proj", hidden, width, bias)
        self.up_proj = Linear(weights / "up_proj", hidden, width, bias)
        self.down_proj = Linear(weights / "down_proj", width, hidden, bias)
        self.activation = config.activation

    def __call__(self, x: Hidden) -> Hidden:
        return self.down_proj(ACTIVATIONS[self.activation](self.gate_proj(x)) * self.up_proj(x))


class Attention(nnx.Module):
    """The projections. The cache does the rest: norms, RoPE, the write and attention itself."""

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

    def __call__(self, x: Hidden, kv: Any) -> tuple[Hidden, Any]:
        q, k, v = (
            None if linear is None else linear(x).reshape(len(x), -1, self.head_dim)
            for linear in (self.q_proj, self.k_proj, self.v_proj)
        )
        out, kv = kv.attend(
            self.index,
            q,
            k,
            v,
            scale=self.scale,
            q_norm=None if self.q_norm is None else self.q_norm.multiplier(),
            k_norm=None if self.k_norm is None else self.k_norm.multiplier(),
            v_norm=self.v_norm,
            eps=self.eps,
        )
        return self.o_proj(out.reshape(len(x), -1).astype(x.dtype)), kv
