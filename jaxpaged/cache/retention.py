"""What a cache keeps. What a layer may see is the model's mask, which no policy widens."""

import dataclasses
from typing import Annotated, Any

import jax.numpy as jnp
from jax import Array

from jaxpaged import validate


@dataclasses.dataclass(frozen=True)
class Pages:
    """One sequence's resident pages in one group, oldest first, padded to a fixed number."""

    length: Annotated[Array, ""]
    starts: Annotated[Array, "pages"]  # The position of each page's first token.
    resident: Annotated[Array, "pages"]  # False on padding.
    page_size: int
    window: int | None

    @property
    def ends(self) -> Annotated[Array, "pages"]:
        return self.starts + self.page_size

    def visible(self, rewind: int = 0) -> Annotated[Array, "pages"]:
        """The pages that a query could still see after going back ``rewind`` tokens."""
        if self.window is None:
            return self.resident
        return self.resident & (self.ends > self.length - rewind - self.window + 1)


class Retention:
    """A policy: an initial state, and a pure update that says which pages to keep."""

    def init(self) -> Any:
        """One sequence's state, as a pytree of arrays."""
        return ()

    def update(self, state: Any, pages: Pages) -> tuple[Annotated[Array, "pages"], Any]:
        """Returns True for each page to keep, and the next state."""
        raise NotImplementedError

    def max_pages(self, window: int | None, page_size: int) -> int | None:
        """The most pages that a sequence holds as it grows token by token; None for no bound."""
        return None


@dataclasses.dataclass(frozen=True)
class KeepAll(Retention):
    """Keeps every page, so that any rewind or prefix can be reused. The mask is unchanged."""

    def update(self, state: Any, pages: Pages) -> tuple[Annotated[Array, "pages"], Any]:
        return jnp.ones_like(pages.resident), state


@dataclasses.dataclass(frozen=True)
class KeepWindow(Retention):
    """Keeps every page that a query could see after going back ``rewind`` tokens.

    The default of 1 lets the last token be replayed, which a repeated prompt needs for its logits.
    """

    rewind: int = 1

    def __post_init__(self) -> None:
        validate.integer("rewind", self.rewind, least=0, most=2**30)

    def update(self, state: Any, pages: Pages) -> tuple[Annotated[Array, "pages"], Any]:
        return pages.visible(self.rewind), state

    def max_pages(self, window: int | None, page_size: int) -> int | None:
        # The kept positions and the new one may straddle a page boundary at each end.
        return None if window is None else -(-(window - 1 + self.rewind) // page_size) + 1


def releases(policy: Retention, window: int | None) -> bool:
    """Whether a group can ever give up a page of a live sequence."""
    return window is not None and not isinstance(policy, KeepAll)
