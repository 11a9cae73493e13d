"""The cache on the device, as the host sees it: counts, and a queue of edits."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxpaged.cache.creation import empty_cache, row_layouts
from jaxpaged.cache.paged import PagedKV
from jaxpaged.cache.reading import Resident
from jaxpaged.cache.spec import GLOBAL
from jaxpaged.cache.table.group import TableRows
from jaxpaged.cache.transfer import BLOCK, Pages
from jaxpaged.device.sharding import to_host
from jaxpaged.engine.runner import programs
from jaxpaged.engine.runner.programs import Counts
from jaxpaged.engine.runner.shapes import bucket, padded
from jaxpaged.engine.sizing import Sizes
from pallas_kernels.operands import Backend
from pallas_kernels.ragged import NOWHERE

EDIT_SIZES = 8, 128  # Slots that one call edits.


class _Edit(NamedTuple):
    """A slot is to hold the first ``length`` tokens of what ``source`` holds on the device now."""

    source: int
    length: int


class DeviceCache:
    """The scheduler's ``Table``. Edits wait until something needs them, and go in one call."""

    def __init__(self, sizes: Sizes, backend: Backend, chunk_size: int, has_places: bool) -> None:
        self.has_places = has_places
        self._sizes, self._backend, self._chunk_size = sizes, backend, chunk_size
        self.page_size, self.num_slots = sizes.needs.page_size, sizes.slots
        needs, lengths = sizes.needs, (sizes.max_len, chunk_size)
        self._rows = row_layouts(needs.spec, needs.policies, needs.page_size, *lengths)
        self.release()
        self.allocate()  # So that pools which cannot be made are refused now.

    def release(self) -> None:
        """Gives back the pools. Empty ones are made when they are next needed."""
        zeros = np.zeros(self.num_slots, np.int32)
        by_group = dict.fromkeys(self._sizes.num_pages, zeros)
        self._kv: PagedKV | None = None
        self._counts = Counts(self._sizes.num_pages, by_group, by_group, zeros, zeros + NOWHERE)
        self._counts_are_here = True
        self._edits: dict[int, _Edit] = {}
        self._sources: set[int] = set()  # Slots that queued forks read.
        self._unchecked: list[tuple[jax.Array, int]] = []  # Statuses, and how many are not padding.

    def allocate(self) -> PagedKV:
        if self._kv is None:
            sizes, needs = self._sizes, self._sizes.needs
            kv = empty_cache(
                PagedKV,
                needs.spec,
                num_pages=sizes.num_pages,
                policies=needs.policies,
                max_seqs=self.num_slots,
                max_len=sizes.max_len,
                page_size=needs.page_size,
                chunk_size=self._chunk_size,
                dtype=needs.dtype,
                backend=self._backend,
                rows=self._rows,
            )
            kv = kv if needs.quest is None else kv.with_quest(needs.quest)
            self._kv = kv.with_places() if self.has_places else kv
        return self._kv

    def width(self, group: str) -> int:
        """The most pages in a row."""
        return self._rows[group][0]

    def with_places(self) -> PagedKV:
        """The cache, able from now on to hold compressed sequences. Its steps compile again."""
        self._kv, self.has_places = self.kv.with_places(), True
        return self._kv

    @property
    def kv(self) -> PagedKV:
        """The cache, with every edit applied."""
        self.apply_edits()
        return self.allocate()

    def replace(self, kv: PagedKV, counts: Counts | None = None) -> None:
        """Takes what a program made of the cache that it was donated."""
        self._kv = kv
        if counts is not None:
            self._counts, self._counts_are_here = counts, False

    @property
    def is_lost(self) -> bool:
        """Whether a program was donated the cache, and gave none back."""
        return any(leaf.is_deleted() for leaf in jax.tree.leaves(self._kv))

    def share(self, source: int, slot: int, length: int) -> None:
        if slot not in self._edits and len(self._edits) == EDIT_SIZES[-1]:
            self.apply_edits()
        # One call reads every source before it writes, so a fork of a queued fork skips that one.
        origin = self._edits[source].source if source in self._edits else source
        self._edits[slot] = _Edit(origin if length else slot, length)
        if length:
            self._sources.add(origin)

    def apply_edits(self, size: int | None = None) -> bool:
        if not (self._edits or size):
            return False
        edits, kv = self._edits, self.allocate()
        rows = np.full((3, size or bucket(EDIT_SIZES, len(edits))), NOWHERE, np.int32)
        for column, (slot, edit) in enumerate(edits.items()):
            rows[:, column] = edit.source, slot, edit.length
        table, counts, status = programs.share(kv.table, rows)
        self.replace(kv.replace(table=table), counts)
        self._edits, self._sources = {}, set()
        self._unchecked.append((status, len(edits)))
        return True

    def free_pages(self, group: str) -> int:
        return int(self._host_counts().free[group])

    def may_copy_tail(self, group: str, slot: int, length: int) -> bool:
        if slot in self._edits or slot in self._sources:
            return length % self.page_size != 0
        return bool(self._host_counts().shares_tail[group][slot])

    def floor(self, slot: int) -> int:
        source, length = self._edits.get(slot, (slot, 1))
        return int(self._host_counts().floors[source]) if length else 0

    def share_a_prefix(self, slots: list[int]) -> bool:
        """Whether any two may have enough pages in common to read them together."""
        self.apply_edits()
        marks = [x for x in self._host_counts().prefix_marks[slots].tolist() if x != NOWHERE]
        return len(set(marks)) < len(marks)

    def held_pages(self, slot: int | None) -> dict[str, int]:
        self.apply_edits()
        held = self._host_counts().held
        return {x: 0 if slot is None else int(held[x][slot]) for x in self._sizes.num_pages}

    def unshared_pages(self, slot: int | None) -> dict[str, int]:
        return jax.tree.map(int, programs.unshared(self.kv.table, slot))

    def read(self, slot: int | None, layer: int) -> Resident:
        whole = jax.tree.map(to_host, self.kv.read(slot or 0, layer, by_head=True))
        filled = (whole.positions >= 0).any(axis=1) & (slot is not None)
        return Resident(*(x[filled] for x in whole))

    def fresh_rows(self, length: int) -> dict[str, TableRows]:
        return jax.device_get(programs.fresh_rows(self.kv.table, length))

    def export(self, slot: int) -> tuple[dict[str, TableRows], Pages]:
        """A sequence's rows, and its resident pages, on the host."""
        kv, pages = self.kv, Pages({})
        rows = jax.device_get(programs.held_by(kv.table, slot))
        for group, row in rows.items():
            firsts = range(0, max(int(row.size), 1), BLOCK)
            blocks = [jax.device_get(programs.read_block(kv, group, slot, x)) for x in firsts]
            own = jax.tree.map(lambda *x, size=row.size: np.concatenate(x)[:size], *blocks)
            pages = Pages(pages.pools | own.pools, pages.places or own.places)
        return rows, pages

    def load(self, slot: int, length: int, rows: dict[str, TableRows], pages: Pages) -> None:
        """The inverse of ``export``, into an empty slot. Unpacked rows may lack their packing."""
        kv = self.kv if pages.places is None else self.with_places()
        if pages.places is None and GLOBAL in rows:
            rows = rows | {
                GLOBAL: rows[GLOBAL]._replace(packing=self.fresh_rows(0)[GLOBAL].packing)
            }
        table, counts = programs.adopt(kv.table, slot, length, rows)
        self.replace(kv.replace(table=table), counts)
        for group, row in rows.items():
            pools = {layer: pages.pools[layer] for layer in kv.spec.owners(group)}
            own = Pages(pools, pages.places if group == GLOBAL else None)
            for first in range(0, max(int(row.size), 1), BLOCK):
                block: Any = jax.tree.map(lambda x, at=first: padded(x[at:], BLOCK), own)
                self.replace(programs.write_block(self.kv, group, slot, first, block))

    def _host_counts(self) -> Counts:
        """As of the last program that was launched, for which this waits."""
        if not self._counts_are_here:
            self._counts, self._counts_are_here = jax.device_get(self._counts), True
            unchecked, self._unchecked = self._unchecked, []
            if any(np.asarray(status)[:count].any() for status, count in unchecked):
                raise RuntimeError("the page table refused an edit that its counts had allowed")
        return self._counts
