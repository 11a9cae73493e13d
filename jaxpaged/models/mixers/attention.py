"""Grouped-query attention, with sliding, global and KV-sharing layers."""

from typing import Annotated, Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxpaged.cache.rotary import join_rotated
from jaxpaged.models.config import ModelConfig
from jaxpaged.models.layers import Hidden, Linear, Norm, apply_each, matrix_of
from jaxpaged.models.weights.sources import Weights


class Attention(nnx.Module):
    """Attention's projections. ``kv.attend`` does the norms, RoPE, the write and attention."""

    # Set only where they act, since a wrapped model's fingerprint lists its layers' attributes.
    query_growth = 0.0
    is_gated = False
    has_sinks = False
    rotated_front = 0

    def __init__(self, weights: Weights, config: ModelConfig, index: int) -> None:
        spec, hidden, bias = config.layers[index], config.hidden_size, config.qkv_bias
        q_width, kv_width = spec.q_heads * spec.head_dim, spec.kv_heads * spec.head_dim
        has_k = spec.donor is None
        has_v = has_k and not (config.global_k_is_v and spec.window is None)
        self.q_proj = Linear(
            weights / "q_proj", hidden, q_width * (1 + config.gated_attention), bias
        )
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
        if config.gated_attention:
            self.is_gated = True
        if spec.has_sinks:
            self.has_sinks, self.sinks = True, weights.param("sinks", spec.q_heads)
        if config.rotates_first_dims:
            self.rotated_front = spec.rotated_dim

    def __call__(self, x: Hidden, kv: Any) -> tuple[Hidden, Any]:
        present = [layer for layer in (self.q_proj, self.k_proj, self.v_proj) if layer is not None]
        q, *keys_and_values = (y.reshape(len(x), -1, self.head_dim) for y in apply_each(present, x))
        if self.is_gated:  # Each head has its query, and then its gate.
            q, gate = q[:, ::2], q[:, 1::2]
        if self.query_growth:  # RoPE is linear, so this may come before it.
            periods = (kv.positions // self.period).astype(jnp.float32)
            q = (q * (1 + self.query_growth * jnp.log1p(periods))[:, None, None]).astype(q.dtype)
        out, kv = kv.attend(
            self.index,
            self._in_rope_order(q),
            *map(self._in_rope_order, keys_and_values[:1]),
            *keys_and_values[1:],
            scale=self.scale,
            q_norm=self._multiplier(self.q_norm),
            k_norm=self._multiplier(self.k_norm),
            v_norm=self.v_norm,
            eps=self.eps,
            sinks=self.sinks[...] if self.has_sinks else None,
            hidden=x,
            output_projection=lambda: self._output_projection(q),
        )
        if self.is_gated:
            out *= jax.nn.sigmoid(gate)
        return self.o_proj(out.reshape(len(x), -1).astype(x.dtype)), kv

    def _output_projection(self, q: Array) -> Annotated[Array, "heads dim hidden"]:
        _, heads, dim = q.shape
        return matrix_of(self.o_proj, heads * dim, q.dtype).T.reshape(heads, dim, -1)

    def _multiplier(self, norm: Norm | None) -> Annotated[Array, "dim"] | None:
        return None if norm is None else self._in_rope_order(norm.multiplier())

    def _in_rope_order(self, x: Annotated[Array, "... dim"]) -> Annotated[Array, "... dim"]:
        if not self.rotated_front:
            return x
        return join_rotated(x[..., : self.rotated_front], x[..., self.rotated_front :])
