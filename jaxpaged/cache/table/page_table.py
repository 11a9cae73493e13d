"""The page table: the only allocator. Its groups advance together or not at all."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxpaged.cache.groups import RECURRENT
from jaxpaged.cache.retention.pages import LayerView
from jaxpaged.cache.status import Status, check_slots, refuse
from jaxpaged.cache.table.group import Group, Reservation
from pallas_kernels.ragged import NOWHERE


class Append(NamedTuple):
    """The rows of one step, between ``PageTable.reserve`` and ``PageTable.commit``."""

    slots: Array
    counts: Array  # 0 for a refused row.
    lengths: Array  # With the new tokens.
    status: Array
    reserved: dict[str, Reservation]


class PageTable(struct.PyTreeNode):
    """Each slot's length, and its row of pages in each group."""

    lengths: Array
    groups: dict[str, Group]
    page_size: int = struct.field(pytree_node=False)
    max_len: int = struct.field(pytree_node=False)
    chunk_size: int = struct.field(pytree_node=False)

    def reserve(
        self, slots: Array, counts: Array, status: Array, tokens: int, preallocated: bool = False
    ) -> tuple["PageTable", Append]:
        """Takes pages for ``counts`` more tokens in each row that ``status`` has not refused.

        ``preallocated`` promises that the pages suffice and that no row has to copy one. Then there
        is no loop, for which a GPU's host would wait, and a row that breaks it is refused.
        """
        before = self.lengths.at[slots].get(mode="clip")
        too_long = (counts > self.chunk_size) | (counts > self.max_len - before)
        status = refuse(status, too_long, Status.ROW_FULL)
        held = {name: group.get(slots) for name, group in self.groups.items()}
        fresh = {
            n: g.pages_for(before + counts) - g.pages_for(before) for n, g in self.groups.items()
        }
        for name, group in self.groups.items():
            if (interval := group.policy.interval) is not None:
                status = refuse(status, counts > interval - before % interval, Status.BAD_BATCH)
            too_wide = (counts > 0) & (held[name].size + fresh[name] > group.width)
            status = refuse(status, too_wide, Status.ROW_FULL)

        def copies(name: str, writing: Array) -> Array:
            return self.groups[name].must_copy(held[name], before, writing, preallocated)

        def fits(writing: Array) -> Array:
            enough = [
                (fresh[name] * writing + copies(name, writing)).sum() <= group.allocator.free
                for name, group in self.groups.items()
            ]
            return jnp.stack(enough).all()

        wanting = (status == Status.OK) & (counts > 0)
        if preallocated:
            writing = wanting & fits(wanting)
            for name, group in self.groups.items():
                writing &= group.may_write(held[name], before)
        else:
            writing = _admit(wanting, fits)
        status = refuse(status, wanting & ~writing, Status.NO_PAGES)

        groups, reserved = {}, {}
        for name, group in self.groups.items():
            most = tokens // group.page_size + 2 * len(slots)
            groups[name], reserved[name] = group.reserve(
                held[name], before, fresh[name] * writing, copies(name, writing), most
            )
        counts *= writing
        return self.replace(groups=groups), Append(slots, counts, before + counts, status, reserved)

    @property
    def attention_groups(self) -> dict[str, Group]:
        """The groups whose pages hold tokens."""
        return {name: group for name, group in self.groups.items() if name != RECURRENT}

    def unshare_tails(
        self, slots: Array, active: Array
    ) -> tuple["PageTable", dict[str, Reservation]]:
        """Replaces each shared, partly filled last page by a new one, for the caller to fill."""
        lengths = self.lengths.at[slots].get(mode="clip")
        groups, reserved = dict(self.groups), {}
        for name, group in self.attention_groups.items():
            rows = group.get(slots)
            copies = group.tails(rows, lengths).must_copy(lengths, active)
            copies &= jnp.cumsum(copies) <= group.allocator.free
            group, own = group.reserve(rows, lengths, jnp.zeros_like(slots), copies, len(slots))
            groups[name] = group.put(jnp.where(copies, slots, NOWHERE), own.rows, own.copy_from)
            reserved[name] = own
        return self.replace(groups=groups), reserved

    def commit(
        self,
        append: Append,
        refused: Array,
        views: dict[str, dict[int, LayerView]],
        tentative: Array | None = None,
    ) -> "PageTable":
        """Stores the appends. Pages are released only now, as every layer needed the old window.

        A ``tentative`` row keeps its old window too, so that it can be cut back before ``confirm``.
        """
        slots = jnp.where((append.counts > 0) & ~refused, append.slots, NOWHERE)
        groups = {
            name: group.commit(
                slots, append.reserved[name], append.lengths, views.get(name, {}), tentative
            )
            for name, group in self.groups.items()
        }
        return self._with(groups, slots, append.lengths)

    def confirm(self, slots: Array) -> "PageTable":
        """Releases the pages that tentative rows no longer need. ``NOWHERE`` pads the slots."""
        lengths = self.lengths.at[slots].get(mode="clip")
        return self.replace(groups={n: g.confirm(slots, lengths) for n, g in self.groups.items()})

    @jax.jit
    def free(self, slots: Array) -> "PageTable":
        slots = jnp.where(check_slots(slots, len(self.lengths)) == Status.OK, slots, NOWHERE)
        groups = {n: g.overwrite(slots, g.empty(len(slots))) for n, g in self.groups.items()}
        return self._with(groups, slots, 0)

    @jax.jit
    def fork(self, sources: Array, destinations: Array) -> tuple["PageTable", Array]:
        status = check_slots(destinations, len(self.lengths))
        status = refuse(status, (sources < 0) | (sources >= len(self.lengths)), Status.BAD_BATCH)
        slots = jnp.where(status == Status.OK, destinations, NOWHERE)
        groups = {n: g.overwrite(slots, g.get(sources)) for n, g in self.groups.items()}
        return self._with(groups, slots, self.lengths.at[sources].get(mode="clip")), status

    @jax.jit
    def truncate(self, slots: Array, lengths: Array) -> tuple["PageTable", Array]:
        return self.share(slots, slots, lengths)

    def share(self, sources: Array, slots: Array, lengths: Array) -> tuple["PageTable", Array]:
        """Gives each slot the first ``lengths`` tokens of its source, which must exist."""
        status = check_slots(slots, len(self.lengths))
        beyond = (lengths < 0) | (lengths > self.lengths.at[sources].get(mode="clip"))
        status = refuse(status, beyond, Status.BAD_BATCH)
        released = (lengths > 0) & (lengths < self.floors.at[sources].get(mode="clip"))
        status = refuse(status, released, Status.NOT_RESIDENT)
        slots = jnp.where(status == Status.OK, slots, NOWHERE)
        groups = {}
        for name, group in self.groups.items():
            rows = group.get(sources).first_pages(group.pages_for(lengths))
            groups[name] = group.overwrite(slots, rows.select(lengths > 0, group.empty(len(slots))))
        return self._with(groups, slots, lengths), status

    @property
    def floors(self) -> Array:
        """The shortest length, other than 0, that each sequence can be truncated to."""
        floors = (group.rows.floor for group in self.groups.values())
        return functools.reduce(jnp.maximum, floors, jnp.zeros_like(self.lengths))

    def _with(self, groups: dict[str, Group], slots: Array, lengths: Array | int) -> "PageTable":
        return self.replace(groups=groups, lengths=self.lengths.at[slots].set(lengths, mode="drop"))


def _admit(wanting: Array, fits: Callable[[Array], Array]) -> Array:
    """Returns the rows that get their pages: in order, but a large one blocks no later one."""

    def admit(row: Array, writing: Array) -> Array:
        with_row = writing.at[row].set(wanting[row])
        return jnp.where(fits(with_row), with_row, writing)

    trials = jnp.where(fits(wanting), 0, len(wanting))
    return lax.fori_loop(0, trials, admit, wanting & (trials == 0))
