"""The page table of one group of layers, which share a window, a policy and their page ids."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from jaxpaged.cache.groups import Global, Sliding
from jaxpaged.cache.protocols import GroupSpec, Retention
from jaxpaged.cache.retention.exact import releases
from jaxpaged.cache.retention.pages import LayerView, Pages
from jaxpaged.cache.table.allocator import Allocator
from pallas_kernels import Rows
from pallas_kernels.ragged import NOWHERE


class Packing(NamedTuple):
    """How compression has laid out each row, or zeros if it never has. See ``packing.py``."""

    length: Array  # [rows]: before this position, the pages hold kept tokens that were moved.
    packed: Array  # [rows, layers, kv_heads]: tokens that lie end to end in the row's first pages.
    vacant: Array  # The same shape: offsets at the front of the row where a head has no token.
    rope_offset: Array  # [rows]: how far RoPE's positions lag behind the sequence's.


class TableRows(NamedTuple):
    """Rows of the page table: one for each sequence, left-packed and padded with ``NOWHERE``.

    With pages of 16 and a window of 24, a sequence of 100 tokens has ``logical`` 4, 5, 6. Its
    ``floor`` is 87, since position 87 is the first that sees nothing before 64.
    """

    pages: Array  # [rows, width]: ids in the pool.
    logical: Array  # [rows, width]: which page of its sequence each one is.
    size: Array  # How many pages each row holds.
    floor: Array  # The shortest length, other than 0, that the sequence can be truncated to.
    state: Any  # The retention policy's.
    packing: Packing | None = None
    observation: Any = None  # What a score will read of its queries.

    def select(self, chosen: Array, other: "TableRows") -> "TableRows":
        """Returns these rows where ``chosen``, and ``other``'s elsewhere."""
        return jax.tree.map(
            lambda a, b: jnp.where(chosen.reshape(-1, *[1] * (a.ndim - 1)), a, b), self, other
        )

    def keep(self, wanted: Array) -> tuple["TableRows", Array]:
        """Repacks the wanted pages, and returns the ids of the others."""
        wanted &= self.pages != NOWHERE
        place = jnp.where(wanted, jnp.cumsum(wanted, axis=1) - 1, NOWHERE)
        row = jnp.arange(len(place))[:, None]
        pages, logical = (
            jnp.full_like(x, NOWHERE).at[row, place].set(x, mode="drop") for x in self[:2]
        )
        kept = self._replace(pages=pages, logical=logical, size=wanted.sum(1, dtype=jnp.int32))
        return kept, jnp.where(wanted, NOWHERE, self.pages)

    def first_pages(self, count: Array) -> "TableRows":
        """Returns what these rows hold of their sequences' first ``count`` pages."""
        kept = self.logical < count[:, None]
        pages, logical = (jnp.where(kept, x, NOWHERE) for x in self[:2])
        return self._replace(pages=pages, logical=logical, size=kept.sum(1, dtype=jnp.int32))

    @property
    def last_page(self) -> Array:
        return self.pages[jnp.arange(len(self.size)), jnp.maximum(self.size - 1, 0)]


class Tails(NamedTuple):
    """Each row's last page, and how many others hold it if it is partly filled."""

    page: Array
    others: Array

    def must_copy(self, lengths: Array, writing: Array) -> Array:
        """Returns which rows copy their last page. The last of its holders to write keeps it."""
        earlier = jnp.tril((self.page[:, None] == self.page) & writing, -1)
        # A longer holder gets the page back if a kernel refuses it, so its tokens must survive.
        left = (earlier & (lengths <= lengths[:, None])).sum(axis=1)
        return writing & (self.others > left)


class Reservation(NamedTuple):
    """An append that has its pages but is not in the table yet, since a kernel may refuse it."""

    rows: TableRows  # With the new pages.
    taken: Array  # The new pages of all rows,
    taker: Array  # and the row of each.
    copy_from: Array  # [rows]: a shared last page that the row must not write, or NOWHERE,
    copy_to: Array  # and the new page that replaces it.


class Group(struct.PyTreeNode):
    """The rows and the allocator of one group of layers."""

    rows: TableRows  # One for each slot.
    allocator: Allocator
    page_size: int = struct.field(pytree_node=False)
    spec: GroupSpec = struct.field(pytree_node=False)
    policy: Retention = struct.field(pytree_node=False)

    @classmethod
    def create(
        cls, spec: GroupSpec, policy: Retention, slots: int, width: int, pages: int, page_size: int
    ) -> "Group":
        return cls(_empty(slots, width, policy), Allocator.create(pages), page_size, spec, policy)

    @property
    def width(self) -> int:
        return self.rows.pages.shape[1]

    @property
    def num_pages(self) -> int:
        return len(self.allocator.refs)

    @property
    def releases(self) -> bool:
        return releases(self.policy, self.spec.window)

    def get(self, slots: Array) -> TableRows:
        return jax.tree.map(lambda x: x.at[slots].get(mode="clip"), self.rows)

    def page_ids(self, slot: Array, nth: Array) -> Array:
        """Returns the ids of these pages of a slot's row, and ``NOWHERE`` past its end."""
        return self.rows.pages.at[slot, nth].get(mode="fill", fill_value=NOWHERE)

    def put(self, slots: Array, rows: TableRows, dropped: Array) -> "Group":
        """Stores rows, but none at slot ``NOWHERE``, and gives up the ``dropped`` pages."""
        held = jax.tree.map(lambda x, new: x.at[slots].set(new, mode="drop"), self.rows, rows)
        return self.replace(rows=held, allocator=self.allocator.drop(dropped))

    def overwrite(self, slots: Array, rows: TableRows) -> "Group":
        """Makes ``slots`` hold ``rows``, whose pages they share with whoever has them now."""
        live = (slots != NOWHERE)[:, None]
        # If XLA fuses these reads into later work, it copies the table to keep them readable.
        held, rows, old = lax.optimization_barrier((self.rows, rows, self.get(slots).pages))
        allocator = self.allocator.share(jnp.where(live, rows.pages, NOWHERE))
        return self.replace(rows=held, allocator=allocator).put(
            slots, rows, jnp.where(live, old, NOWHERE)
        )

    def empty(self, rows: int) -> TableRows:
        packing, observation = jax.tree.map(
            lambda x: jnp.zeros((rows, *x.shape[1:]), x.dtype),
            (self.rows.packing, self.rows.observation),
        )
        plain = _empty(rows, self.width, self.policy)
        return plain._replace(packing=packing, observation=observation)

    def unshared(self, slot: Array) -> Array:
        """Counts the pages that freeing this slot would give back."""
        pages = self.rows.pages.at[slot].get(mode="clip")
        return (self.allocator.refs.at[pages].get(mode="fill", fill_value=0) == 1).sum()

    def room(self, slot: Array) -> Array:
        """Returns the most pages that ``repage`` can give this slot."""
        return self.allocator.free + self.unshared(slot)

    def repage(self, slot: Array, row: TableRows) -> tuple["Group", Array]:
        """Stores a row on pages of its own, maybe the slot's old ones, and returns their ids."""
        is_live = slot != NOWHERE
        allocator = self.allocator.drop(jnp.where(is_live, self.get(slot).pages, NOWHERE))
        allocator, pages = allocator.take(row.size * is_live, self.width)
        row = row._replace(pages=pages)
        held = jax.tree.map(lambda x, new: x.at[slot].set(new, mode="drop"), self.rows, row)
        return self.replace(rows=held, allocator=allocator), pages

    def tails(self, rows: TableRows, lengths: Array) -> Tails:
        # If XLA fuses this read into later work, it copies all the counts to keep them readable.
        others = (
            lax.optimization_barrier(self.allocator.refs.at[rows.last_page].get(mode="clip")) - 1
        )
        return Tails(rows.last_page, jnp.where(lengths % self.page_size != 0, others, 0))

    def pages_for(self, lengths: Array) -> Array:
        """Returns how many pages sequences of these lengths span."""
        return -(-lengths // self.page_size)

    def may_write(self, rows: TableRows, lengths: Array) -> Array:
        """Returns which rows can append in a preallocated step, which copies no page."""
        return self.tails(rows, lengths).others == 0

    def must_copy(
        self, rows: TableRows, lengths: Array, writing: Array, preallocated: bool
    ) -> Array:
        """Returns which of the rows that are ``writing`` replace their last page by a new one."""
        if preallocated:
            return jnp.zeros_like(writing)
        return self.tails(rows, lengths).must_copy(lengths, writing)

    def reserve(
        self, rows: TableRows, lengths: Array, fresh: Array, copies: Array, most: int
    ) -> tuple["Group", Reservation]:
        """Takes ``fresh`` pages for each row, and one more where it ``copies``; ``most`` in all."""
        need = fresh + copies
        ends = jnp.cumsum(need)
        allocator, taken = self.allocator.take(ends[-1], most)
        taker = jnp.minimum((jnp.arange(most)[:, None] >= ends).sum(axis=1), len(need) - 1)
        nth = jnp.arange(most) - (ends - fresh)[taker]  # -1 is the copy.
        place = taker, jnp.where(taken == NOWHERE, NOWHERE, rows.size[taker] + nth)
        logical = -(-lengths // self.page_size)[taker] + nth
        after = rows._replace(
            pages=rows.pages.at[place].set(taken, mode="drop"),
            logical=rows.logical.at[place].set(logical, mode="drop"),
            size=rows.size + fresh,
        )
        copy_from = jnp.where(copies, rows.last_page, NOWHERE)
        copy_to = taken.at[ends - need].get(mode="clip")
        reservation = Reservation(
            rows=after, taken=taken, taker=taker, copy_from=copy_from, copy_to=copy_to
        )
        return self.replace(allocator=allocator), reservation

    def plan(self, rows: TableRows, lengths: Array, q_indptr: Array, row: Array, at: Array) -> Rows:
        """Returns what the kernels read, for tokens of these ``row``s ``at`` these positions.

        Rows keep their padding, so their CSR form costs nothing. The origin counts every missing
        page, holes too. That closes the holes up, and leaves the new tokens where they belong.
        """
        origin = -(-lengths // self.page_size) - rows.size
        if rows.packing is not None:
            # A past may have more keys than positions. The kernels then count from further back.
            lengths, origin = lengths - jnp.minimum(origin, 0) * self.page_size, origin.clip(0)
        page_indptr = jnp.arange(len(q_indptr), dtype=jnp.int32) * self.width
        plan = Rows(q_indptr, lengths, page_indptr, rows.pages.ravel())
        has_holes = self.spec.window is not None and self.policy.interval is not None
        if has_holes or type(self.spec) not in (Global, Sliding):  # The kernels know those masks.
            # Old keys stay in order, so only the window's edge has to be moved with them.
            page, offset = jnp.divmod(self.spec.first_visible(at), self.page_size)
            before = (rows.logical[row] < page[:, None]).sum(axis=1)
            offset *= (rows.logical[row] == page[:, None]).any(axis=1)
            plan = plan._replace(first_visible=(origin[row] + before) * self.page_size + offset)
        may_lack_pages = self.releases or rows.packing is not None or self.spec.window is not None
        return plan._replace(page_origin=origin) if may_lack_pages else plan

    def commit(
        self,
        slots: Array,
        reserved: Reservation,
        lengths: Array,
        views: Mapping[int, LayerView],
        tentative: Array | None = None,
    ) -> "Group":
        """Stores the appends, then releases. A row at slot ``NOWHERE`` gives back what it took.

        An exact policy releases nothing of a ``tentative`` row, until ``confirm``.
        """
        done = slots != NOWHERE
        rows = reserved.rows
        dropped = [
            jnp.where(done, reserved.copy_from, NOWHERE),
            jnp.where(done[reserved.taker], NOWHERE, reserved.taken),
        ]
        if self.policy.interval is not None:
            due = done & (lengths % self.policy.interval == 0)
            rows, released = self.evict(rows, lengths, due, views)
        elif self.releases:
            rows, released = self.release(rows, lengths)
            if tentative is not None:
                rows, done = reserved.rows.select(tentative, rows), done & ~tentative
        if self.releases:
            dropped.append(jnp.where(done[:, None], released, NOWHERE).ravel())
        return self.put(slots, rows, jnp.concatenate(dropped))

    def confirm(self, slots: Array, lengths: Array) -> "Group":
        """Releases what ``commit`` held back from tentative rows, which now have these lengths."""
        if not self.releases or self.policy.interval is not None:
            return self
        rows, released = self.release(self.get(slots), lengths)
        return self.put(slots, rows, jnp.where((slots != NOWHERE)[:, None], released, NOWHERE))

    def release(self, rows: TableRows, lengths: Array) -> tuple[TableRows, Array]:
        """Returns what an exact policy keeps of these rows, and the ids of the other pages."""

        def decide(index: Array) -> tuple[Array, Array, Any]:
            pages, wanted, state = self._ask_policy(rows, lengths, index, {})
            wanted |= pages.visible()
            gone = pages.resident & ~wanted
            return wanted, jnp.where(gone, self.spec.floor(pages.ends), 0).max(), state

        wanted, floor, state = jax.vmap(decide)(jnp.arange(len(lengths)))
        return rows._replace(floor=jnp.maximum(rows.floor, floor), state=state).keep(wanted)

    def evict(
        self, rows: TableRows, lengths: Array, due: Array, views: Mapping[int, LayerView]
    ) -> tuple[TableRows, Array]:
        """Does what ``release`` does for a lossy policy. It loops, since few rows are ``due``."""

        def decide(nth: Array, decided: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
            index = (jnp.cumsum(due) <= nth).sum()
            pages, wanted, state = self._ask_policy(rows, lengths, index, views)
            wanted |= pages.ends >= pages.length
            changed = (pages.resident & ~wanted).any() | bool(jax.tree.leaves(state))
            new = wanted, jnp.where(changed, pages.length, rows.floor[index]), state
            return jax.tree.map(lambda x, value: x.at[index].set(value), decided, new)

        undecided = jnp.ones(rows.pages.shape, bool), rows.floor, rows.state
        wanted, floor, state = lax.fori_loop(0, due.sum(), decide, undecided)
        return rows._replace(floor=floor, state=state).keep(wanted)

    def _ask_policy(
        self, rows: TableRows, lengths: Array, index: Array, views: Mapping[int, LayerView]
    ) -> tuple[Pages, Array, Any]:
        """Returns what the policy sees of one row, the pages that it wants, and its next state."""
        row = jax.tree.map(lambda x: x[index], rows)
        resident = row.logical != NOWHERE
        starts = jnp.where(resident, row.logical, 0) * self.page_size
        pages = Pages(
            length=lengths[index],
            starts=starts,
            resident=resident,
            page_size=self.page_size,
            _group=self.spec,
            _ids=row.pages,
            _row=index,
            _views=views,
        )
        return pages, *self.policy.update(row.state, pages)


def _empty(rows: int, width: int, policy: Retention) -> TableRows:
    state = jax.tree.map(lambda x: jnp.repeat(jnp.asarray(x)[None], rows, axis=0), policy.init())
    pages, logical = (jnp.full((rows, width), NOWHERE, jnp.int32) for _ in range(2))
    return TableRows(pages, logical, jnp.zeros(rows, jnp.int32), jnp.zeros(rows, jnp.int32), state)
