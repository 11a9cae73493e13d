"""Keeps the tokens whose scores reach a fixed number, as KVzap does."""

import dataclasses
import functools
import math
from typing import Annotated, Literal

import jax.numpy as jnp
import numpy as np
from jax import Array

from jaxpaged import validate
from jaxpaged.cache.compression.given import checked_score
from jaxpaged.cache.limits import checked_interval
from jaxpaged.cache.protocols import ByToken, Compression, KeptLimits, Score
from jaxpaged.cache.registry import register
from jaxpaged.cache.spec import KVSpec


@register
@dataclasses.dataclass(frozen=True)
class Threshold(Compression):
    """Keeps, in each KV head of each global layer, the tokens that score at least ``minimum``.

    There is no budget, so a head may keep everything or nothing. A NaN is below any minimum.

    Args:
        minimum: The lowest score that stays.
        score: One of ``jaxpaged.scores``, a function from ``Tokens``, or an array from
            ``Context.scores``.
        interval: When it acts as a retention: once after the ``"prompt"``, or whenever the length
            reaches a multiple of this number.
        recent: How many of the last tokens stay whatever they score.
    """

    minimum: float
    score: Score
    interval: int | Literal["prompt"] = "prompt"
    recent: int = 0

    def __post_init__(self) -> None:
        store = functools.partial(object.__setattr__, self)
        minimum = validate.scalar(self.minimum)
        is_infinite = isinstance(minimum, float) and math.isinf(minimum)
        store("minimum", minimum if is_infinite else validate.number("minimum", minimum, -math.inf))
        store("score", checked_score(self.score))
        store("interval", checked_interval(self.interval))
        store("recent", validate.integer("recent", self.recent, least=0))

    def select(self, scores: ByToken, positions: ByToken, length: Array, spec: KVSpec) -> ByToken:
        # As arrays, they are data of the program, so that other values compile nothing.
        minimum, recent = np.float32([self.minimum]), np.int32([self.recent])
        return (scores >= jnp.asarray(minimum)) | (positions >= length - jnp.asarray(recent))

    def kept_limits(self, spec: KVSpec, length: int | None) -> KeptLimits:
        return KeptLimits(leaves_whole=self.recent)


def keeping(mask: Annotated[np.ndarray, "layers kv_heads tokens"]) -> Threshold:
    """Returns the method that keeps the tokens where ``mask`` is True."""
    return Threshold(1, checked_score(mask))
