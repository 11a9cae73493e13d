"""The engine's compiled programs. They donate the cache, and are shared by equal engines."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpaged import sampling
from jaxpaged.batch import Batch
from jaxpaged.cache import transfer
from jaxpaged.cache.group import Held
from jaxpaged.cache.paged import PagedKV
from jaxpaged.cache.table import PageTable
from jaxpaged.forward import Model, advance
from pallas_kernels.operands import Mode


class _Structure:
    """A model's tree, hashed once. Walking a Flax module costs milliseconds a call."""

    def __init__(self, tree: Any) -> None:
        self.tree, self._hash = tree, hash(tree)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, _Structure) and self.tree == other.tree)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FlatModel:
    leaves: list[Array]
    structure: _Structure = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, model: Model) -> "FlatModel":
        leaves, tree = jax.tree.flatten(model)
        return cls(leaves, _Structure(tree))

    def build(self) -> Any:
        return jax.tree.unflatten(self.structure.tree, self.leaves)


class Ledger(NamedTuple):
    """All that the host knows of the page table: counts, and never a page id."""

    free: dict[str, Any]
    held: dict[str, Any]  # By slot, as are the rest.
    shares_tail: dict[str, Any]  # The next write copies a page.
    floors: Any

    @classmethod
    def of(cls, table: PageTable) -> "Ledger":
        groups = table.groups.items()
        return cls(
            {name: g.allocator.free for name, g in groups},
            {name: g.held.size for name, g in groups},
            {name: g.tails(g.held, table.lengths).others > 0 for name, g in groups},
            table.floors,
        )


class Result(NamedTuple):
    """What a step gives the host. Only a decode step has tokens and logprobs."""

    status: Any
    last: Any  # [rows, hidden]: each row's last output, before the head.
    tokens: Any = None
    logprobs: Any = None


@functools.partial(jax.jit, donate_argnums=1, static_argnums=3)
def forward(
    model: FlatModel, kv: PagedKV, batch: Batch, mode: Mode
) -> tuple[PagedKV, Ledger, Result, Array]:
    """A step of any rows. The head is a program of its own, as most tokens need no logits."""
    hidden, kv, status = advance(model.build(), kv, batch, mode)
    return kv, Ledger.of(kv.table), Result(status, hidden.last), hidden.tokens


@functools.partial(jax.jit, donate_argnums=1)
def decode(
    model: FlatModel, kv: PagedKV, batch: Batch, draws: sampling.Draws, drawing: Array
) -> tuple[PagedKV, Ledger, Result, Array]:
    """A step of one token a row, and the draw of the next, which a later step can take unseen."""
    module = model.build()
    hidden, kv, status = advance(module, kv, batch, "decode")
    tokens, logprobs = lax.cond(
        drawing,
        lambda: draw(module.logits(hidden.last).astype(jnp.float32), draws),
        lambda: (batch.tokens, jnp.zeros(len(status))),
    )
    return kv, Ledger.of(kv.table), Result(status, hidden.last, tokens, logprobs), hidden.tokens


@jax.jit
def head(model: FlatModel, hidden: Array) -> Array:
    return model.build().logits(hidden).astype(jnp.float32)


@jax.jit
def draw(logits: Array, draws: sampling.Draws) -> tuple[Array, Array]:
    tokens = sampling.draw(logits, draws)
    return tokens, sampling.log_probability(logits, tokens)


score = jax.jit(sampling.log_probability)


@functools.partial(jax.jit, donate_argnums=0)
def share(table: PageTable, edit: Array) -> tuple[PageTable, Ledger, Array]:
    """Gives a slot the first tokens of another or of itself: a fork, a cut, or with 0 a free."""
    source, slot, length = edit[:, None]
    table, _ = table.fork(source, slot)
    table, status = table.truncate(slot, length)
    return table, Ledger.of(table), status


@functools.partial(jax.jit, donate_argnums=0)
def adopt(
    table: PageTable, slot: Array, length: Array, rows: dict[str, Held]
) -> tuple[PageTable, Ledger]:
    table = transfer.adopt(table, slot, length, rows)
    return table, Ledger.of(table)


@jax.jit
def unshared(table: PageTable, slot: Array) -> dict[str, Array]:
    """The pages that freeing this slot would give back."""
    return {
        name: (g.allocator.refs.at[g.get(slot).pages].get(mode="fill", fill_value=0) == 1).sum()
        for name, g in table.groups.items()
    }


held_by = jax.jit(transfer.held_by)
fresh_rows = jax.jit(transfer.fresh_rows)
read_block = jax.jit(transfer.read_block, static_argnums=1)
write_block = jax.jit(transfer.write_block, static_argnums=1, donate_argnums=0)
