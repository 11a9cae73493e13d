"""Policies that give up pages which a query could still see."""

import dataclasses
from collections.abc import Callable
from typing import Annotated, Any

import jax.numpy as jnp
from jax import Array

from jaxpaged import validate
from jaxpaged.cache.retention.exact import Retention
from jaxpaged.cache.retention.pages import Pages

Score = Callable[[Pages], Annotated[Array, "pages"]]


@dataclasses.dataclass(frozen=True)
class SinkWindow(Retention):
    """Keeps the pages that hold the first ``sinks`` and the last ``recent`` tokens."""

    sinks: int
    recent: int
    interval: int = 64

    def __post_init__(self) -> None:
        validate.integer("sinks", self.sinks, least=0)
        validate.integer("recent, which the next token needs to advance,", self.recent)
        validate.integer("interval", self.interval)

    def update(self, state: Any, pages: Pages) -> tuple[Annotated[Array, "pages"], Any]:
        return (pages.starts < self.sinks) | (pages.ends > pages.length - self.recent), state

    def max_pages(self, window: int | None, page_size: int) -> int:
        straddle = page_size - 1 if self.interval % page_size else 0
        spans = self.sinks, self.recent + straddle, self.interval
        return sum(-(-tokens // page_size) for tokens in spans)


def _small_keys(pages: Pages) -> Annotated[Array, "pages"]:
    """Keys of small norm draw the most attention, so those rank highest."""
    norms = [jnp.linalg.norm(keys, axis=3).mean(axis=1).sum(axis=1) for keys in pages.keys.values()]
    return -jnp.stack(norms).mean(axis=0) / jnp.maximum(pages.filled.sum(axis=1), 1)


_SCORES: dict[str, Score] = {"attention": lambda pages: pages.attention, "key_norm": _small_keys}


@dataclasses.dataclass(frozen=True)
class TopPages(Retention):
    """Keeps the ``budget`` pages with the highest ``score``, the newest always among them.

    A tie goes to the newer page. A NaN ranks last, as does a page that the window has left.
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
