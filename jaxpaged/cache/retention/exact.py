"""What a cache keeps. What a layer may see is the model's mask, which no policy widens."""

import dataclasses
from collections.abc import Hashable
from typing import Annotated, Any

import jax.numpy as jnp
from jax import Array

from jaxpaged import validate
from jaxpaged.cache.retention.pages import Pages


class Retention:
    """A policy: an initial state, and a pure update that says which pages to keep.

    ``update`` runs whenever a sequence's length reaches a multiple of ``interval``, so its result
    depends on neither chunks nor neighbours. The newest page always stays. An ``interval`` of None
    makes a policy exact: it runs after every step, and no page that a query can see is released.
    """

    interval: int | None = 64

    def init(self) -> Any:
        """One sequence's state, as a pytree of arrays."""
        return ()

    def update(self, state: Any, pages: Pages) -> tuple[Annotated[Array, "pages"], Any]:
        """Returns True for each page to keep, and the next state."""
        raise NotImplementedError

    def max_pages(self, window: int | None, page_size: int) -> int | None:
        """The most pages that a sequence holds as it grows token by token; None for no bound."""
        return None

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and _settings(other) == _settings(self)

    def __hash__(self) -> int:
        return hash((type(self), _settings(self)))


def _settings(policy: object) -> tuple[Any, ...]:
    return tuple((k, v if isinstance(v, Hashable) else id(v)) for k, v in vars(policy).items())


@dataclasses.dataclass(frozen=True)
class KeepAll(Retention):
    """Keeps every page, so that any rewind or prefix can be reused. The mask is unchanged."""

    interval = None

    def update(self, state: Any, pages: Pages) -> tuple[Annotated[Array, "pages"], Any]:
        return jnp.ones_like(pages.resident), state


@dataclasses.dataclass(frozen=True)
class KeepWindow(Retention):
    """Keeps every page that a query could see after going back ``rewind`` tokens.

    The default of 1 lets the last token be replayed, which a repeated prompt needs for its logits.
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
    """Whether a group can ever give up a page of a live sequence."""
    if policy.interval is not None:
        return True
    return window is not None and not isinstance(policy, KeepAll)
