"""Who may use each page of one pool."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from pallas_kernels.ragged import NOWHERE


class Allocator(NamedTuple):
    """Reference counts, and the free pages as ``stack[:free]``.

    Both follow from the table's rows. They are stored so that no operation reads the whole pool.
    """

    refs: Array
    stack: Array
    free: Array

    @classmethod
    def create(cls, num_pages: int) -> "Allocator":
        stack = jnp.arange(num_pages, dtype=jnp.int32)[::-1]
        return cls(jnp.zeros_like(stack), stack, jnp.int32(num_pages))

    def take(self, count: Array, most: int) -> tuple["Allocator", Array]:
        """Pops ``count`` pages, each with one reference, and pads their ids to ``most``."""
        nth = jnp.arange(most)
        pages = jnp.where(nth < count, self.stack.at[self.free - 1 - nth].get(mode="clip"), NOWHERE)
        return self._replace(free=self.free - count).share(pages), pages

    def share(self, pages: Array) -> "Allocator":
        return self._replace(refs=self.refs.at[pages].add(1, mode="drop"))

    def drop(self, pages: Array) -> "Allocator":
        """Gives up one reference for each entry, and pushes the pages that have none left."""
        pages = pages.ravel()
        refs = self.refs.at[pages].add(-1, mode="drop")
        unused = jnp.where(refs.at[pages].get(mode="fill", fill_value=1) == 0, pages, NOWHERE)
        # A page may be listed twice. Its entries bid in its zeroed count, and the winner pushes.
        bid = jnp.arange(1, len(pages) + 1, dtype=jnp.int32)
        refs = refs.at[unused].max(bid, mode="drop")
        wins = refs.at[unused].get(mode="fill", fill_value=0) == bid
        place = jnp.where(wins, self.free + jnp.cumsum(wins) - 1, NOWHERE)
        return Allocator(
            refs.at[jnp.where(wins, pages, NOWHERE)].set(0, mode="drop"),
            self.stack.at[place].set(pages, mode="drop"),
            self.free + wins.sum(dtype=jnp.int32),
        )
