"""The kinds of layer: attention that is global or has a sliding window, and recurrent."""

import dataclasses
from typing import Any

from jax import Array

from jaxpaged.cache.protocols import GroupSpec

SLIDING, GLOBAL, RECURRENT = "sliding", "global", "recurrent"
STATE_SPAN = 2**31 - 1  # The tokens that a page of recurrent state stands for: all of them.


@dataclasses.dataclass(frozen=True)
class Global(GroupSpec):
    """Every query sees the whole sequence. Compression and sparse attention act on this group."""

    name, window = GLOBAL, None

    def first_visible(self, position: Any) -> Any:
        return 0 * position

    def floor(self, end: Array) -> Array:
        return end


@dataclasses.dataclass(frozen=True)
class Sliding(GroupSpec):
    """Position ``t`` sees ``t - window + 1`` to ``t``, both included."""

    window: int
    name = SLIDING

    def first_visible(self, position: Any) -> Any:
        return (position - self.window + 1).clip(0)

    def floor(self, end: Array) -> Array:
        return end + self.window - 1


@dataclasses.dataclass(frozen=True)
class Recurrent(GroupSpec):
    """A state of fixed size stands for the whole sequence, and cannot be taken back a token."""

    name, window = RECURRENT, None

    def first_visible(self, position: Any) -> Any:
        return 0 * position

    def floor(self, end: Array) -> Array:
        return end
