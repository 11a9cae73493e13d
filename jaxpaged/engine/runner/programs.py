"""The engine's compiled programs. They donate the cache, and are shared by equal engines."""

import functools
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jaxpaged.cache import step, transfer
from jaxpaged.cache.compression.observation import Attended
from jaxpaged.cache.paged import PagedKV
from jaxpaged.cache.spec import GLOBAL
from jaxpaged.cache.step import StepKind
from jaxpaged.cache.table.group import TableRows
from jaxpaged.cache.table.page_table import PageTable
from jaxpaged.models.batch import Batch
from jaxpaged.models.forward import advance, apply_head
from jaxpaged.models.serving.flat_model import FlatModel
from pallas_kernels.composed.cascade import MIN_SHARED_PAGES
from pallas_kernels.ragged import NOWHERE


class Counts(NamedTuple):
    """All that the host knows of the page table. It has nothing to address a page by."""

    free: dict[str, Any]
    held: dict[str, Any]  # By slot, as are the rest.
    shares_tail: dict[str, Any]  # The next write copies a page.
    floors: Any
    prefix_marks: Any  # Equal for sequences that may share enough pages to read them together.

    @classmethod
    def of(cls, table: PageTable) -> "Counts":
        groups = table.groups.items()
        return cls(
            {name: g.allocator.free for name, g in groups},
            {name: g.held.size for name, g in groups},
            {name: g.tails(g.held, table.lengths).others > 0 for name, g in groups},
            table.floors,
            _prefix_marks(table),
        )


def _prefix_marks(table: PageTable) -> Array:
    group = table.groups.get(GLOBAL)
    if group is None or group.width < MIN_SHARED_PAGES:
        return jnp.full_like(table.lengths, NOWHERE)
    return group.held.pages[:, MIN_SHARED_PAGES - 1]


class Outputs(NamedTuple):
    """What a step leaves on the device."""

    status: Annotated[Array, "rows"]
    hidden: Annotated[Array, "tokens hidden"]  # The model's outputs, before its head.
    logits: Annotated[Array, "rows vocab"] | None  # Of a decode step.
    layers: dict[int, Attended]  # Of an observed step.


Stepped = tuple[PagedKV, Counts, Outputs]


@functools.partial(jax.jit, donate_argnums=1, static_argnums=3)
def forward(
    model: FlatModel, kv: PagedKV, batch: Batch, kind: StepKind, sparse_rows: Array | None = None
) -> Stepped:
    """A step of any rows. The head is a program of its own, as most tokens need no logits."""
    hidden, kv, status = advance(model.runnable(), kv, batch, kind, sparse_rows)
    return kv, Counts.of(kv.table), Outputs(status, hidden.tokens, None, hidden.layers)


@functools.partial(jax.jit, donate_argnums=1, static_argnums=3)
def decode(
    model: FlatModel, kv: PagedKV, batch: Batch, kind: StepKind, sparse_rows: Array | None = None
) -> Stepped:
    """A step of one token a row, head and all."""
    module = model.runnable()
    hidden, kv, status = advance(module, kv, batch, kind, sparse_rows)
    logits = apply_head(module, hidden.last, kv.backend)
    return kv, Counts.of(kv.table), Outputs(status, hidden.last, logits, hidden.layers)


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
def share(table: PageTable, edits: Annotated[Array, "3 edits"]) -> tuple[PageTable, Counts, Array]:
    """Gives slots the first tokens of others or of themselves: forks, truncations and frees."""
    table, status = table.share(*edits)
    return table, Counts.of(table), status


@functools.partial(jax.jit, donate_argnums=0)
def adopt(
    table: PageTable, slot: Array, length: Array, rows: dict[str, TableRows]
) -> tuple[PageTable, Counts]:
    table = transfer.adopt(table, slot, length, rows)
    return table, Counts.of(table)


@jax.jit
def unshared(table: PageTable, slot: Array) -> dict[str, Array]:
    """The pages that freeing this slot would give back."""
    return {name: group.unshared(slot) for name, group in table.groups.items()}


@jax.jit
def fresh_rows(table: PageTable, length: Array) -> dict[str, TableRows]:
    empty = {name: jax.tree.map(lambda x: x[0], g.empty(1)) for name, g in table.groups.items()}
    return empty | transfer.fresh_rows(table, length)


count = jax.jit(Counts.of)
detach = jax.jit(step.detach, donate_argnums=0)
held_by = jax.jit(transfer.held_by)
read_block = jax.jit(transfer.read_block, static_argnums=1)
write_block = jax.jit(transfer.write_block, static_argnums=1, donate_argnums=0)
