"""The two policies that lose nothing: no page that a query can see is ever released."""

import dataclasses
from typing import Annotated, Any

import jax.numpy as jnp
from jax import Array

from jaxpaged import validate
from jaxpaged.cache.protocols import Retention
from jaxpaged.cache.registry import register
from jaxpaged.cache.retention.pages import Pages


@register
@dataclasses.dataclass(frozen=True)
class KeepAll(Retention):
    """Keeps every page, so that any rewind or prefix can be reused. The mask is unchanged."""

    interval = None

    def update(self, state: Any, pages: Pages) -> tuple[Annotated[Array, "pages"], Any]:
        return jnp.ones_like(pages.resident), state


@register
@dataclasses.dataclass(frozen=True)
class KeepWindow(Retention):
    """Releases the pages that a sliding window has left. This is the default policy.

    Args:
        rewind: How many tokens a sequence can go back without recomputing. The default of 1 lets
            the last token be run again, which a repeated prompt needs for its logits.
    """

    rewind: int = 1
    interval = None

    def __post_init__(self) -> None:
        validate.integer("rewind", self.rewind, least=0, most=2**30)

    def update(self, state: Any, pages: Pages) -> tuple[Annotated[Array, "pages"], Any]:
        return pages.visible(self.rewind), state

    def max_pages(self, window: int | None, page_size: int) -> int | None:
        # The kept positions and the new one may straddle a page boundary at each end.
        return None if window is None else -(-(window - 1 + self.rewind) // page_size) + 1


def releases(policy: Retention, window: int | None) -> bool:
    """Returns whether a group under this policy can ever give up a page of a live sequence."""
    if policy.interval is not None:
        return True
    return window is not None and not isinstance(policy, KeepAll)
