"""The cache on the device, as the host sees it: counts, and a queue of forks and frees."""

import functools
from typing import Annotated, Any, NamedTuple

import jax
import numpy as np

from jaxpaged.cache.creation import empty_cache, freeze_policies
from jaxpaged.cache.groups import GLOBAL, RECURRENT
from jaxpaged.cache.paged import PagedKV
from jaxpaged.cache.past.paged import PagedPast
from jaxpaged.cache.past.reading import read_past, read_slots, read_tokens
from jaxpaged.cache.past.value import Past
from jaxpaged.cache.past.writing import write_past
from jaxpaged.cache.pools.arrays import pool_shapes
from jaxpaged.cache.protocols import Pool, PoolFormat
from jaxpaged.cache.reading import Resident, index_tokens, spans
from jaxpaged.cache.storage import PageContents, States
from jaxpaged.cache.table.group import TableRows
from jaxpaged.cache.transfer import BLOCK
from jaxpaged.device.sharding import to_host
from jaxpaged.engine.runner import programs
from jaxpaged.engine.runner.programs import PageCounts
from jaxpaged.engine.runner.shapes import bucket, padded
from jaxpaged.engine.sizing import Sizes
from pallas_kernels.operands import Backend
from pallas_kernels.ragged import NOWHERE

FLUSH_SIZES = 8, 128  # Slots that one call changes.


class _Share(NamedTuple):
    """A queued change: a slot is to hold the first ``length`` tokens that ``source`` has now."""

    source: int
    length: int


class DeviceCache:
    """Holds the cache. Forks, truncations and frees are queued, and go in one call."""

    def __init__(self, sizes: Sizes, backend: Backend, has_origins: bool, has_biases: bool) -> None:
        self.has_origins, self.has_biases, self._sizes = has_origins, has_biases, sizes
        self.page_size, self.num_slots = sizes.memory.page_size, sizes.slots
        self._create = functools.partial(
            empty_cache,
            PagedKV,
            sizes.memory,
            freeze_policies(sizes.memory, sizes.max_len, sizes.longest_step),
            num_pages=sizes.num_pages,
            max_seqs=sizes.slots,
            max_len=sizes.max_len,
            chunk_size=sizes.longest_step,
            backend=backend,
        )
        self.release()
        self.allocate()  # So that pools which cannot be made are refused now.

    def release(self) -> None:
        """Gives back the pools. Empty ones are made when they are next needed."""
        zeros = np.zeros(self.num_slots, np.int32)
        by_group = dict.fromkeys(self._sizes.num_pages, zeros)
        self._kv: PagedKV | None = None
        self._counts = PageCounts(self._sizes.num_pages, by_group, by_group, zeros, zeros + NOWHERE)
        self._counts_are_here = True
        self._queued: dict[int, _Share] = {}
        self._sources: set[int] = set()  # Slots that queued forks read.
        self._unchecked: list[tuple[jax.Array, int]] = []  # Statuses, and how many are not padding.

    def allocate(self) -> PagedKV:
        if self._kv is None:
            kv = self._create().with_biases() if self.has_biases else self._create()
            self._kv = kv.with_origins() if self.has_origins else kv
        return self._kv

    def with_origins(self) -> PagedKV:
        """Returns the cache, from now on able to hold compressed sequences. Steps compile again."""
        self._kv, self.has_origins = self.kv.with_origins(), True
        return self._kv

    def with_biases(self) -> PagedKV:
        """Does what ``with_origins`` does, for sequences whose keys have a bias."""
        self._kv, self.has_biases = self.kv.with_biases(), True
        return self._kv

    @property
    def kv(self) -> PagedKV:
        """The cache, with all that was queued applied."""
        self.flush()
        return self.allocate()

    def replace(self, kv: PagedKV, counts: PageCounts | None = None) -> None:
        """Takes back the cache from a program that it was donated to."""
        self._kv = kv
        if counts is not None:
            self._counts, self._counts_are_here = counts, False

    @property
    def is_lost(self) -> bool:
        """Whether a program was donated the cache, and gave none back."""
        return any(leaf.is_deleted() for leaf in jax.tree.leaves(self._kv))

    def share(self, source: int, slot: int, length: int) -> None:
        """Queues a fork, a truncation or, with a length of 0, a free."""
        if slot not in self._queued and len(self._queued) == FLUSH_SIZES[-1]:
            self.flush()
        # One call reads every source before it writes, so a fork of a queued fork skips that one.
        origin = self._queued[source].source if source in self._queued else source
        self._queued[slot] = _Share(origin if length else slot, length)
        if length:
            self._sources.add(origin)

    def flush(self, size: int | None = None) -> bool:
        """Applies what is queued, and returns whether the counts may have changed."""
        if not (self._queued or size):
            return False
        queued, kv = self._queued, self.allocate()
        rows = np.full((3, size or bucket(FLUSH_SIZES, len(queued))), NOWHERE, np.int32)
        for column, (slot, share) in enumerate(queued.items()):
            rows[:, column] = share.source, slot, share.length
        table, counts, status = programs.share(kv.table, rows)
        self.replace(kv.replace(table=table), counts)
        self._queued, self._sources = {}, set()
        self._unchecked.append((status, len(queued)))
        return True

    def confirm(self, slots: list[int]) -> None:
        """Releases the pages that a step left to these slots, since their rows were tentative."""
        rows = np.full(self._sizes.guessing_step, NOWHERE, np.int32)
        rows[: len(slots)] = slots
        table, counts = programs.confirm((kv := self.kv).table, rows)
        self.replace(kv.replace(table=table), counts)

    def free_pages(self, group: str) -> int:
        """Returns a number of pages that are surely free."""
        return int(self._host_counts().free[group])

    def may_copy_tail(self, group: str, slot: int, length: int) -> bool:
        """Returns whether the next write may have to copy a shared, partly filled page."""
        if slot in self._queued or slot in self._sources:
            return length % self._sizes.memory.tokens_per_page(group) != 0
        return bool(self._host_counts().shares_tail[group][slot])

    def floor(self, slot: int) -> int:
        """Returns the shortest length, other than 0, that a slot can be truncated to."""
        source, length = self._queued.get(slot, (slot, 1))
        return int(self._host_counts().floors[source]) if length else 0

    def share_a_prefix(self, slots: list[int]) -> bool:
        """Returns whether any two slots may have enough pages in common to read them together."""
        self.flush()
        marks = [x for x in self._host_counts().prefix_marks[slots].tolist() if x != NOWHERE]
        return len(set(marks)) < len(marks)

    def held_pages(self, slot: int | None) -> dict[str, int]:
        self.flush()
        held = self._host_counts().held
        return {x: 0 if slot is None else int(held[x][slot]) for x in self._sizes.num_pages}

    def unshared_pages(self, slot: int | None) -> dict[str, int]:
        """Returns the pages that freeing a slot would give back."""
        return jax.tree.map(int, programs.unshared(self.kv.table, slot))

    def spans(self, slot: int) -> dict[str, int]:
        """Returns, by group, the pages that cover a slot's row and its longest head."""
        return jax.tree.map(int, spans(self.kv, slot))

    def held_tokens(
        self, slot: int | None, group: str, length: int
    ) -> Annotated[np.ndarray, "layers kv_heads length"]:
        """Returns True for the positions that each head of a group's pools holds."""
        spec = self._sizes.memory.spec
        held = np.zeros((*spec.heads_shape(group), length), bool)
        if slot is not None:
            index = index_tokens(self.kv, group, slot, self._sizes_to_read(slot)[group])
            positions = to_host(index.positions).copy()
            for nth, layer in enumerate(spec.owners(group) if self.has_biases else ()):
                own = read_slots(self.kv, index, layer)[1].T
                positions[nth, : len(own)] = own
            held[*np.nonzero(positions >= 0)[:2], positions[positions >= 0]] = True
        for nth, layer in enumerate(spec.owners(group)):
            held[nth, spec.layers[layer].kv_heads :] = False
        return held

    def read(self, slot: int, layer: int) -> Resident:
        kv = self.kv
        layer = kv.spec.attention_layer(layer)
        group = kv.spec.layers[layer].group
        index = index_tokens(kv, group, slot, kv.table.groups[group].width)
        held: Any = read_tokens(kv, index, layer)
        return Resident(held.keys, held.values, held.positions)

    def read_past(self, slot: int, by_head: bool) -> Past:
        past = read_past(self.kv, slot, self._sizes_to_read(slot), by_head)
        return past.replace(states=self.read_states(slot))

    def read_states(self, slot: int) -> States:
        """Returns a sequence's recurrent state on the host. It is empty if the model has none."""
        return jax.device_get(programs.read_states(self.kv, slot)) if self.kv.states else {}

    def write_states(self, slot: int, states: States) -> None:
        """Fills the page of state that a slot has adopted."""
        if states:
            self.replace(programs.write_states(self.kv, slot, states))

    def load_earlier(self, source: int, slot: int, length: int, states: States) -> None:
        """Gives an empty slot the first tokens of ``source``, and its state at that length."""
        table, counts = programs.adopt_earlier((kv := self.kv).table, source, slot, length)
        self.replace(kv.replace(table=table), counts)
        self.write_states(slot, states)

    def fresh_rows(self, length: int) -> dict[str, TableRows]:
        return jax.device_get(programs.fresh_rows(self.kv.table, length))

    def export(self, slot: int) -> tuple[dict[str, TableRows], PageContents]:
        """Returns a sequence's rows and the blocks of its resident pages, on the host."""
        kv, pages = self.kv, PageContents({})
        rows = jax.device_get(programs.rows_of(kv.table, slot))
        for group, row in _of_tokens(rows).items():
            firsts = range(0, max(int(row.size), 1), BLOCK)
            blocks = [jax.device_get(programs.read_block(kv, group, slot, x)) for x in firsts]
            own = jax.tree.map(lambda *x, size=row.size: np.concatenate(x)[:size], *blocks)
            biases = own.biases and (pages.biases or {}) | own.biases
            pages = PageContents(pages.pools | own.pools, pages.origins or own.origins, biases)
        return rows, pages._replace(pools=self._viewed(pages.pools, self._sizes.memory.pool_format))

    def load(self, slot: int, length: int, rows: dict[str, TableRows], pages: PageContents) -> None:
        """Puts what ``export`` gave into an empty slot. Uncompressed rows may lack packing."""
        kv = self._adopt(slot, length, rows, pages.origins is not None, bool(pages.biases))
        for group, row in _of_tokens(rows).items():
            pools = self._viewed(
                {x.key: pages.pools[x.key] for x in kv.spec.banks(group)}, kv.pool_format
            )
            biases = pages.biases and {key: pages.biases[key] for key in pools}
            own = PageContents(pools, pages.origins if group == GLOBAL else None, biases)
            for first in range(0, max(int(row.size), 1), BLOCK):
                block: Any = jax.tree.map(lambda x, at=first: padded(x[at:], BLOCK), own)
                self.replace(programs.write_block(self.kv, group, slot, first, block))

    def load_past(self, slot: int, past: PagedPast) -> None:
        """Puts a past into an empty slot."""
        kv = self._adopt(slot, past.length, past.rows, past.is_packed, past.has_bias)
        self.replace(write_past(kv, slot, past))
        self.write_states(slot, past.states)

    def _adopt(
        self, slot: int, length: int, rows: dict[str, TableRows], is_packed: bool, is_biased: bool
    ) -> PagedKV:
        """Gives an empty slot these rows on new pages, and the cache what their contents need."""
        if is_biased:
            self.with_biases()
        kv = self.with_origins() if is_packed else self.kv
        if not is_packed and GLOBAL in rows:
            rows = rows | {
                GLOBAL: rows[GLOBAL]._replace(packing=self.fresh_rows(0)[GLOBAL].packing)
            }
        table, counts = programs.adopt(kv.table, slot, length, rows)
        self.replace(kv := kv.replace(table=table), counts)
        return kv

    def _sizes_to_read(self, slot: int) -> dict[str, int]:
        """Returns, by group, the fewest pages that cover a slot and that a program exists for."""
        return {x: bucket(self._sizes.edit_sizes(x), n) for x, n in self.spans(slot).items()}

    def _viewed(self, pools: dict[int, Pool], pool_format: PoolFormat) -> dict[int, Pool]:
        """Gives host arrays the dtypes of a format, as a backend may hold its bytes in others."""
        like = {i: pool_shapes(pool_format, self._sizes.memory.page_shape(i)) for i in pools}
        return jax.tree.map(lambda x, y: x.view(y.dtype), pools, like)

    def _host_counts(self) -> PageCounts:
        """Returns the counts after the last program that was launched, for which it waits."""
        if not self._counts_are_here:
            self._counts, self._counts_are_here = jax.device_get(self._counts), True
            unchecked, self._unchecked = self._unchecked, []
            if any(np.asarray(status)[:count].any() for status, count in unchecked):
                raise RuntimeError(
                    "the page table refused a fork or a truncation that its counts had allowed"
                )
        return self._counts


def _of_tokens(rows: dict[str, TableRows]) -> dict[str, TableRows]:
    return {group: row for group, row in rows.items() if group != RECURRENT}
