"""Grouped-query attention, with sliding, global and KV-sharing layers."""

from typing import Annotated, Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxpaged.models.config import ModelConfig
from jaxpaged.models.layers import Hidden, Linear, Norm, apply_each
from jaxpaged.models.weights.sources import Weights
from pallas_kernels.xla.dequantize import dequantize


class Attention(nnx.Module):
    """Attention's projections. ``kv.attend`` does the norms, RoPE, the write and attention."""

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
            hidden=x,
            output_projection=lambda: self._output_projection(q),
        )
        return self.o_proj(out.reshape(len(x), -1).astype(x.dtype)), kv

    def _output_projection(self, q: Array) -> Annotated[Array, "heads dim hidden"]:
        _, heads, dim = q.shape
        if type(self.o_proj) is Linear:
            return dequantize(self.o_proj.weight[...], q.dtype).T.reshape(heads, dim, -1)
        # A user has wrapped it, as with a LoRA. Its last output here is its bias.
        outputs = self.o_proj(jnp.eye(heads * dim + 1, heads * dim, dtype=q.dtype))
        return (outputs[:-1] - outputs[-1]).reshape(heads, dim, -1)
