"""The engine's compiled programs. They donate the cache, and are shared by equal engines."""

import functools
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxpaged.cache import step, transfer
from jaxpaged.cache.compression.passing import AttentionRecord
from jaxpaged.cache.groups import GLOBAL
from jaxpaged.cache.paged import PagedKV
from jaxpaged.cache.step import StepKind
from jaxpaged.cache.table.group import TableRows
from jaxpaged.cache.table.page_table import PageTable
from jaxpaged.models.batch import Batch
from jaxpaged.models.forward import advance, apply_head
from jaxpaged.models.serving.flat_model import FlatModel
from pallas_kernels.composed.cascade import MIN_SHARED_PAGES
from pallas_kernels.ragged import NOWHERE


class PageCounts(NamedTuple):
    """All that the host knows of the page table: counts, and no page ids."""

    free: dict[str, Any]
    held: dict[str, Any]  # By slot, as are the rest.
    shares_tail: dict[str, Any]  # The next write copies a page.
    floors: Any
    prefix_marks: Any  # Equal for sequences that may share enough pages to read them together.

    @classmethod
    def of(cls, table: PageTable) -> "PageCounts":
        groups = table.groups.items()
        return cls(
            {name: g.allocator.free for name, g in groups},
            {name: g.rows.size for name, g in groups},
            {name: g.tails(g.rows, table.lengths).others > 0 for name, g in groups},
            table.floors,
            _prefix_marks(table),
        )


def _prefix_marks(table: PageTable) -> Array:
    group = table.groups.get(GLOBAL)
    if group is None or group.width < MIN_SHARED_PAGES:
        return jnp.full_like(table.lengths, NOWHERE)
    return group.rows.pages[:, MIN_SHARED_PAGES - 1]


class Outputs(NamedTuple):
    """What a step leaves on the device."""

    status: Annotated[Array, "rows"]
    hidden: Annotated[Array, "tokens hidden"]  # The model's outputs, before its head.
    logits: Annotated[Array, "rows vocab"] | None  # Of a decode step.
    records: dict[int, AttentionRecord]  # Of an observed step.


Stepped = tuple[PagedKV, PageCounts, Outputs]

# That pass counts a pool three times where it is updated in place. So on a GPU it would take a step
# to be out of memory, and repeat work to save some.
STEP_OPTIONS = {"xla_disable_hlo_passes": "rematerialization"}


@functools.partial(jax.jit, donate_argnums=1, static_argnums=3, compiler_options=STEP_OPTIONS)
def forward(
    model: FlatModel,
    kv: PagedKV,
    batch: Batch,
    kind: StepKind,
    sparse_rows: Array | None = None,
    tentative_rows: Array | None = None,
) -> Stepped:
    """Runs a step of any rows. The head is a program of its own, as most tokens need no logits."""
    hidden, kv, status = advance(model.runnable(), kv, batch, kind, sparse_rows, tentative_rows)
    return kv, PageCounts.of(kv.table), Outputs(status, hidden.tokens, None, hidden.records)


@functools.partial(jax.jit, donate_argnums=1, static_argnums=3, compiler_options=STEP_OPTIONS)
def decode(
    model: FlatModel,
    kv: PagedKV,
    batch: Batch,
    kind: StepKind,
    sparse_rows: Array | None = None,
    tentative_rows: None = None,  # It takes what `forward` does, but a lone token is no guess.
) -> Stepped:
    """Runs a step of one token a row, and the head."""
    module = model.runnable()
    hidden, kv, status = advance(module, kv, batch, kind, sparse_rows)
    logits = apply_head(module, hidden.last, kv.backend)
    return kv, PageCounts.of(kv.table), Outputs(status, hidden.last, logits, hidden.records)


@functools.partial(jax.jit, static_argnums=2)
def head(model: FlatModel, hidden: Array, backend: str) -> Array:
    return apply_head(model.runnable(), hidden, backend)


@jax.jit
def take(array: Array, rows: Array) -> Array:
    return array[rows]


@jax.jit
def stack(rows: list[Array]) -> Array:
    return jnp.concatenate(rows)


@functools.partial(jax.jit, donate_argnums=0)
def share(
    table: PageTable, shares: Annotated[Array, "3 shares"]
) -> tuple[PageTable, PageCounts, Array]:
    """Gives slots the first tokens of others or of themselves: forks, truncations and frees."""
    table, status = table.share(*shares)
    return table, PageCounts.of(table), status


@functools.partial(jax.jit, donate_argnums=0)
def confirm(table: PageTable, slots: Array) -> tuple[PageTable, PageCounts]:
    table = table.confirm(slots)
    return table, PageCounts.of(table)


@functools.partial(jax.jit, donate_argnums=0)
def adopt(
    table: PageTable, slot: Array, length: Array, rows: dict[str, TableRows]
) -> tuple[PageTable, PageCounts]:
    table = transfer.adopt(table, slot, length, rows)
    return table, PageCounts.of(table)


@functools.partial(jax.jit, donate_argnums=0)
def adopt_earlier(
    table: PageTable, source: Array, slot: Array, length: Array
) -> tuple[PageTable, PageCounts]:
    table = transfer.adopt_earlier(table, source, slot, length)
    return table, PageCounts.of(table)


@jax.jit
def unshared(table: PageTable, slot: Array) -> dict[str, Array]:
    """Counts the pages that freeing this slot would give back."""
    return {name: group.unshared(slot) for name, group in table.groups.items()}


fresh_rows = jax.jit(transfer.fresh_rows)
count = jax.jit(PageCounts.of)
copy_on_write = jax.jit(step.copy_on_write, donate_argnums=0)
rows_of = jax.jit(transfer.rows_of)
read_states = jax.jit(transfer.read_states)
write_states = jax.jit(transfer.write_states, donate_argnums=0)
read_block = jax.jit(transfer.read_block, static_argnums=1)
write_block = jax.jit(transfer.write_block, static_argnums=1, donate_argnums=0)
