"""Scores for ``TopTokens``. Each uses nothing but ``Tokens``, as one of your own would."""

import dataclasses
from typing import Annotated

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpaged import validate
from jaxpaged.cache.compression.tokens import MAX_QUERIES, Tokens
from jaxpaged.methods.top_tokens import decided_by_fields

__all__ = ["H2O", "TOVA", "KeyDiff", "KeyNorm", "Observed", "SnapKV", "Streaming"]

Scores = Annotated[Array, "kv_heads tokens"]


@decided_by_fields
@dataclasses.dataclass(frozen=True)
class KeyNorm:
    """A small key."""

    def __call__(self, tokens: Tokens) -> Scores:
        return -jnp.linalg.norm(tokens.keys, axis=2)


@decided_by_fields
@dataclasses.dataclass(frozen=True)
class KeyDiff:
    """A key unlike the mean direction."""

    def __call__(self, tokens: Tokens) -> Scores:
        directions = _unit(tokens.keys)
        return -(directions * _unit(directions.sum(axis=1, keepdims=True))).sum(axis=2)


@decided_by_fields
@dataclasses.dataclass(frozen=True)
class Streaming:
    """Being among the first ``sinks``, or recent."""

    sinks: int = 4

    def __post_init__(self) -> None:
        object.__setattr__(self, "sinks", validate.integer("sinks", self.sinks, least=0))

    @property
    def always_keeps(self) -> int:
        return self.sinks

    def __call__(self, tokens: Tokens) -> Scores:
        return jnp.where(tokens.positions < self.sinks, jnp.inf, tokens.positions - tokens.length)


@decided_by_fields
@dataclasses.dataclass(frozen=True)
class TOVA:
    """The last query's attention, averaged over the layer's heads. The last token stays."""

    def __call__(self, tokens: Tokens) -> Scores:
        kv_heads, size = tokens.positions.shape
        weights = tokens.attention(1).reshape(kv_heads, -1, size).mean(axis=1)

        # After another policy, heads may hold different tokens in one place.
        def from_head(positions: Array, weights: Array) -> Scores:
            place = jnp.searchsorted(positions, tokens.positions)
            return jnp.where(positions[place] == tokens.positions, weights[place], 0)

        in_order = jnp.where(tokens.filled, tokens.positions, tokens.length)
        return _keep_last(1, tokens, jax.vmap(from_head)(in_order, weights).mean(axis=0))


@decided_by_fields
@dataclasses.dataclass(frozen=True)
class SnapKV:
    """The attention of the last ``window`` tokens, which stay, as a moving mean of ``kernel``."""

    window: int = 32
    kernel: int = 5

    def __post_init__(self) -> None:
        object.__setattr__(self, "window", validate.integer("window", self.window, 1, MAX_QUERIES))
        object.__setattr__(self, "kernel", validate.integer("kernel", self.kernel, 1, 1024))

    @property
    def always_keeps(self) -> int:
        return self.window

    def __call__(self, tokens: Tokens) -> Scores:
        kv_heads, size = tokens.positions.shape
        weights = tokens.attention(self.window).reshape(kv_heads, -1, size).mean(axis=1)
        earlier = jnp.where(tokens.positions < tokens.length - self.window, weights, 0)
        padding = (0, 0), (self.kernel // 2, (self.kernel - 1) // 2)
        sums = lax.reduce_window(earlier, 0.0, lax.add, (1, self.kernel), (1, 1), padding)
        return _keep_last(self.window, tokens, sums / self.kernel)


@decided_by_fields
@dataclasses.dataclass(frozen=True)
class Observed:
    """A token's mean attention from the queries that could see it."""

    def __call__(self, tokens: Tokens) -> Scores:
        return tokens.total_attention / (tokens.length - tokens.positions)


@decided_by_fields
@dataclasses.dataclass(frozen=True)
class H2O:
    """A token's total attention so far. The last ``recent`` tokens stay."""

    recent: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "recent", validate.integer("recent", self.recent, least=0))

    @property
    def always_keeps(self) -> int:
        return self.recent

    def __call__(self, tokens: Tokens) -> Scores:
        return _keep_last(self.recent, tokens, tokens.total_attention)


def _keep_last(count: int, tokens: Tokens, scores: Array) -> Scores:
    return jnp.where(tokens.positions >= tokens.length - count, jnp.inf, scores)


def _unit(x: Array) -> Array:
    return x / jnp.maximum(jnp.linalg.norm(x, axis=-1, keepdims=True), 1e-12)
