"""What a retention policy sees of one sequence in one group."""

from collections.abc import Mapping
from typing import Annotated

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from jaxpaged.cache.pools import FORMATS
from jaxpaged.cache.pools.arrays import take_pages
from jaxpaged.cache.protocols import GroupSpec, KeysValues, Pool, PoolFormat
from jaxpaged.cache.sinks import softmax_with_sinks
from pallas_kernels import Layer


class LayerView(struct.PyTreeNode):
    """A layer's pool, and the newest query of each row, normed, rotated and scaled."""

    pool: Pool
    queries: Annotated[Array, "rows heads dim"]
    bias: Annotated[Array, "pages kv_heads page_size"] | None = None
    pool_format: PoolFormat = struct.field(pytree_node=False, default=FORMATS["float32"])
    copies: int = struct.field(pytree_node=False, default=1)  # Of each KV head, on a mesh.
    layer: Layer | None = None  # Its place in the pool.
    sinks: Annotated[Array, "heads"] | None = None


class Pages(struct.PyTreeNode):
    """One sequence's resident pages in one group, oldest first and padded to a fixed number.

    Keys, values and attention are computed when they are read, so a policy pays for no others.

    Attributes:
        length: The sequence's length.
        starts: ``[pages]``, the position of each page's first token.
        resident: ``[pages]``, False on padding.
        page_size: The tokens in a page.
    """

    length: Annotated[Array, ""]
    starts: Annotated[Array, "pages"]
    resident: Annotated[Array, "pages"]
    page_size: int = struct.field(pytree_node=False)
    _group: GroupSpec = struct.field(pytree_node=False)
    _ids: Array
    _row: Array
    _views: Mapping[int, LayerView]

    @property
    def window(self) -> int | None:
        """The group's window in tokens, or None for global layers."""
        return self._group.window

    @property
    def ends(self) -> Annotated[Array, "pages"]:
        """The position just after each page's last token."""
        return self.starts + self.page_size

    @property
    def positions(self) -> Annotated[Array, "pages page_size"]:
        """The position of each token of each page."""
        return self.starts[:, None] + jnp.arange(self.page_size)

    @property
    def filled(self) -> Annotated[Array, "pages page_size"]:
        """True where a page holds a token."""
        return self.resident[:, None] & (self.positions < self.length)

    def visible(self, rewind: int = 0) -> Annotated[Array, "pages"]:
        """Returns the pages that a query could still see after going back ``rewind`` tokens."""
        return self.resident & (self.ends > self._group.first_visible(self.length - rewind))

    @property
    def keys(self) -> dict[int, Annotated[Array, "pages kv_heads page_size dim"]]:
        """The float32 keys by layer, normed and rotated, and zero where not ``filled``."""
        return {layer: x.keys for layer, x in self._read().items()}

    @property
    def values(self) -> dict[int, Annotated[Array, "pages kv_heads page_size dim"]]:
        """The float32 values by layer, and zero where not ``filled``."""
        return {layer: x.values for layer, x in self._read().items()}

    @property
    def attention(self) -> Annotated[Array, "pages"]:
        """Each page's share of the newest token's attention, averaged over layers and heads."""
        seen = self.filled & (self.positions >= self._group.first_visible(self.length - 1))
        shares = []
        for layer, keys in self.keys.items():
            query = self._views[layer].queries[self._row].reshape(keys.shape[1], -1, keys.shape[3])
            scores = jnp.einsum("hgd,phsd->hgps", query, keys, precision="highest")
            scores += self._bias(layer).swapaxes(0, 1)[:, None]
            if (sinks := self._views[layer].sinks) is not None:
                sinks = sinks.reshape(*query.shape[:2], 1, 1)
            weights = softmax_with_sinks(jnp.where(seen, scores, -jnp.inf), sinks, axis=(2, 3))
            shares.append(weights.sum(axis=3).mean(axis=(0, 1)))
        return jnp.stack(shares).mean(axis=0)

    def _gathered(self) -> "Pages":
        """Returns the same pages in pools of their own, whose shapes follow the row's width."""
        views = {
            layer: LayerView(
                pool,
                self._views[layer].queries[self._row][None],
                self._bias(layer),
                sinks=self._views[layer].sinks,
            )
            for layer, pool in (self._read() if self._views else {}).items()
        }
        return self.replace(_ids=jnp.arange(len(self._ids)), _row=jnp.int32(0), _views=views)

    def _bias(self, layer: int) -> Annotated[Array, "pages kv_heads page_size"]:
        if (view := self._views[layer]).bias is None:
            return jnp.zeros((len(self._ids), view.pool[0].shape[1] // view.copies, self.page_size))
        return take_pages((view.bias,), self._ids, view.layer, view.copies)[0]

    def _read(self) -> dict[int, KeysValues]:
        if not self._views:
            raise ValueError("only a policy with an interval can read keys, values or attention")
        filled = self.filled[:, None, :, None]
        numbers = {
            layer: view.pool_format.decode(
                take_pages(view.pool, self._ids, view.layer, view.copies)
            )
            for layer, view in self._views.items()
        }
        return jax.tree.map(lambda x: jnp.where(filled, x.astype(jnp.float32), 0), numbers)
