"""The two kinds of attention layer: global, and with a sliding window."""

import dataclasses
from typing import Any

from jax import Array

from jaxpaged.cache.protocols import GroupSpec

SLIDING, GLOBAL = "sliding", "global"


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
