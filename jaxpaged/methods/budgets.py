"""Budgets as counts and shares, by layer and by head, and the part of them that is sure."""

import fractions
import numbers
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
from jax import Array

from jaxpaged import validate
from jaxpaged.cache.groups import GLOBAL
from jaxpaged.cache.protocols import Score
from jaxpaged.cache.spec import KVSpec

Amount = int | float | None  # A count, a share of the sequence's length, or everything.
Budget = int | float | Sequence[Amount | Sequence[Amount]]

_LARGEST_DENOMINATOR = 46_340  # Its square fits in int32.


class Share(NamedTuple):
    """Fractions as integers, so that 0.29 of 100 is 29 on any device."""

    numerator: Any
    denominator: Any

    @classmethod
    def of(cls, shares: Any) -> "Share":
        exact = {
            x: fractions.Fraction(x).limit_denominator(_LARGEST_DENOMINATOR)
            for x in np.unique(shares)
        }
        ratios = np.array([exact[x].as_integer_ratio() for x in np.ravel(shares)], np.int32)
        return cls(*ratios.T.reshape(2, *np.shape(shares)))

    def times(self, count: Any) -> Any:
        """Returns that share of a count, rounded down, with no overflow on the way."""
        whole, rest = count // self.denominator, count % self.denominator
        return whole * self.numerator + rest * self.numerator // self.denominator


class HeadBudgets(NamedTuple):
    """Each head's budget: the larger of a count and a share. A head that a layer lacks has 0."""

    least: Annotated[Array | np.ndarray, "layers kv_heads"]  # The count.
    share: Share
    keeps_all: Annotated[Array | np.ndarray, "layers kv_heads"]  # Such a head does not compete.

    def at(self, length: Any) -> Any:
        return self.share.times(length).clip(min=self.least)


def checked_budget(budget: Any, score: Score) -> Budget:
    """Returns a budget in its plain form, with tuples for lists. It knows no model yet."""
    if not _is_list(budget):
        return _checked_amount("budget", budget, 1, score)

    def entry(x: Any, name: str) -> Amount:
        return None if x is None else _checked_amount(name, x, 0, None)

    return tuple(
        tuple(entry(y, f"budget[{i}][{j}]") for j, y in enumerate(x))
        if _is_list(x)
        else entry(x, f"budget[{i}]")
        for i, x in enumerate(budget)
    )


def head_budgets(budget: Budget, score: Score, spec: KVSpec) -> HeadBudgets:
    """Returns a checked budget for each head of each global pool. Raises if it does not suit."""
    by_layer: Any = budget if isinstance(budget, tuple) else [budget] * len(spec.layers)
    if len(by_layer) != len(spec.layers):
        raise ValueError(
            f"budget lists {len(by_layer):,} counts, but the model has "
            f"{len(spec.layers):,} layers: give one for each, or one for all"
        )
    shape, least = spec.compressed_shape, _always_keeps(score)
    counts, shares, keeps_all = np.zeros(shape, np.int32), np.zeros(shape), np.zeros(shape, bool)
    for nth, layer in enumerate(spec.owners(GLOBAL)):
        given, heads = by_layer[layer], spec.layers[layer].kv_heads
        if (is_by_head := isinstance(given, tuple)) and len(given) != heads:
            raise ValueError(
                f"budget[{layer}] lists {len(given):,} counts, but that layer has {heads:,} KV "
                "heads: give one for each, or one for all"
            )
        for head, amount in enumerate(given if is_by_head else [given] * heads):
            if amount is None:
                keeps_all[nth, head] = True
            elif isinstance(amount, float):
                counts[nth, head], shares[nth, head] = max(least, 1), amount
            else:  # One head may keep nothing, but a whole layer's 0 is more likely a slip.
                name = f"budget[{layer}][{head}]" if is_by_head else f"budget[{layer}]"
                counts[nth, head] = _checked_amount(name, amount, int(not is_by_head), score)
    return HeadBudgets(counts, Share.of(shares), keeps_all)


def _checked_amount(name: str, amount: Any, least: int, score: Score | None) -> int | float:
    amount = validate.scalar(amount)
    if isinstance(amount, numbers.Real) and not isinstance(amount, numbers.Integral):
        if not 0 < float(amount) <= 1:
            raise ValueError(
                f"{name} is {amount}, but a share must be above 0 and at most 1: "
                "give a count of tokens as an integer"
            )
        return float(amount)
    count = validate.integer(name, amount, least=least)
    if count < (always := _always_keeps(score)):
        raise ValueError(f"{name} is {count}, but {score} always keeps {always} tokens")
    return count


def _always_keeps(score: Score | None) -> int:
    return getattr(score, "always_keeps", 0)


def _is_list(x: Any) -> bool:
    return isinstance(x, list | tuple | range) or bool(getattr(x, "ndim", 0))
