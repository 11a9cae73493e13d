"""Keeps each head's best tokens under any score, with the budgets of PyramidKV and Ada-KV."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpaged import validate
from jaxpaged.cache.groups import GLOBAL
from jaxpaged.cache.protocols import ByToken, Compression, KeptLimits, Score
from jaxpaged.cache.registry import register
from jaxpaged.cache.spec import KVSpec

_LOWEST = float(jnp.finfo(jnp.float32).min)


@register
@dataclasses.dataclass(frozen=True)
class TopTokens(Compression):
    """Keeps, in each KV head of each global layer, the ``budget`` tokens that score highest.

    Pass it to ``compress``, or as ``retention=``. A tie goes to the older token, and a NaN ranks
    last.

    Args:
        budget: A count, or one for each of the model's layers, as in PyramidKV
            (https://arxiv.org/abs/2406.02069).
        score: One of ``jaxpaged.scores``, or a function from ``Tokens`` to ``[kv_heads, tokens]``.
        interval: When it acts as a retention: once after the ``"prompt"``, or whenever the length
            reaches a multiple of this number.
        head_share: Below 1, a head is sure of only this share of the budget, and the layer's heads
            compete for the rest, as in Ada-KV (https://arxiv.org/abs/2407.11550).
        rerotate: Moves the kept keys to positions 0, 1, 2, ..., and new tokens after them.
    """

    budget: int | Sequence[int]
    score: Score
    interval: int | Literal["prompt"] = "prompt"
    head_share: float = 1.0
    rerotate: bool = False

    def __post_init__(self) -> None:
        store = functools.partial(object.__setattr__, self)
        if isinstance(self.budget, list | tuple | range) or np.ndim(self.budget):
            each: Any = self.budget
            store("budget", tuple(validate.integer("each budget", x, least=0) for x in each))
        else:
            store("budget", self._checked_budget("budget", self.budget))
        if isinstance(self.score, type) or not callable(self.score):
            raise TypeError(
                f"score must be a function of Tokens, such as scores.SnapKV(), not {self.score!r}"
            )
        if self.interval != "prompt":
            store("interval", validate.integer('interval, unless it is "prompt",', self.interval))
        store("head_share", validate.number("head_share", self.head_share, most=1))
        if validate.flag("rerotate", self.rerotate) and self.head_share < 1:
            raise ValueError("rerotate needs one budget for all heads, so head_share must be 1")

    def select(self, scores: ByToken, filled: ByToken, spec: KVSpec) -> ByToken:
        budgets, sure, heads = self._budgets(spec)
        return _best(scores, filled, budgets, sure if self.head_share < 1 else None, heads)

    def kept_limits(self, spec: KVSpec) -> KeptLimits:
        budgets, sure, heads = (x.astype(np.int64) for x in self._budgets(spec))
        # One head may win all that the others are not sure of.
        most = budgets + (budgets - sure) * (heads - 1)
        return KeptLimits(leaves_whole=int(budgets.min()), most_kept=int(most.max()))

    def _budgets(self, spec: KVSpec) -> np.ndarray:
        """Returns each global pool's budget, the part that a head is sure of, and its heads."""
        layers = spec.owners(GLOBAL)
        if isinstance(self.budget, int):
            budgets = [self.budget] * len(layers)
        elif len(self.budget) == len(spec.layers):
            budgets = [self._checked_budget(f"budget[{i}]", self.budget[i]) for i in layers]
        else:
            raise ValueError(
                f"budget lists {len(self.budget):,} counts, but the model has "
                f"{len(spec.layers):,} layers: give one for each, or one for all"
            )
        if self.rerotate and len(set(budgets)) > 1:
            raise ValueError("rerotate needs one budget for all layers")
        if self.rerotate and (fixed := [i for i in layers if spec.layers[i].rope is None]):
            raise ValueError(f"rerotate cannot move the keys of layers {fixed}, which have no RoPE")
        sure = [int(x * self.head_share) for x in budgets]
        return np.array([budgets, sure, [spec.layers[i].kv_heads for i in layers]], np.int32)

    def _checked_budget(self, name: str, budget: Any) -> int:
        budget = validate.integer(name, budget)
        if budget < (least := getattr(self.score, "always_keeps", 0)):
            raise ValueError(f"{name} is {budget}, but {self.score} always keeps {least} tokens")
        return budget


@jax.jit
def _best(
    scores: ByToken, filled: ByToken, budgets: Array, sure: Array | None, heads: Array
) -> ByToken:
    # From the bottom up, the ranks go to padding, NaN, and then every number.
    scores = jnp.where(jnp.isnan(scores), _LOWEST, jnp.maximum(scores, _LOWEST / 2))
    scores = jnp.where(filled, scores, -jnp.inf)
    if sure is None:
        return _top(scores, budgets[:, None, None])
    # Only the rest is at stake, so that no head ever keeps more than `kept_limits` says.
    is_sure = _top(scores, sure[:, None, None])
    rest = jnp.where(is_sure, -jnp.inf, scores).reshape(len(scores), -1)
    at_stake = jnp.minimum(budgets - sure, scores.shape[2]) * heads
    return is_sure | _top(rest, at_stake[:, None]).reshape(scores.shape)


def _top(scores: Array, count: Array) -> Array:
    """Marks the ``count`` highest along the last axis. Of equal ones, the first wins."""
    size = scores.shape[-1]
    place = jnp.broadcast_to(jnp.clip(size - count, 0, size - 1), (*scores.shape[:-1], 1))
    threshold = jnp.take_along_axis(jnp.sort(scores), place, axis=-1)
    above, tied = scores > threshold, scores == threshold
    return above | (tied & (jnp.cumsum(tied, -1) <= count - above.sum(-1, keepdims=True)))
