"""What a retention policy sees of one sequence in one group."""

from collections.abc import Mapping
from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from pallas_kernels.formats.fp8 import from_pool


class Pool(NamedTuple):
    keys: Annotated[Array, "pages kv_heads page_size dim"]
    values: Annotated[Array, "pages kv_heads page_size dim"]


class Probe(struct.PyTreeNode):
    """A layer's pool, and the newest query of each row, prepared and scaled."""

    pool: Pool
    queries: Annotated[Array, "rows heads dim"]
    copies: int = struct.field(pytree_node=False, default=1)  # Of each KV head, on a mesh.


class Pages(struct.PyTreeNode):
    """The resident pages, oldest first, padded to a fixed number.

    Keys, values and attention are computed when they are read, so a policy pays for no others.
    """

    length: Annotated[Array, ""]
    starts: Annotated[Array, "pages"]  # The position of each page's first token.
    resident: Annotated[Array, "pages"]  # False on padding.
    page_size: int = struct.field(pytree_node=False)
    window: int | None = struct.field(pytree_node=False)
    _ids: Array
    _row: Array
    _probes: Mapping[int, Probe]

    @property
    def ends(self) -> Annotated[Array, "pages"]:
        return self.starts + self.page_size

    @property
    def positions(self) -> Annotated[Array, "pages page_size"]:
        return self.starts[:, None] + jnp.arange(self.page_size)

    @property
    def filled(self) -> Annotated[Array, "pages page_size"]:
        """Which slots hold a token."""
        return self.resident[:, None] & (self.positions < self.length)

    def visible(self, rewind: int = 0) -> Annotated[Array, "pages"]:
        """The pages that a query could still see after going back ``rewind`` tokens."""
        if self.window is None:
            return self.resident
        return self.resident & (self.ends > self.length - rewind - self.window + 1)

    @property
    def keys(self) -> dict[int, Annotated[Array, "pages kv_heads page_size dim"]]:
        """By layer, normed and rotated, in float32. Zero where not ``filled``."""
        return {
            layer: self._read(probe.pool.keys, probe.copies)
            for layer, probe in self._layers.items()
        }

    @property
    def values(self) -> dict[int, Annotated[Array, "pages kv_heads page_size dim"]]:
        return {
            layer: self._read(probe.pool.values, probe.copies)
            for layer, probe in self._layers.items()
        }

    @property
    def attention(self) -> Annotated[Array, "pages"]:
        """Each page's share of the newest token's attention, averaged over layers and heads."""
        seen = self.filled & (self.positions >= self.length - (self.window or self.length))
        shares = []
        for layer, keys in self.keys.items():
            query = self._layers[layer].queries[self._row].reshape(keys.shape[1], -1, keys.shape[3])
            scores = jnp.einsum("hgd,phsd->hgps", query, keys, precision="highest")
            weights = jax.nn.softmax(jnp.where(seen, scores, -jnp.inf), axis=(2, 3))
            shares.append(weights.sum(axis=3).mean(axis=(0, 1)))
        return jnp.stack(shares).mean(axis=0)

    def _gathered(self) -> "Pages":
        """The same pages in pools of their own, whose shapes follow the row's width alone."""
        keys, values = (self.keys, self.values) if self._probes else ({}, {})
        probes = {
            layer: Probe(Pool(keys[layer], values[layer]), probe.queries[self._row][None])
            for layer, probe in self._probes.items()
        }
        return self.replace(_ids=jnp.arange(len(self._ids)), _row=jnp.int32(0), _probes=probes)

    @property
    def _layers(self) -> Mapping[int, Probe]:
        if not self._probes:
            raise ValueError("only a policy with an interval can read keys, values or attention")
        return self._probes

    def _read(self, pool: Array, copies: int) -> Array:
        pages = from_pool(pool.at[self._ids].get(mode="clip"))[:, ::copies].astype(jnp.float32)
        return jnp.where(self.filled[:, None, :, None], pages, 0)
