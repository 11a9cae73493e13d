"""Compression methods by name, for the benchmarks."""

from collections.abc import Callable

import numpy as np

import jaxpaged as jp
from jaxpaged import scores


def pyramid(budget: int, layers: int) -> jp.TopTokens:
    """Budgets fall evenly to a quarter of their mean, or to the tokens that SnapKV must keep."""
    score = scores.SnapKV()
    last = min(max(budget / 4, score.window), budget)
    return jp.TopTokens(np.linspace(2 * budget - last, last, layers).round().astype(int), score)


# Each takes a budget, and the model's number of layers.
METHODS: dict[str, Callable[[int, int], jp.TopTokens]] = {
    "KeyNorm": lambda budget, _: jp.TopTokens(budget, scores.KeyNorm()),
    "KeyDiff": lambda budget, _: jp.TopTokens(budget, scores.KeyDiff()),
    "Streaming": lambda budget, _: jp.TopTokens(budget, scores.Streaming()),
    "Rerotated": lambda budget, _: jp.TopTokens(budget, scores.Streaming(), rerotate=True),
    "TOVA": lambda budget, _: jp.TopTokens(budget, scores.TOVA()),
    "SnapKV": lambda budget, _: jp.TopTokens(budget, scores.SnapKV()),
    "Observed": lambda budget, _: jp.TopTokens(budget, scores.Observed()),
    "PyramidKV": pyramid,
    "AdaKV": lambda budget, _: jp.TopTokens(budget, scores.SnapKV(), head_share=0.2),
    "H2O": lambda budget, _: jp.TopTokens(budget, scores.H2O(recent=budget // 2)),
}
