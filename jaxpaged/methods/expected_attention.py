"""Devoto et al., "Expected Attention: KV Cache Compression by Estimating Attention from Future
Queries Distribution"."""

import dataclasses
import functools
from typing import Annotated

import jax
import jax.numpy as jnp
from jax import Array

from jaxpaged import validate
from jaxpaged.cache.compression.tokens import Chunk, Scores, Tokens
from jaxpaged.cache.registry import register

_einsum = functools.partial(jnp.einsum, precision="highest")


@register
@dataclasses.dataclass(frozen=True)
class ExpectedAttention:
    """Ranks tokens by the attention that queries yet to come should give them, times their values.

    It takes those queries to be Gaussian, with the mean and covariance that the past ones had
    before RoPE, and rotates them by the mean of the coming rotations.

    Args:
        future: How many coming positions that mean is over.
        sinks: How many first tokens always stay. Their queries are left out, as they are outliers.
        epsilon: What is added to the attention, so that large values count by themselves too.

    Paper: https://arxiv.org/abs/2510.00636
    """

    future: int = 512
    sinks: int = 4
    epsilon: float = 0.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "future", validate.integer("future", self.future, most=2**20))
        object.__setattr__(self, "sinks", validate.integer("sinks", self.sinks, least=0))
        object.__setattr__(self, "epsilon", validate.number("epsilon", self.epsilon))

    @property
    def always_keeps(self) -> int:
        """The smallest budget that this score can work with."""
        return self.sinks

    def tally(self, chunk: Chunk) -> tuple[Array, Array, Array]:
        """Returns the count of the queries, their sum, and the sum of their outer products."""
        counts = chunk.positions >= self.sinks
        queries = jnp.where(counts[:, None], chunk.queries, 0)
        return counts.sum(), queries.sum(axis=1), _einsum("hnd,hne->hde", queries, queries)

    def __call__(self, tokens: Tokens) -> Scores:
        # RoPE turns dim i with dim i + dim / 2, so this vector turns into cosines and then sines.
        unit = jnp.repeat(jnp.array([1.0, 0.0]), tokens.keys.shape[2] // 2)
        mean_turn = tokens.rotate(unit, tokens.length + jnp.arange(self.future)).mean(axis=0)
        competes = tokens.positions >= self.sinks
        weights = _expected_weights(
            tokens.keys * tokens.scale, tokens.bias, competes, mean_turn, *tokens.tallies
        )
        scores = (weights + self.epsilon) * jnp.linalg.norm(tokens.values, axis=2)
        return jnp.where(competes, scores, jnp.inf)


@jax.jit  # So that layers share one trace.
def _expected_weights(
    keys: Annotated[Array, "kv_heads tokens dim"],
    bias: Annotated[Array, "kv_heads tokens"],
    competes: Annotated[Array, "kv_heads tokens"],
    mean_turn: Annotated[Array, "dim"],
    count: Annotated[Array, ""],
    sums: Annotated[Array, "heads dim"],
    products: Annotated[Array, "heads dim dim"],
) -> Scores:
    kv_heads, _, dim = keys.shape
    mean = sums.reshape(kv_heads, -1, dim) / jnp.maximum(count, 1)
    covariance = products.reshape(kv_heads, -1, dim, dim) / jnp.maximum(count, 1)
    covariance -= mean[..., None] * mean[..., None, :]
    # Turning the keys back gives the same products as turning the queries forward.
    (a, b), (cos, sin) = jnp.split(keys, 2, axis=2), jnp.split(mean_turn, 2)
    keys = jnp.concatenate([a * cos + b * sin, b * cos - a * sin], axis=2)
    # The log of the mean of exp(q . k) over Gaussian queries.
    slopes = mean[:, None] + _einsum("htd,hgde->htge", keys, covariance) / 2
    logits = (slopes * keys[:, :, None]).sum(axis=3).swapaxes(1, 2) + bias[:, None]
    return jax.nn.softmax(logits, where=competes[:, None]).mean(axis=1)
