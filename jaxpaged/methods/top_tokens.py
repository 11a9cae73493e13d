"""Keeps each head's best tokens under any score, with the budgets of PyramidKV and Ada-KV."""

import dataclasses
import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpaged import validate
from jaxpaged.cache.compression.given import checked_score
from jaxpaged.cache.groups import GLOBAL
from jaxpaged.cache.limits import checked_interval
from jaxpaged.cache.protocols import ByToken, Compression, KeptLimits, Score
from jaxpaged.cache.registry import register, spelled
from jaxpaged.cache.spec import KVSpec
from jaxpaged.methods.budgets import Budget, HeadBudgets, Share, checked_budget, head_budgets


@register
@dataclasses.dataclass(frozen=True, repr=False)
class TopTokens(Compression):
    """Keeps, in each KV head of each global layer, the ``budget`` tokens that score highest.

    Pass it to ``compress``, or as ``retention=``. A tie goes to the older token, and a NaN ranks
    last.

    Args:
        budget: A count, or a float up to 1 for that share of the sequence's length. It may be a
            list with one for each of the model's layers, as in PyramidKV
            (https://arxiv.org/abs/2406.02069). There an entry may be a list by KV head, and None
            keeps everything, as in DuoAttention (https://arxiv.org/abs/2410.10819).
        score: One of ``jaxpaged.scores``, a function from ``Tokens`` to ``[kv_heads, tokens]``, or
            an array from ``Context.scores``.
        interval: When it acts as a retention: once after the ``"prompt"``, or whenever the length
            reaches a multiple of this number.
        head_share: Below 1, a head is sure of only this share of the budget, and the layer's heads
            compete for the rest, as in Ada-KV (https://arxiv.org/abs/2407.11550).
        rerotate: Moves the kept keys to positions 0, 1, 2, ..., and new tokens after them.
        layer_share: Below 1, a layer is sure of only this share of its heads' budgets, and all
            layers compete for the rest. Heads still get their shares, so lower ``head_share`` too.
    """

    budget: Budget
    score: Score
    interval: int | Literal["prompt"] = "prompt"
    head_share: float = 1.0
    rerotate: bool = False
    layer_share: float = dataclasses.field(default=1.0, repr=False)

    __repr__ = spelled

    def __post_init__(self) -> None:
        store = functools.partial(object.__setattr__, self)
        store("score", checked_score(self.score))
        store("budget", checked_budget(self.budget, self.score))
        store("interval", checked_interval(self.interval))
        store("head_share", validate.number("head_share", self.head_share, most=1))
        store("layer_share", validate.number("layer_share", self.layer_share, most=1))
        if validate.flag("rerotate", self.rerotate) and self.head_share < 1:
            raise ValueError("rerotate needs one budget for all heads, so head_share must be 1")

    def select(self, scores: ByToken, positions: ByToken, length: Array, spec: KVSpec) -> ByToken:
        return _best(scores, positions >= 0, length, self._budgets(spec), *self._shares())

    def kept_limits(self, spec: KVSpec, length: int | None) -> KeptLimits:
        budgets = self._budgets(spec)
        competes = spec.has_head & ~budgets.keeps_all
        is_limited = competes & (budgets.share.numerator < budgets.share.denominator)
        leaves_whole = int(budgets.least[is_limited].min(initial=validate.INT32_MAX))
        if length is None and (budgets.keeps_all.any() or budgets.share.numerator.any()):
            return KeptLimits(leaves_whole)
        each, whole = budgets.at(np.int64(length or 0)), (length or 0) * budgets.keeps_all
        sure, in_layer, in_model = _stakes(each, *self._shares())
        # One head may win all that the others are not sure of.
        most = np.maximum((sure + in_layer[:, None] + in_model) * competes, whole).max()
        return KeptLimits(
            leaves_whole, int(most), int(-(-(each + whole).sum() // spec.has_head.sum()))
        )

    def keeping_at_least(self, count: int, length: int) -> "TopTokens":
        def raised(amount: Any) -> Any:
            is_short = isinstance(amount, float) and Share.of(amount).times(length) < count
            return max(count, getattr(self.score, "always_keeps", 0)) if is_short else amount

        return dataclasses.replace(self, budget=jax.tree.map(raised, self.budget))

    def _shares(self) -> tuple[Share, Share]:
        # As arrays, they are data of the program, so that other values compile nothing.
        return Share.of([self.head_share]), Share.of([self.layer_share])

    def _budgets(self, spec: KVSpec) -> HeadBudgets:
        budgets, layers = head_budgets(self.budget, self.score, spec), spec.owners(GLOBAL)
        if not self.rerotate:
            return budgets
        columns = budgets.least, *budgets.share, budgets.keeps_all
        heads = [(n, h) for n, i in enumerate(layers) for h in range(spec.layers[i].kv_heads)]
        if len({tuple(x[head] for x in columns) for head in heads}) > 1:
            raise ValueError("rerotate needs one budget for all layers and heads")
        if fixed := [i for i in layers if spec.layers[i].rope is None]:
            raise ValueError(f"rerotate cannot move the keys of layers {fixed}, which have no RoPE")
        return budgets


class _Stakes(NamedTuple):
    """How the budgets are dealt, in tokens."""

    sure: Any  # [layers, kv_heads]: each head's own.
    in_layer: Any  # [layers]: what a layer's heads then compete for,
    in_model: Any  # and what all heads compete for last.


def _stakes(budgets: Any, head_share: Share, layer_share: Share) -> _Stakes:
    sure, by_layer = head_share.times(budgets), budgets.sum(axis=1)
    of_layer = layer_share.times(by_layer).clip(min=sure.sum(axis=1))
    return _Stakes(sure, of_layer - sure.sum(axis=1), (by_layer - of_layer).sum())


@jax.jit
def _best(
    scores: ByToken,
    filled: ByToken,
    length: Array,
    budgets: HeadBudgets,
    head_share: Share,
    layer_share: Share,
) -> ByToken:
    # A budget that no head of its layer could use is not passed on to the others.
    each = jnp.minimum(budgets.at(length), filled.sum(axis=2).max(axis=1, keepdims=True))
    stakes, ranks = _stakes(each, head_share, layer_share), _as_integers(scores) * filled
    kept = _top(ranks, stakes.sure) | budgets.keeps_all[..., None]
    kept |= _top((ranks * ~kept).reshape(len(ranks), -1), stakes.in_layer).reshape(ranks.shape)
    return kept | _top((ranks * ~kept).ravel(), stakes.in_model).reshape(ranks.shape)


def _as_integers(scores: Array) -> Array:
    """Returns unsigned integers in the order of the scores. NaN gets 1, and 0 is left for none."""
    bits = lax.bitcast_convert_type(jnp.where(scores == 0, 0, scores), jnp.uint32)
    in_order = jnp.where(bits >> 31 == 1, ~bits, bits | jnp.uint32(2**31))
    return jnp.where(jnp.isnan(scores), jnp.uint32(1), in_order)


def _top(ranks: Array, count: Array) -> Array:
    """Marks the ``count`` highest along the last axis, but no 0. Of equal ones, the first wins.

    It finds the cut bit by bit, which is many times quicker than a sort.
    """
    count = count[..., None]

    def add_bit(nth: Array, cut: Array) -> Array:
        higher = cut | (jnp.uint32(2**31) >> nth.astype(jnp.uint32))
        return jnp.where((ranks >= higher).sum(-1, keepdims=True) >= count, higher, cut)

    cut = lax.fori_loop(0, 32 * (count > 0).any(), add_bit, jnp.zeros(count.shape, jnp.uint32))
    above, tied = ranks > cut, (ranks == cut) & (ranks > 0)
    return (count > 0) & (above | tied & (tied.cumsum(-1) <= count - above.sum(-1, keepdims=True)))
