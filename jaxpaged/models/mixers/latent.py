"""DeepSeek's latent attention (arXiv 2405.04434), which never forms a key or a value.

Every head's keys and values are projections of one latent. So the keys' projection is folded into
the queries, and the values' is applied to the weighted sum of latents.
"""

import dataclasses
import functools
from typing import Annotated, Any

import jax.numpy as jnp
from flax import nnx
from jax import Array

from jaxpaged.cache.layer_specs import LatentSpec
from jaxpaged.models.config import ModelConfig
from jaxpaged.models.layers import Hidden, Linear, Norm, apply_each, matrix_of
from jaxpaged.models.weights.sources import Weights

_einsum = functools.partial(jnp.einsum, precision="highest")


class LatentAttention(nnx.Module):
    def __init__(self, weights: Weights, config: ModelConfig, index: int) -> None:
        spec, sizes, hidden = config.layers[index], config.latent, config.hidden_size
        assert isinstance(spec, LatentSpec) and sizes is not None
        heads, rank, bias = spec.q_heads, sizes.query_rank, config.qkv_bias
        q_width = heads * (sizes.key_dim + spec.rotated_dim)
        inner = dataclasses.replace(config, eps=1e-6)  # transformers ignores rms_norm_eps here.
        self.q_proj = None if rank else Linear(weights / "q_proj", hidden, q_width)
        if rank:
            self.q_a_proj = Linear(weights / "q_a_proj", hidden, rank, bias)
            self.q_a_layernorm = Norm(weights / "q_a_layernorm", inner, rank)
            self.q_b_proj = Linear(weights / "q_b_proj", rank, q_width)
        self.kv_a_proj_with_mqa = Linear(
            weights / "kv_a_proj_with_mqa", hidden, spec.head_dim, bias
        )
        self.kv_a_layernorm = Norm(weights / "kv_a_layernorm", inner, spec.latent_dim)
        kv_width = heads * (sizes.key_dim + sizes.value_dim)
        self.kv_b_proj = Linear(weights / "kv_b_proj", spec.latent_dim, kv_width)
        self.o_proj = Linear(weights / "o_proj", heads * sizes.value_dim, hidden, bias)
        self.index, self.heads, self.scale = index, heads, config.score_scale
        self.latent_dim, self.key_dim = spec.latent_dim, sizes.key_dim
        self.interleaved = sizes.interleaved

    def __call__(self, x: Hidden, kv: Any) -> tuple[Hidden, Any]:
        first = self.q_a_proj if self.q_proj is None else self.q_proj
        q, compressed = apply_each([first, self.kv_a_proj_with_mqa], x)
        if self.q_proj is None:
            q = self.q_b_proj(self.q_a_layernorm(q))
        q, q_rotated = jnp.split(q.reshape(len(x), self.heads, -1), [self.key_dim], axis=2)
        latent, k_rotated = jnp.split(compressed, [self.latent_dim], axis=1)
        both = matrix_of(self.kv_b_proj, self.latent_dim, x.dtype)
        to_keys, to_values = jnp.split(
            both.reshape(self.heads, -1, self.latent_dim), [self.key_dim], 1
        )
        out, kv = kv.attend_latent(
            self.index,
            _einsum("thk,hkl->thl", q, to_keys),
            self._in_halves(q_rotated),
            self.kv_a_layernorm(latent),
            self._in_halves(k_rotated),
            scale=self.scale,
            hidden=x,
            output_projection=lambda: self._output_projection(to_values),
        )
        return self.o_proj(_einsum("thl,hvl->thv", out, to_values).reshape(len(x), -1)), kv

    def _in_halves(self, x: Array) -> Array:
        """Puts the dims that RoPE pairs into two halves, if they come side by side."""
        return jnp.concatenate([x[..., ::2], x[..., 1::2]], axis=-1) if self.interleaved else x

    def _output_projection(self, to_values: Array) -> Annotated[Array, "heads latent_dim hidden"]:
        heads, dim, _ = to_values.shape
        matrix = matrix_of(self.o_proj, heads * dim, to_values.dtype)
        return _einsum("hvl,whv->hlw", to_values, matrix.reshape(-1, heads, dim))
