"""Keeps the best whole pages under any score, such as those of TOVA and of the L2-norm method."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any

import jax.numpy as jnp
from jax import Array

from jaxpaged import validate
from jaxpaged.cache.protocols import Retention
from jaxpaged.cache.registry import register
from jaxpaged.cache.retention.pages import Pages

Score = Callable[[Pages], Annotated[Array, "pages"]]


def _small_keys(pages: Pages) -> Annotated[Array, "pages"]:
    """Ranks pages with small keys highest, since those draw the most attention."""
    norms = [jnp.linalg.norm(keys, axis=3).mean(axis=1).sum(axis=1) for keys in pages.keys.values()]
    return -jnp.stack(norms).mean(axis=0) / jnp.maximum(pages.filled.sum(axis=1), 1)


_SCORES: dict[str, Score] = {"attention": lambda pages: pages.attention, "key_norm": _small_keys}


@register
@dataclasses.dataclass(frozen=True)
class TopPages(Retention):
    """Keeps the ``budget`` pages with the highest ``score``, the newest always among them.

    A tie goes to the newer page. A NaN ranks last, as does a page that the window has left.

    Args:
        budget: How many pages a sequence keeps in each group.
        score: ``"attention"`` for a page's share of the newest query's attention
            (https://arxiv.org/abs/2401.06104), ``"key_norm"`` for small keys
            (https://arxiv.org/abs/2406.11430), or a function from ``Pages`` to ``[pages]``.
        interval: It drops pages whenever the length reaches a multiple of this.
    """

    budget: int
    score: str | Score
    interval: int = 64

    def __post_init__(self) -> None:
        validate.integer("budget, which must hold the newest page to advance,", self.budget)
        validate.integer("interval", self.interval)
        if not callable(self.score) and self.score not in list(_SCORES):
            raise ValueError(f"score is {self.score!r}: use {list(_SCORES)} or a function of Pages")

    def update(self, state: Any, pages: Pages) -> tuple[Annotated[Array, "pages"], Any]:
        scores = (_SCORES[self.score] if isinstance(self.score, str) else self.score)(pages)
        if (shape := jnp.shape(scores)) != pages.starts.shape:
            raise ValueError(
                f"score must give one number a page, shape {pages.starts.shape}: got {shape}"
            )
        newest = pages.resident & (pages.ends >= pages.length)
        ranked = pages.visible() & ~jnp.isnan(scores)
        worst_first = jnp.lexsort((jnp.where(ranked, scores, 0), ranked, pages.resident, newest))
        return jnp.zeros_like(newest).at[worst_first[-self.budget :]].set(True), state

    def max_pages(self, window: int | None, page_size: int) -> int:
        return self.budget + -(-self.interval // page_size)
