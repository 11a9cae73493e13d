"""The layers that share a pool, and how a mesh divides their heads."""

import dataclasses
import math
from typing import Any

import numpy as np
from jax.sharding import Mesh

from jaxpaged.device.sharding import devices
from pallas_kernels import Layer


@dataclasses.dataclass(frozen=True)
class Bank:
    """Layers whose pages lie in one pool, so that any of their heads can use any part of a page."""

    layers: tuple[int, ...]
    pool_indices: tuple[int, ...]  # Their places among the pools of their group.
    kv_heads: int
    mesh: Mesh | None

    @property
    def key(self) -> int:
        """Its name in a cache's ``pools``."""
        return self.layers[0]

    @property
    def pool_heads(self) -> int:
        """The heads of its pool, which repeats each so that every device has those it needs."""
        return math.lcm(self.kv_heads, devices(self.mesh))

    @property
    def copies(self) -> int:
        return self.pool_heads // self.kv_heads

    @property
    def device_heads(self) -> int:
        return self.pool_heads // devices(self.mesh)

    @property
    def cells(self) -> int:
        """The layers and heads that have a part of each page, on each device."""
        return len(self.layers) * self.device_heads

    def nth(self, layer: int) -> int:
        return self.layers.index(layer)

    def kernel_layer(self, layer: int) -> Layer | None:
        """Returns how the kernels find one of its layers in the pool."""
        index: Any = np.int32(self.nth(layer))
        return Layer(index, len(self.layers)) if len(self.layers) > 1 else None

    def select(self, by_head: Any, axis: int = -2) -> Any:
        """Returns its part of an array with the group's pools at ``axis``, and then heads."""
        front = (slice(None),) * (axis % by_head.ndim)
        first, count = self.pool_indices[0], len(self.layers)
        is_run = self.pool_indices[-1] == first + count - 1
        layers = slice(first, first + count) if is_run else np.array(self.pool_indices)
        own = by_head[(*front, layers, slice(self.kv_heads))]
        return own.repeat(self.copies, axis=len(front) + 1)
