"""Compression methods by name, for the ablation and the benchmark."""

import pkgutil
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


def policy_named(name: str, budget: int, layers: int) -> jp.TopTokens:
    """One of `METHODS`, or your own score as `module:name`. A class is made with no arguments."""
    if name in METHODS:
        return METHODS[name](budget, layers)
    if ":" not in name:
        raise ValueError(f"score is {name!r}: use module:name, or one of {list(METHODS)}")
    score = pkgutil.resolve_name(name)
    return jp.TopTokens(budget, score() if isinstance(score, type) else score)
